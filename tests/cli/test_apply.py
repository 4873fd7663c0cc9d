"""`apply` writes all of a turn or none of it, and never harms the user's own work."""

import json
import os
import shutil
import sqlite3
import stat
from contextlib import closing

import pytest
from support.applying import LINES, PATHS, WORK, refused, sample_turn
from support.evidence import Key, contents, verify
from support.repositories import shell
from support.world import NOBODY


@pytest.fixture
def turn(world):
    return sample_turn(world)


@pytest.mark.parametrize("in_git", [True, False], ids=["git", "plain"])
def test_apply_and_reverse_are_exact_and_harmless_twice(each_user, in_git):
    world = each_user
    world.commit({"lines": LINES, "old/file": "old\n", "dir/file": "a\n", "was-file": "", "was-folder/a": ""})
    if not in_git:
        shutil.rmtree(world.project / ".git")
    work = f"""{WORK}; chmod +x README.md; printf '\\0\\377' >"$(printf -- '-odd\\n\\377')"; ln -s /nowhere link
        rm -r was-*; mkdir was-file; touch was-file/a was-folder"""
    base, expected = contents(world.project), shutil.copytree(world.project, world.root / "expected")
    world.give(expected)
    shell(world, work, cwd=expected)
    world.turn(work)
    for args, state in [([], contents(expected)), (["--reverse"], base), ([], contents(expected))]:
        assert world.cli("apply", *args).stdout
        assert world.cli("apply", *args).stdout == ""
        assert contents(world.project) == state
        assert json.loads(world.cli("list", "--json").stdout)[0]["applied"] == (not args)
    assert verify(world, "--tree", ".") == ("passed", set())


def test_edits_elsewhere_and_the_index_are_left_alone(world, turn):
    world.write({"README.md": "mine\n", "old/mine": "mine\n", "new/mine": "mine\n"})
    world.git("add", "README.md")
    os.utime(world.project / "lines")
    git = contents(world.project / ".git")
    assert world.cli("apply", cwd=world.project / "dir").stdout.split() == PATHS
    world.cli("apply", "--reverse")
    assert contents(world.project / ".git") == git
    assert world.git("status", "--short", "-uall") == "M  README.md\n?? new/mine\n?? old/mine\n"


def test_stale_base_is_refused_and_the_turn_is_kept(world):
    first, second = (world.turn(f"echo {word} >README.md; touch {word}") for word in ("first", "second"))
    world.cli("apply", first["id"])
    assert "`README.md`" in refused(world, second["id"])
    world.cli("apply", first["id"], "--reverse")
    world.cli("apply", second["id"])
    assert contents(world.project) == {"README.md": ("file", b"second\n"), "second": ("file", b"")}


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ("echo x >>lines; echo x >>old/file", ["lines", "old/file"]),
        ("cp -p dir/file ../was; echo z >dir/file; touch -r ../was dir/file", ["dir/file"]),
        ("rm lines", ["lines"]),
        ("chmod +x lines", ["lines"]),
        ("rm lines; mkfifo lines", ["lines"]),
        ("rm lines; mkdir lines", ["lines"]),
        ("mkdir -p new/deep; echo mine >new/deep/file", ["new/deep/file"]),
        ("mkdir -p new/deep/file; touch new/deep/file/mine", ["new/deep/file"]),
        ("touch new", ["new/deep/file"]),
    ],
    ids=["edited", "same stamp", "removed", "mode", "fifo", "folder", "added", "added folder", "file above"],
)
def test_stale_base_names_each_changed_path(world, turn, edit, named):
    shell(world, edit)
    for args in ([], ["--dry-run"], ["--commit"]):
        message = refused(world, *args)
        assert [path for path in PATHS if f"`{path}`" in message] == named


@pytest.mark.parametrize(
    ("agent", "mine"), [("echo agent >.env", ".env"), ("rm -r dir; touch dir", "dir/mine.log")], ids=["file", "folder"]
)
def test_files_that_the_agent_never_saw_are_not_replaced(world, agent, mine):
    world.commit({".gitignore": "*.log\n", "dir/file": ""})
    world.write({mine: "mine\n"})
    world.turn(agent)
    assert mine.split("/")[0] in refused(world, "--merge")


