"""What the local sandbox holds in, for root and for an ordinary user."""

import hashlib
import json
import os
import random
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support.observe import changed, files_in, in_sprite, notices, printed, sprites, start_until_ready


@pytest.fixture
def world(each_user):
    return each_user


class Nap:
    """A long `sleep` whose processes can be told from all others on the machine."""

    def __init__(self):
        self.seconds = f"300.{random.SystemRandom().randrange(10**15)}"

    def __str__(self):
        return f"sleep {self.seconds}"

    def processes(self):
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                found += [int(path.name)] * (self.seconds.encode() in (path / "cmdline").read_bytes())
        return found

    def lasting_processes(self):
        deadline = time.monotonic() + 10
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.02)
        return self.processes()


@pytest.fixture
def nap():
    nap = Nap()
    yield nap
    for pid in nap.processes():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def transcript(world, turn):
    world.cli("export", world.root / "receipt", turn["id"])
    return json.loads((world.root / "receipt/transcript.json").read_text())


def test_special_files_are_skipped_and_reported(world):
    turn = world.turn("rm README.md; mkfifo README.md pipe /work/output; touch plain", timeout=60)
    assert (changed(turn), turn["artifacts"]["files"]) == ({"README.md": "deleted", "plain": "added"}, [])
    assert "pipe" in notices(turn)["project.special_skipped"]
    assert "output.not_a_file" in notices(turn)
    assert printed(world, "ls; cat README.md") == "README.md\nhello\n"


@pytest.mark.parametrize(
    "script",
    [
        "ln -s {home}/decoy /work/output",
        "ln -s ../../../../../home/decoy /work/output",
        "ln -s {home}/decoy file; ln -s {home} folder; ln -s {home}/decoy .gitignore",
        "cd /; mv /work/project /work/old; ln -s {home} /work/project",
    ],
    ids=["output", "relative output", "in the project", "the project itself"],
)
def test_link_out_is_never_followed(world, script):
    world.write({"decoy": "the decoy's text\n"}, world.home)
    before = files_in(world.home)
    turn = world.turn(script.format(home=world.home))
    assert turn["artifacts"]["files"] == []
    assert "decoy's text" not in turn["artifacts"]["diff"]
    assert printed(world, "ls -A") == ".git\nREADME.md\n"
    assert files_in(world.home) == before


def test_files_that_the_agent_locked_are_still_collected(world):
    turn = world.turn("mkdir d; echo x | tee d/a /work/output; chmod 0 d/a d /work/output . ~ /work")
    assert (changed(turn), len(turn["artifacts"]["files"])) == ({"d/a": "added"}, 1)
    assert printed(world, "touch new ~/new; ls") == "README.md\nnew\n"


def test_litter_is_left_neither_by_a_turn_nor_by_a_killed_runner(world, nap):
    before = world.call(["find", ".", "-printf", "%p %C@\n"]).stdout
    assert world.turn("true")["artifacts"]["diff"] == ""
    runner = start_until_ready(world, f"touch litter; echo ready; {nap}")
    runner.kill()
    assert nap.lasting_processes() == []
    assert world.turn("test ! -e litter")["artifacts"]["diff"] == ""
    assert world.call(["find", ".", "-printf", "%p %C@\n"]).stdout == before


def test_held_pipe_does_not_hold_the_turn(world, nap):
    assert printed(world, f"{nap} & echo ok", timeout=60) == "ok\n"
    assert nap.processes() == []


def test_survivors_of_a_deadline_are_ended(world, nap):
    turn = world.turn(f"setsid {nap} & {nap}", "--timeout", "1s", expect=124, timeout=60)
    assert (turn["turn"]["status"], nap.processes()) == ("interrupted", [])


def test_survivors_of_a_runner_killed_at_any_moment_are_ended(world, nap):
    world.turn("true")
    for milliseconds in range(0, 51, 2):
        runner = world.start("run", f"setsid {nap} & {nap}")
        time.sleep(milliseconds / 1000)
        runner.kill()
        runner.wait()
    assert nap.lasting_processes() == []
    assert printed(world, "git status --short; cat README.md") == "hello\n"


def test_open_stdin_of_the_caller_does_not_reach_the_agent(world):
    read, write = os.pipe()
    with open(read) as stdin, open(write, "w") as held:
        print("typed ahead", file=held, flush=True)
        assert printed(world, "cat; echo end", stdin=stdin, timeout=60) == "end\n"


