"""What of a project goes into a sandbox, and what comes back."""

import json
import os
import shutil
import tempfile
import time

import pytest
from support.observe import changed, dependencies, files_in, notices, printed, start_until_ready

ALL_OBJECTS = "git cat-file --batch-all-objects --batch"


def inside(world, *args, **options):
    found = printed(world, r"find . -name .git -prune -o ! -type d -printf '%P\n'", *args, **options)
    return set(found.splitlines()) - {"README.md"}


def settle():
    """Lets files age past the time in which their stamps are not trusted, so that the cache is used."""
    time.sleep(0.05)


def test_files_go_in_as_they_are_on_disk(world):
    world.commit({"edited": "committed\n", "deleted": "", ".gitignore": "*.log\n"})
    world.write({"edited": "staged\n"})
    world.git("add", "edited")
    world.write({"edited": "on disk\n", "untracked": "", "a.log": ""})
    (world.project / "deleted").unlink()
    os.mkfifo(world.project / "fifo")
    assert inside(world) == {".gitignore", "edited", "untracked"}
    assert "-on disk\n+new\n" in world.turn("echo new >edited")["artifacts"]["diff"]


@pytest.mark.parametrize(
    "rules",
    [
        {".gitignore": "*.log\n!keep.log\n"},
        {".gitignore": "/a.log\nd/\n!d/keep.log\n"},
        {".gitignore": "*.log\n", "d/.gitignore": "!a.log\n/e\n"},
        {".gitignore": "*\n!*/\n!*.txt\n!README.md\n"},
        {".gitignore": "d/**/a.*\n\\#x\ntrailing   \n[[:upper:]].log\n"},
        {".gitignore": "\ufeffa.log\r\nlink/\r\n"},
        {".git/info/exclude": "*.log\n", ".gitignore": "!keep.log\n"},
        {"../home/.config/git/ignore": "*.log\n", ".git/info/exclude": "!a.log\n"},
        {"../home/.config/git/config": "[core]\nexcludesFile = ~/mine\n", "../home/mine": "*.txt\n"},
    ],
    ids=lambda rules: repr(list(rules.values())),
)
def test_ignore_rules_agree_with_git_going_in_and_coming_back(world, rules):
    world.write(rules)
    make = "mkdir -p d/e; touch a.log A.log keep.log a.txt '#x' trailing d/a.log d/keep.log d/e/a.txt; ln -s d link"
    before, came_back = inside(world), set(changed(world.turn(make)))
    world.call(["sh", "-c", make])
    by_git = set(world.git("ls-files", "--others", "--exclude-standard").splitlines())
    assert inside(world) == by_git
    assert came_back == by_git - before


@pytest.mark.parametrize("file", [".gitignore", "d/.gitignore", ".git/info/exclude", "../home/.config/git/ignore"])
def test_ignore_rules_can_change_between_warm_turns(world, file):
    everything = {"d/e/a", "d/e/b", "d/f/c"}
    world.write(dict.fromkeys(everything, ""))
    for rule, hidden in [(None, ""), ("a", "d/e/a"), ("b", "d/e/b"), ("f", "d/f/c"), (None, "")]:
        if rule:
            world.write({file: rule})
        else:
            (world.project / file).unlink(missing_ok=True)
        settle()
        assert inside(world) - {file} == everything - {hidden}


def test_a_tracked_file_goes_in_and_comes_back_though_it_is_ignored(world):
    world.commit({".gitignore": "build/\n"})
    world.write({"build/tracked": "", "build/other": ""})
    settle()
    assert inside(world) == {".gitignore"}
    world.git("add", "-f", "build/tracked")
    assert inside(world) == {".gitignore", "build/tracked"}
    assert changed(world.turn("echo x | tee build/tracked build/new")) == {"build/tracked": "modified"}
    world.git("rm", "-q", "--cached", "build/tracked")
    assert inside(world) == {".gitignore"}