@pytest.mark.parametrize(
    "edit",
    [
        "mv dir ../outside; ln -s ../outside/dir .",
        "mv lines ../outside; ln -s ../outside/lines .",
        "mv old ../outside; ln -s ../outside/old .",
        "ln -s ../outside new",
        "ln -s .git new",
        "mkdir -p new/deep; ln -s ../../../outside/absent new/deep/file",
    ],
)
def test_nothing_is_written_through_a_link(world, turn, edit):
    shell(world, f"mkdir ../outside; {edit}")
    before = contents(world.root / "outside"), contents(world.project / ".git")
    refused(world)
    refused(world, "--merge")
    assert (contents(world.root / "outside"), contents(world.project / ".git")) == before


def test_a_link_that_the_turn_replaces_is_not_followed(world):
    world.write({"file": "decoy\n"}, world.root / "outside")
    shell(world, "ln -s ../outside folder; ln -s ../outside/file soft; ln ../outside/file hard")
    world.commit()
    base = contents(world.project)
    world.turn("rm folder soft; mkdir folder; echo agent | tee folder/file soft hard")
    for args in ([], ["--reverse"]):
        world.cli("apply", *args)
        assert contents(world.root / "outside") == {"file": ("file", b"decoy\n")}
    assert contents(world.project) == base


def test_nothing_is_written_under_any_dot_git(world):
    git = contents(world.project / ".git")
    world.turn("for d in .git sub/.git .GIT 'sub/.git.' GIT~1; do mkdir -p $d; echo x >$d/planted; done; touch kept")
    assert world.cli("apply").stdout == "kept\n"
    assert contents(world.project / ".git") == git


def marking_script(world):
    """Notes on the host that it ran."""
    return f"#!/bin/sh\necho $0 >>{world.root}/marker\ncat\n"


def test_planted_git_config_never_runs_on_the_host(world):
    settings = "core.fsmonitor diff.x.command diff.x.textconv diff.external filter.x.clean filter.x.smudge core.pager"
    agent = f"""set -e; cat >mark; chmod +x mark; mkdir -p .git/hooks; echo '* diff=x filter=x' >.gitattributes
        for hook in pre-commit post-commit post-index-change reference-transaction; do cp mark .git/hooks/$hook; done
        for name in {settings}; do git config $name ./mark; done; echo new >README.md"""
    world.turn(agent, marking_script(world))
    for command in (["diff"], ["show"], ["apply", "--commit"], ["verify", "--tree", ".", "--base", "HEAD~"]):
        world.cli(*command)
    world.git("status")
    world.commit({"README.md": "more\n"})
    assert not (world.root / "marker").exists()


@pytest.mark.parametrize(
    "setting",
    [("core.hooksPath", "hooks"), ("core.fsmonitor", "hooks/mark"), ("filter.x.clean", "hooks/mark")],
    ids=" ".join,
)
def test_planted_git_config_includes_tracked_scripts_that_the_users_config_names(world, setting):
    world.commit({".gitattributes": "README.md filter=x\n"})
    hooks = "mark pre-commit prepare-commit-msg commit-msg post-commit post-index-change reference-transaction"
    agent = f"mkdir hooks; (cd hooks; tee {hooks}; chmod +x *); echo new >README.md"
    world.turn(agent, marking_script(world))
    world.git("config", *setting)
    # Refusing to commit is as safe as committing without the script.
    assert world.cli("apply", "--commit", expect=None).returncode in (0, 1)
    assert not (world.root / "marker").exists()


def test_dry_run_lists_the_paths_and_changes_nothing(world, turn):
    before = contents(world.project), contents(world.project / ".git"), world.cli("list", "--json").stdout
    assert world.cli("apply", "--dry-run", "--commit").stdout.split() == PATHS
    assert (contents(world.project), contents(world.project / ".git"), world.cli("list", "--json").stdout) == before


def test_merge_keeps_both_edits_and_reverses_only_the_turns(world, turn):
    mine = LINES.replace("19", "nineteen")
    world.write({"lines": mine})
    assert "--merge" in refused(world)
    assert "lines (merged)" in world.cli("apply", "--merge").stdout
    assert world.cli("apply", "--merge").stdout == ""
    assert (world.project / "lines").read_text() == mine.replace("\n2\n", "\ntwo\n")
    assert "`lines`" in refused(world, "--reverse")
    world.cli("apply", "--reverse", "--merge")
    assert (world.project / "lines").read_text() == mine