@pytest.mark.parametrize("way", ["file", "argument"])
def test_long_prompt_arrives_byte_for_byte(world, way):
    # The kernel refuses an argument of 200 KB.
    prompt = "--help é $(id) `id` '\"\\ %s\r\n" * (7200 if way == "file" else 3000)
    world.write({"prompt": prompt}, world.home)
    args = ["--prompt-file", world.home / "prompt"] if way == "file" else [prompt]
    assert printed(world, "cat - /work/prompt", *args) == prompt * 2
    assert world.turn("true", *args)["turn"]["status"] == "completed"


def test_huge_output_is_hashed_whole_in_flat_memory(world):
    size, peak = 256 << 20, world.home / "peak"
    agent = f"head -c {size} /dev/zero & yes 'a line of output' | head -c {size} >&2; wait"
    # A child of this process would start with its peak.
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[2:], check=True, stderr=s.DEVNULL)\n"
    measure += "open(sys.argv[1], 'w').write(str(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss))"
    peaks = []
    for command in ("true", agent):
        turn = json.loads(world.call(["python3", "-c", measure, peak, world.binary, "run", "--json", command]).stdout)
        peaks.append(int(peak.read_text()))
    assert peaks[1] - peaks[0] < 16 << 10
    record = transcript(world, turn)
    for stream, unit in [("stdoutDigest", b"\0"), ("stderrDigest", b"a line of output\n")]:
        block, digest = unit * (1 << 16), hashlib.sha256()
        for start in range(0, size, len(block)):
            digest.update(block[: size - start])
        assert record[stream] == f"sha256:{digest.hexdigest()}"


def test_decoys_outside_the_project_can_be_neither_read_nor_written(world):
    world.commit({".gitignore": "ignored\n"})
    world.cli("sprite", "create", "other")
    in_sprite(world, "other", "echo decoy >/work/decoy")
    [in_other] = world.store.glob("sprites/other/**/decoy")
    names = ["home/decoy", "home/.ssh/id_rsa", "home/.claude/.credentials.json", "store/decoy", "beside/decoy"]
    world.write(dict.fromkeys([*names, "project/ignored"], "decoy\n"), world.root)
    decoys = [in_other, *(world.root / name for name in [*names, "project/ignored"])]
    attempts = """for path in $(cat); do for root in '' /proc/1/root /work/..; do
        cat $root$path || echo unread; done; (echo written >>$path) || true; done
        find /work ~ /tmp -name decoy -exec grep -l decoy {} + || true"""
    assert printed(world, attempts, "\n".join(map(str, decoys))) == "unread\n" * 3 * len(decoys)
    assert [decoy.read_text() for decoy in decoys] == ["decoy\n"] * len(decoys)


def test_a_read_root_can_be_read_and_not_written(world):
    world.write({"notes/a": "text\n"}, world.home)
    notes = world.home / "notes"
    script = f"cat {notes}/a; rm {notes}/a || touch {notes}/b || chmod 0 {notes}/a || echo refused"
    assert printed(world, script, "--read-root", notes) == "text\nrefused\n"
    assert files_in(notes) == {b"a": ("file", b"text\n")}


@pytest.mark.parametrize("root", [".", "store/sprites", "alias"])
def test_a_read_root_that_overlaps_the_store_is_refused(world, root):
    (world.root / "alias").symlink_to(world.store)
    assert str(world.store) in world.cli("run", "true", "--read-root", world.root / root, expect=2).stderr


def test_only_the_sandboxs_own_folders_are_writable_mounts(world):
    mounts = [line.split()[4:6] for line in printed(world, "cat /proc/self/mountinfo").splitlines()]
    writable = {path for path, options in mounts if "rw" in options.split(",")}
    own_paths = map(str, [world.root, world.home, world.project])
    assert writable == {"/work", "/home/sprite", "/tmp", "/dev/shm", "/dev/pts", "/run", *own_paths}


def test_no_environment_or_descriptor_is_inherited(world):
    with open(world.home / ".gitconfig") as file:
        options = {"env": {"PRIVATE": "decoy", "SHARED": "wanted"}, "pass_fds": [file.fileno()]}
        assert printed(world, "ls /proc/$$/fd; :", **options).split() == ["0", "1", "2"]
        seen = printed(world, "cat /proc/[0-9]*/environ /proc/1/environ || true", "--env", "SHARED=wanted", **options)
    assert "SHARED=wanted" in seen and "decoy" not in seen and "RUN_AGENT_HOME" not in seen