@pytest.mark.parametrize("rules", [":", "echo '*.tmp' >.gitignore"], ids=["kept", "replaced"])
def test_new_files_that_the_results_rules_ignore_are_left_behind_with_a_notice(world, rules):
    world.commit({".gitignore": "*.log\n"})
    turn = world.turn(f"{rules}; touch a.log b.tmp c")
    assert set(changed(turn)) == ({"b.tmp", "c"} if rules == ":" else {".gitignore", "a.log", "c"})
    assert ("a.log" if rules == ":" else "b.tmp") in notices(turn)["project.ignored_left_behind"]


def test_an_agent_cannot_hide_an_edit_by_ignoring_it(world):
    hide = "echo README.md >.gitignore; echo '*' >.git/info/exclude; git rm -q --cached README.md"
    turn = world.turn(f"{hide}; echo x | tee README.md new")
    assert changed(turn) == {".gitignore": "added", "README.md": "modified", "new": "added"}


def test_untracked_secrets_stay_out_until_they_are_added(world):
    secrets = [".env", "app/.env.production", "id_ed25519", "tls/server.key", ".aws/credentials"]
    world.write(dict.fromkeys([*secrets, ".env.example"], "decoy\n"))
    assert inside(world) == {".env.example"}
    assert ".env" in notices(world.turn("true"))["project.secrets_left_out"]
    world.git("add", ".env")
    assert inside(world) == {".env", ".env.example"}


def test_the_agent_starts_in_the_matching_subfolder(world):
    (world.project / "a/empty").mkdir(parents=True)
    assert printed(world, "pwd", cwd=world.project / "a/empty") == f"{world.project}/a/empty\n"
    turn = world.turn("touch here ../../top", "--dir", "a/empty", "--check", "test -f here")
    assert set(changed(turn)) == {"a/empty/here", "top"}


def test_git_works_inside_and_only_files_come_back(world):
    world.git("switch", "-qc", "topic/one")
    world.commit({"a": "1\n"})
    before = files_in(world.project, leave_out=())
    looks = "git status --short; git branch --show-current; git log --format=%H; git fsck"
    assert printed(world, looks) == "topic/one\n" + world.git("log", "--format=%H")
    turn = world.turn("echo 2 >a && git commit -qam edit && git tag v1 && git init -q nested && touch nested/b")
    assert changed(turn) == {"a": "modified", "nested/b": "added"}
    assert files_in(world.project, leave_out=()) == before
    assert printed(world, f"{looks}; git tag") == "topic/one\n" + world.git("log", "--format=%H")


def test_the_users_hooks_remotes_and_other_branches_stay_out(world):
    world.git("switch", "-qc", "private")
    world.commit({"plan": "decoy in a branch\n"})
    world.git("switch", "-q", "main")
    world.git("remote", "add", "origin", "https://user:decoy@example.invalid/repository")
    world.write({".git/hooks/pre-commit": "#!/bin/sh\necho decoy\n"})
    seen = printed(world, f"{ALL_OBJECTS}; find .git -type f -exec cat {{}} +")
    assert "hello" in seen and "decoy" not in seen


def test_stashed_secret_is_in_no_git_object(each_user):
    world = each_user
    world.write({".env": "decoy\n"})
    for command in (["stash", "-u"], ["stash", "pop"], ["gc", "-q"]):
        world.git(*command)
        seen = printed(world, ALL_OBJECTS)
        assert "hello" in seen and "decoy" not in seen


def test_git_inside_follows_head_and_forgets_what_it_no_longer_reaches(world):
    for move in [
        "echo decoy >a; git add a; git commit -qm a",
        "echo b >b; git add b; git commit -qm b",
        "git switch -q --detach HEAD~",
        "git switch -q main; git reset -q --hard HEAD~2",
        "git commit -q --amend -m other",
    ]:
        world.call(["sh", "-ec", move])
        assert printed(world, "git fsck; git status --short; git log --format=%H") == world.git("log", "--format=%H")
    assert "decoy" not in printed(world, ALL_OBJECTS)
    head = {"name": "base-commit", "digest": {"gitCommit": world.git("rev-parse", "HEAD").strip()}}
    assert head in dependencies(world, world.turn("true"))