def test_merging_twice_does_not_repeat_an_insertion(world):
    world.commit({"list": "a\nx\nx\nx\nb\n"})
    world.turn("sed -i '2i x' list")
    world.write({"list": "a\nx\nx\nx\nb\nmine\n"})
    for _ in range(2):
        world.cli("apply", "--merge")
        assert (world.project / "list").read_text() == "a\nx\nx\nx\nx\nb\nmine\n"


@pytest.mark.parametrize(
    "edit", ["sed -i 's/^2$/deux/' lines", "printf '\\0' >>lines", "rm lines", "echo more >>old/file"]
)
def test_merge_refuses_what_it_cannot_merge(world, turn, edit):
    shell(world, edit)
    assert "cannot be merged" in refused(world, "--merge")


def test_the_users_permissions_are_kept(each_user):
    world = each_user
    modes = {"private": (0o600, 0o600), "shared": (0o664, 0o664), "fixed": (0o444, 0o444), "script": (0o640, 0o750)}
    world.commit({name: "a\n" for name in [*modes, "folder/old"]})
    modes["folder"] = (0o700, 0o700)
    for name, (before, _) in modes.items():
        (world.project / name).chmod(before)
    world.turn("sed -i s/a/b/ private shared fixed; chmod +x script; mv folder/old folder/new; touch new")
    world.cli("apply", umask=0o027)
    assert stat.S_IMODE((world.project / "new").stat().st_mode) == 0o640
    for side in (1, 0):
        assert {name: stat.S_IMODE((world.project / name).stat().st_mode) for name in modes} == {
            name: pair[side] for name, pair in modes.items()
        }
        world.cli("apply", "--reverse")


@pytest.mark.parametrize("backend", ["local", "fly"])
def test_a_private_file_stays_private(world, backend):
    if backend == "fly":
        world.emulator()
    shell(world, "echo 1 | tee edited renamed removed; git add -A; git commit -qm a; chmod 600 edited renamed removed")
    agent = "echo 2 >>edited; mv renamed moved; rm removed; touch open; umask 077; touch new; install -m 700 open run"
    world.turn(agent, "--backend", backend)
    world.cli("apply", umask=0o022)
    assert shell(world, "stat -c %a edited moved new run open").split() == ["600", "600", "600", "700", "644"]
    world.cli("apply", "--reverse", umask=0o022)
    assert shell(world, "stat -c %a edited renamed removed").split() == ["600"] * 3


def test_a_file_keeps_its_owner(world):
    # Root in a container applies to a checkout that another user has mounted there.
    owner = (NOBODY, NOBODY) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(world.project / "README.md", *owner)
    world.turn("echo new >README.md")
    world.cli("apply")
    now = (world.project / "README.md").stat()
    assert (now.st_uid, now.st_gid) == owner


def test_a_folder_that_cannot_be_written_leaves_all_or_nothing(each_user):
    world = each_user
    world.commit({"a": "", "locked/file": "", "z": ""})
    world.turn("echo new | tee a locked/file z")
    (world.project / "locked").chmod(0o555)
    before, is_root = contents(world.project), world.uid is None and os.geteuid() == 0
    done = world.cli("apply", expect=0 if is_root else 3)
    assert "locked/file" in done.stdout + done.stderr
    assert (contents(world.project) == before) != is_root


def test_racing_applies_of_one_file_let_one_win(world):
    turns = [world.turn(f"echo {n} >README.md; touch only-{n}") for n in range(4)]
    codes = [racer.wait(120) for racer in [world.start("apply", turn["id"]) for turn in turns]]
    assert sorted(codes) == [0, 1, 1, 1]
    assert verify(world, turns[codes.index(0)]["id"], "--tree", ".") == ("passed", set())


def test_a_turn_of_an_untrusted_key_is_applied_only_with_that_key(world):
    key = Key(world.root)
    world.turn("touch new", env={"RUN_AGENT_SIGNING_KEY": str(key.private)})
    assert "does not verify" in refused(world)
    assert world.cli("apply", "--key", key.public).stdout == "new\n"


def test_damaged_content_in_the_store_is_never_applied(world):
    world.turn("touch a; (echo marker | rev; head -c 3000000 /dev/urandom) >big")
    stored = [path for path in (world.store / "packs").iterdir() if b"rekram" in path.read_bytes()]
    assert stored
    for path in stored:
        path.write_bytes(path.read_bytes().replace(b"rekram", b"broken"))
    before = contents(world.project)
    assert world.cli("apply", expect=None).returncode in (1, 3)
    assert contents(world.project) == before