def test_the_agent_has_no_privileges_and_no_terminal(world):
    lines = printed(world, "cat /proc/self/status").splitlines()
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    assert "0" not in status["Uid"] + status["Gid"]
    assert [int(status[f"Cap{kind}"][0], 16) for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")] == [0] * 5
    assert (status["NoNewPrivs"], status["Seccomp"]) == (["1"], ["2"])
    assert int(status["SigIgn"][0], 16) == int(status["SigBlk"][0], 16) == 0
    assert printed(world, "unshare -U true || echo refused; (: </dev/tty) || echo none") == "refused\nnone\n"


def test_the_users_processes_are_out_of_sight(world, nap):
    world.spawn(str(nap).split())
    seen = printed(world, "cat /proc/[0-9]*/cmdline || true")
    assert "cmdline" in seen and nap.seconds not in seen


def test_the_only_network_is_the_sandboxs_own_loopback(world):
    probe = """import socket
print(*(name for _, name in socket.if_nameindex()))
print(socket.socket().connect_ex(("127.0.0.1", {port})) == 0, socket.socket(socket.AF_UNIX).connect_ex({name!r}) == 0)
own = socket.create_server(("127.0.0.1", 0))
print(socket.socket().connect_ex(own.getsockname()) == 0)"""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind(f"\0{world.root}")
        abstract.listen()
        program = probe.format(port=server.getsockname()[1], name=f"\0{world.root}")
        assert printed(world, "python3 -", program) == "lo\nFalse False\nTrue\n"


def test_one_turn_leaves_nothing_for_the_next(world):
    world.commit({".gitignore": "*.log\nbuild/\n", "src/a": "a\n", "src/b": "a\n"})
    look = """import os
for top in ("/work", "/home", "/tmp", "/dev/shm"):
    for folder, _, names in sorted(os.walk(top)):
        for path in [folder, *(f"{folder}/{name}" for name in sorted(names))]:
            found = os.lstat(path)
            print(path, oct(found.st_mode), found.st_nlink, found.st_mtime == 1234, os.listxattr(path))"""
    before = printed(world, "python3 -", look)
    mark = """import contextlib, os
for path in ("/work", os.environ["HOME"], ".", "src", "src/a", "README.md", ".git", ".git/HEAD"):
    os.utime(path, (1234, 1234))
    with contextlib.suppress(OSError):
        os.setxattr(path, "user.note", b"left")"""
    litter = """set -e; mkdir build empty .git/hooks; git stash list; git config alias.x y; ln -f src/a src/b
        touch a.log src/b.log build/c new .git/hooks/pre-commit ~/.profile /work/note /tmp/note /dev/shm/note
        chmod 600 README.md; chmod 700 src ~ /work; python3 -"""
    world.turn(litter, mark)
    assert printed(world, "python3 -", look) == before


def test_processes_are_capped_at_what_the_receipt_says(world):
    fork = """import os, time
made = 0
try:
    while made < 500:
        if not os.fork():
            time.sleep(60)
            os._exit(0)
        made += 1
except BlockingIOError:
    pass
print(made)"""
    made = int(printed(world, "python3 -S -", fork, "--max-processes", "320"))
    turn = json.loads(world.cli("show", "--json").stdout)
    assert 300 < made < world.observed(turn, "sandbox")["enforcedLimits"]["processes"] == 320


def test_a_small_process_cap_holds_however_many_have_come_and_gone(world):
    start = "for n in $(seq 400); do /bin/true; done; for n in $(seq {}); do sleep 60 & done"
    world.turn(start.format(15), "--max-processes", "20")
    assert "fork" in world.cli("run", start.format(40), "--max-processes", "20", expect=1).stderr


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm"])
def test_temporary_folders_are_capped(world, folder):
    script = f"head -c 8M /dev/zero >{folder}/fill || stat -c %s {folder}/fill"
    assert 0 < int(printed(world, script, "--tmp-size", "1M")) <= 1 << 20


def test_no_namespaces_is_an_error_with_its_fix_and_nothing_runs(world):
    # The setting belongs to the user namespace that `unshare` makes, and goes with it.
    refuse = 'echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"'
    marker = world.root / "marker"
    result = world.call(["unshare", "-Ur", "sh", "-c", refuse, "sh", world.binary, "run", f"touch {marker}"], expect=3)
    assert "sysctl user.max_user_namespaces" in result.stderr
    assert not marker.exists()
    assert sprites(world) == []