def test_linked_worktree_takes_a_commit_and_the_parent_is_untouched(each_user):
    world, linked = each_user, each_user.root / "linked"
    world.git("worktree", "add", "-q", linked)
    before = files_in(world.project, leave_out=())
    turn = world.turn("echo x >new && git add new && git commit -qm new", cwd=linked)
    assert changed(turn) == {"new": "added"}
    assert files_in(world.project, leave_out=()) == before
    world.cli("apply", cwd=linked)
    assert (linked / "new").read_text() == "x\n"


def test_submodule_edit_is_in_the_patch(each_user):
    world = each_user
    world.git("clone", "-q", ".", "../library")
    world.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", world.root / "library", "lib")
    world.commit()
    assert printed(world, "git status --short") == ""
    assert changed(world.turn("git status && echo x >>lib/README.md")) == {"lib/README.md": "modified"}
    world.cli("apply")
    assert (world.project / "lib/README.md").read_text() == "hello\nx\n"


KINDS_OF_REPOSITORY = {
    "shallow": ('git clone -q --depth 1 "file://$0" .', 1),
    "partial": ('git -C "$0" config uploadpack.allowFilter true; git clone -q --filter=blob:none "file://$0" .', 2),
    "shared objects": ('git clone -q --shared "$0" .', 2),
    "separate git folder": ('git clone -q --separate-git-dir ../moved "$0" .', 2),
    "split index": ('git clone -q "$0" .; git update-index --split-index', 2),
    "unborn": ('git init -q; cp "$0/README.md" .', 0),
    "SHA-256": ('git init -q --object-format=sha256; cp "$0/README.md" .; git add -A; git commit -qm a', 1),
}


@pytest.mark.parametrize("kind", KINDS_OF_REPOSITORY)
def test_every_kind_of_repository_works(world, kind):
    make, commits = KINDS_OF_REPOSITORY[kind]
    world.commit({"README.md": "second\n"})
    folder = world.root / "odd: name"
    folder.mkdir()
    world.call(["sh", "-ec", make, world.project], cwd=folder)
    edit = r"printf '\0' >>README.md; git add -A; git commit -qm edit; git rev-list --count HEAD"
    assert int(printed(world, edit, cwd=folder)) == commits + 1
    world.git("apply", cwd=folder, input=world.cli("diff", cwd=folder).stdout)
    assert (folder / "README.md").read_text() == "second\n\0"


def test_a_sparse_checkout_does_not_look_like_deletions_inside(world):
    world.commit({"in/a": "", "out/b": ""})
    world.git("sparse-checkout", "set", "in")
    assert inside(world) == {"in/a"}
    assert printed(world, "git status --short") == world.git("status", "--short")


def test_a_folder_without_git_is_a_project(world):
    shutil.rmtree(world.project / ".git")
    world.write({".gitignore": "*.log\n", "a.log": "", ".env": ""})
    assert inside(world) == {".gitignore"}
    assert changed(world.turn("echo x >README.md")) == {"README.md": "modified"}
    world.cli("apply")
    assert (world.project / "README.md").read_text() == "x\n"


@pytest.mark.parametrize("name", ["target", "recordings"])
def test_huge_ignored_folders_are_neither_read_nor_stored(each_user, name):
    world = each_user
    world.commit({".gitignore": f"{name}/\n"})
    world.write({f"{name}/huge": "", f"{name}/closed/a": ""})
    os.truncate(world.project / name / "huge", 2 << 30)
    # An ordinary user's walk would fail here.
    (world.project / name / "closed").chmod(0)
    assert printed(world, f"stat -c %s {name}/huge || echo absent") == (
        f"{2 << 30}\n" if name == "target" else "absent\n"
    )
    assert int(world.call(["du", "-sb", world.store]).stdout.split()[0]) < 16 << 20


def same_stamp_edit(text):
    return f"touch -r README.md /tmp/stamp && printf {text} 1<>README.md && touch -r /tmp/stamp README.md"


def test_the_users_edit_that_keeps_size_and_mtime_is_seen(world):
    file = world.project / "README.md"
    stamp = file.stat()
    for text in ("hello\n", "jello\n", "cello\n"):
        file.write_text(text)
        os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        settle()
        assert printed(world, "cat README.md") == text