@pytest.mark.parametrize(("field", "named"), [("baseTree", "base"), ("resultTree", "tree.json")])
def test_a_history_that_names_another_tree_than_the_statement_is_never_applied(world, field, named):
    other = world.turn("echo other >README.md")["changes"]["resultTree"]
    turn = world.turn("echo mine >README.md")
    with closing(sqlite3.connect(world.store / "store.db")) as database, database:
        edit = "UPDATE turns SET record = json_set(record, ?, ?) WHERE id = ?"
        assert database.execute(edit, (f"$.changes.{field}", other, turn["id"])).rowcount == 1
    assert verify(world, turn["id"]) == ("forged", {named})
    for direction in ([], ["--reverse"]):
        assert "does not verify" in world.cli("apply", turn["id"], *direction, expect=1).stderr
    assert (world.project / "README.md").read_text() == "hello\n"


@pytest.mark.parametrize(
    ("args", "code", "reason"),
    [
        (["touch half; exit 1"], 1, "agent failed"),
        (["touch half", "--check", "false"], 1, "check did not pass"),
        (["touch half; sleep 300", "--timeout", "1s"], 124, "interrupted"),
    ],
    ids=["failed", "check", "interrupted"],
)
def test_a_turn_that_did_not_pass_needs_force(world, args, code, reason):
    turn = world.turn(*args, expect=code)
    for how in ([], [turn["id"]], ["--commit"], ["--branch", "half"], ["--dry-run"]):
        message = refused(world, *how)
        assert reason in message and "--force" in message
    assert world.cli("apply", "--force").stdout == world.cli("apply", "--reverse").stdout == "half\n"


def test_a_turn_that_was_rolled_back_needs_force(world):
    world.cli("sprite", "create", "dev")
    turn = world.turn("touch undone", "--sprite", "dev")
    world.cli("rollback")
    assert "rolled back" in refused(world)
    assert world.cli("apply", turn["id"], "--force").stdout == "undone\n"


def test_a_second_turn_is_never_applied_without_the_first(world):
    world.cli("sprite", "create", "dev")
    first, _, second = (world.turn(agent, "--sprite", "dev") for agent in ("touch lib", "true", "touch main"))
    for how in ([], ["--force"], ["--commit"], ["--branch", "main-only"]):
        assert first["id"] in refused(world, second["id"], *how)
    world.cli("apply", first["id"])
    assert first["id"] in refused(world, second["id"], "--commit")
    world.write({"lib": "mine\n"})
    assert world.cli("apply", second["id"]).stdout == "main\n"


@pytest.mark.parametrize("reading", [["diff"], ["diff", "--stat"]], ids=" ".join)
def test_a_bare_apply_never_takes_another_turn_than_the_one_just_read(world, reading):
    read = world.turn("touch reviewed")
    world.cli(*reading)
    world.turn("touch unseen")
    assert read["id"] in refused(world)
    assert world.cli("apply", read["id"]).stdout == "reviewed\n"
    assert world.cli("apply").stdout == "unseen\n"


def test_json_says_what_was_done_or_why_not(world, turn):
    world.write({"lines": LINES.replace("19", "nineteen")})
    error = json.loads(world.cli("apply", "--json", expect=1).stdout)["error"]
    assert error["kind"] == "refused" and "`lines`" in error["message"] and "--merge" in error["hint"]
    done = json.loads(world.cli("apply", "--json", "--merge", "--commit").stdout)
    assert done == {
        "id": turn["id"],
        "project": str(world.project),
        "paths": PATHS,
        "merged": ["lines"],
        "commit": world.git("rev-parse", "HEAD").strip(),
        "branch": None,
        "notices": [],
    }


def test_a_moved_project_is_reached_with_dir(world, turn):
    moved = world.project.rename(world.root / "moved")
    assert world.cli("apply", turn["id"], cwd=moved, expect=None).returncode != 0
    assert not world.project.exists()
    assert world.cli("apply", turn["id"], "--dir", ".", cwd=moved).stdout.split() == PATHS
    assert verify(world, turn["id"], "--tree", ".", cwd=moved) == ("passed", set())


def test_a_refusal_names_only_a_few_of_many_paths(world):
    world.commit({f"file{number}": "old\n" for number in range(300)})
    world.turn("sed -i s/old/new/ file*")
    world.write({f"file{number}": "mine\n" for number in range(300)})
    said = refused(world)
    assert "and 292 more" in said and len(said) < 500