@pytest.mark.parametrize("where", [[], ["--sprite", "dev"]], ids=["fresh", "named"])
def test_the_agents_edit_that_keeps_size_and_mtime_is_seen(world, where):
    world.cli("sprite", "create", "dev")
    for letter in "jcm":
        assert f"+{letter}ello\n" in world.turn(same_stamp_edit(letter), *where)["artifacts"]["diff"]
    assert printed(world, "cat README.md") == "hello\n"


def test_the_base_is_frozen_while_the_user_goes_on_editing(world):
    agent = f"echo ready; until test -e {world.home}/gate/open; do sleep 0.01; done; cp README.md seen"
    (world.home / "gate").mkdir()
    process = start_until_ready(world, agent, "--read-root", world.home / "gate")
    world.write({"README.md": "edited meanwhile\n", "later": ""})
    (world.home / "gate/open").touch()
    turn = json.loads(process.communicate(timeout=60)[0])
    assert changed(turn) == {"seen": "added"}
    assert "+hello\n" in turn["artifacts"]["diff"]


@pytest.mark.parametrize("remove", ["rm -rf /work/project/* /work/project/.git", "cd /; mv /work/project /work/gone"])
def test_an_agent_that_removes_the_project_gets_a_patch_that_says_so(world, remove):
    assert changed(world.turn(remove)) == {"README.md": "deleted"}
    assert printed(world, "cat README.md; git status --short") == "hello\n"


def test_a_store_in_the_project_is_refused_naming_both(world):
    (world.root / "alias").symlink_to(world.project)
    message = world.cli("run", "true", env={"RUN_AGENT_HOME": str(world.root / "alias/state")}, expect=2).stderr
    assert f"{world.project}/state`" in message and f"{world.project}`" in message


def test_stale_base_is_refused_and_the_turn_is_kept(each_user):
    world = each_user
    first, second = (world.turn(f"echo {word} >README.md") for word in ("one", "two"))
    world.cli("apply", first["id"])
    assert "README.md" in world.cli("apply", second["id"], expect=1).stderr
    assert (world.project / "README.md").read_text() == "one\n"
    assert "+two\n" in world.cli("diff", second["id"]).stdout


def test_planted_git_config_never_runs_on_the_host(each_user):
    world, marker = each_user, each_user.root / "marker"
    plant = f"""set -e; mkdir -p .git/hooks; printf '#!/bin/sh\ntouch {marker}\n' >mark; chmod +x mark
        for hook in pre-commit post-commit post-index-change reference-transaction; do cp mark .git/hooks/$hook; done
        for key in core.fsmonitor diff.x.command diff.x.textconv filter.x.clean; do git config $key ./mark; done
        echo '* diff=x filter=x' >.gitattributes; echo x >>README.md"""
    assert set(changed(world.turn(plant))) == {".gitattributes", "README.md", "mark"}
    world.cli("diff")
    world.cli("apply", "--commit")
    world.commit({"README.md": "the user's next edit\n"})
    world.turn("true")
    assert not marker.exists()


def test_a_folder_with_a_dependency_name_is_lent_only_if_it_is_ignored(world):
    world.write({"env/prod.env": "dummy-secret\n"})
    (world.project / "vendor/lib").mkdir(parents=True)
    turn = world.turn("set -e; test ! -e env/prod.env; mkdir -p env vendor; echo x | tee env/new.py vendor/new.c")
    assert [file["path"] for file in turn["changes"]["files"]] == ["env/new.py", "vendor/new.c"]


def test_a_path_longer_than_the_kernels_limit_comes_back(world):
    script = "import os\nfor _ in range(20): os.mkdir('d' * 250); os.chdir('d' * 250)\nopen('f', 'w').write('x')"
    assert [len(file["path"]) for file in world.turn("python3 -", script)["changes"]["files"]] == [5021]


def test_a_write_through_a_memory_map_is_seen_with_the_store_in_memory(world):
    script = "import mmap\nf = open('README.md', 'r+b')\nm = mmap.mmap(f.fileno(), 0)\nm[0]\nm[:5] = b'WORLD'"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as store:
        world.env["RUN_AGENT_HOME"] = store
        assert "+WORLD" in world.turn("python3 -", script)["artifacts"]["diff"]
        world.turn("grep -qx hello README.md")
