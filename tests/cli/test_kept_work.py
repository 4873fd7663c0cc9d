"""An agent's work is in the result, or in a kept sprite that the turn names."""

import json

import pytest
from support.observe import changed, in_sprite, notices, sprites
from support.repositories import GIT_CRYPT, SUBMODULE, commit_after, shell

OTHER_WORK = "sprite.other_work"
COMMIT = "echo precious >b; git add -A; git commit -qm fix"
# What the agent does, what the notice calls it, and how to read it in the sprite.
STRAY = {
    "branch": (f"git switch -qc fix; {COMMIT}; git switch -q main", "`fix`", "git show fix:b"),
    "tag": (f"git switch -q --detach; {COMMIT}; git tag t; git switch -q main", "tags/t`", "git show t:b"),
    "detached": (f"git switch -q --detach; {COMMIT}; git switch -q main", "commits", "git show HEAD@{1}:b"),
    "stash": ("echo precious >README.md; git stash -q", "a stash", "git show stash:README.md"),
    "untracked stash": ("echo precious >b; git stash -qu", "a stash", "git show stash^3:b"),
    "worktree": ("git worktree add -q ../w; echo precious >../w/b", "linked worktree", "cat ../w/b"),
    "worktree commit": (f"git worktree add -q ../w; cd ../w; {COMMIT}", "`w`", "git show w:b"),
}


@pytest.fixture(params=["local", "fly"])
def backend(request, world):
    if request.param == "fly":
        world.emulator()
    return ["--backend", request.param]


@pytest.mark.parametrize(
    ("agent", "paths"),
    [
        ("echo x | tee a.log b.log; git add -f a.log", {"a.log"}),
        ("mkdir -p out/d; echo x | tee out/d/a out/b; git add -f out/d; git commit -qm a", {"out/d/a"}),
        ("echo '!a.log' >>.gitignore; echo x | tee a.log b.log", {".gitignore", "a.log"}),
        ("rm .gitignore; mkdir out; echo x | tee a.log out/a", {".gitignore", "a.log", "out/a"}),
        ("git mv README.md README.log", {"README.md", "README.log"}),
    ],
    ids=["forced", "forced in a folder", "negated", "rules removed", "renamed"],
)
def test_a_file_that_the_agent_adds_or_stops_ignoring_comes_back(world, backend, agent, paths):
    world.commit({".gitignore": "*.log\nout/\n"})
    turn = world.turn(f"set -e; {agent}", *backend)
    assert set(changed(turn)) == paths and OTHER_WORK not in notices(turn)
    world.cli("apply", "--commit")
    assert set(world.git("show", "--format=", "--name-only", "--no-renames").split()) == paths
    world.cli("verify", "--tree", ".", "--base", "HEAD~")


def test_a_force_added_file_lasts_from_turn_to_turn(world):
    world.commit({".gitignore": "*.log\n"})
    world.cli("sprite", "create", "dev")
    world.turn("echo 1 >a.log; git add -f a.log", "--sprite", "dev")
    assert changed(world.turn("echo 2 >a.log", "--sprite", "dev")) == {"a.log": "modified"}


@pytest.mark.parametrize("kind", STRAY)
def test_work_that_the_result_lacks_keeps_its_sprite(world, backend, kind):
    agent, called, read = STRAY[kind]
    done = world.cli("run", "--json", f"set -e; {agent}", *backend)
    turn = json.loads(done.stdout)
    assert called in notices(turn)[OTHER_WORK] and turn["spriteId"] in done.stderr
    assert world.cli("sprite", "exec", turn["spriteId"], *backend, "--", "sh", "-c", read).stdout == "precious\n"


@pytest.mark.parametrize(
    "agent",
    [
        COMMIT,
        f"git switch -qc fix; {COMMIT}",
        f"git switch -qc fix; {COMMIT}; git switch -q main; git merge -q fix",
        f"git switch -qc fix; {COMMIT}; git switch -q main; git merge -q --squash fix",
        f"{COMMIT}; git commit -q --amend -m better",
        f"{COMMIT}; git reset -q HEAD~",
        "echo x >README.md; git stash -q; git stash pop -q",
        "git branch spare; git tag v2; git worktree add -q ../w",
    ],
    ids=["commit", "branch", "merged", "squashed", "amended", "reset", "popped", "nothing new"],
)
def test_work_that_the_result_holds_keeps_no_sprite(world, agent):
    assert OTHER_WORK not in notices(world.turn(f"set -e; {agent}"))
    assert sprites(world) == []


@pytest.mark.parametrize(
    ("setup", "agent", "path"),
    [
        ("", "git rm -q --cached README.md; echo README.md >.gitignore; git commit -qam untrack", "README.md"),
        ("", "git update-index --chmod=+x README.md", "README.md"),
        ("git config core.fileMode false", "echo x >>README.md; git add --chmod=+x README.md", "README.md"),
        ("", "echo x >>README.md; git add -u; git restore -s HEAD README.md", "README.md"),
        (SUBMODULE, "git -C lib commit -q --allow-empty -m x; git commit -qam bump", "lib"),
    ],
    ids=["untracked", "mode", "ignored mode", "staged", "submodule"],
)
def test_a_change_that_only_git_records_keeps_its_sprite(world, setup, agent, path):
    commit_after(world, setup)
    assert f"only git records (`{path}`)" in notices(world.turn(f"set -e; {agent}"))[OTHER_WORK]
    assert "only git records" in world.cli("apply").stderr


@pytest.mark.parametrize("agent", ["git add -A; git commit -qm all", "git reset -q", "touch a; git add a; echo 1 >a"])
def test_what_the_user_had_staged_or_edited_is_not_the_agents_work(world, agent):
    commit_after(world, f"{GIT_CRYPT}; touch gone")
    shell(world, "echo 1 >README.md; git add -u; echo 2 | tee -a README.md conf new; git rm -q --cached gone")
    assert notices(world.turn(f"set -e; {agent}")) == {}


@pytest.mark.parametrize("agent", ["git stash -qu; git stash drop", "git checkout -q .; git clean -qf"])
def test_a_patch_that_takes_out_the_users_uncommitted_work_says_so(world, agent):
    world.write({"README.md": "mine\n", "notes": "mine\n"})
    assert "`README.md`, `notes`" in notices(world.turn(agent))["project.uncommitted_removed"]
    assert "uncommitted work" in world.cli("apply").stderr
    world.cli("apply", "--reverse")
    assert shell(world, "cat README.md notes") == "mine\nmine\n"


@pytest.mark.parametrize("agent", ["git sparse-checkout set app", "git submodule deinit -q -f lib"])
def test_files_that_git_takes_off_the_disk_are_not_deleted(world, backend, agent):
    commit_after(world, f"{SUBMODULE}; mkdir app far; touch app/a far/b")
    assert changed(world.turn(f"set -e; {agent}; rm app/a", *backend)) == {"app/a": "deleted"}
    world.cli("apply", "--commit")
    world.cli("verify", "--tree", ".", "--base", "HEAD~")


def test_work_in_a_submodules_repository_keeps_its_sprite(world):
    commit_after(world, SUBMODULE)
    turn = world.turn("cd lib; echo precious >README.md; git stash -q")
    assert "a stash in `lib`" in notices(turn)[OTHER_WORK]


def test_a_file_added_to_git_in_a_lent_folder_keeps_its_sprite(world):
    world.commit({".gitignore": "vendor/\n"})
    world.write({"vendor/lib": "theirs\n"})
    turn = world.turn("echo precious >vendor/lib; git add -f vendor/lib")
    assert "vendor/lib" in notices(turn)[OTHER_WORK]
    assert in_sprite(world, turn["spriteId"], "git show :vendor/lib") == "precious\n"


def test_a_repository_that_cannot_be_read_keeps_its_sprite(world):
    turn = world.turn(f"{STRAY['branch'][0]}; echo '[' >.git/config; touch new")
    assert changed(turn) == {"new": "added"} and "could not be read" in notices(turn)[OTHER_WORK]


def test_tidying_never_takes_the_only_copy(world):
    deep = "/".join("d" * 250)
    world.cli("run", f"echo precious >b; mkdir -p {deep}; touch {deep}/x", expect=3)
    world.turn(STRAY["branch"][0])
    only_copies = set(sprites(world))
    assert len(only_copies) == 2
    for _ in range(45):
        world.turn("false", expect=1)
    assert only_copies < set(sprites(world)) and len(sprites(world)) < 40
    done = world.cli("gc", "--older-than", "0s", expect=3)
    assert set(sprites(world)) == only_copies
    assert all(name in done.stderr for name in only_copies)
    for name in only_copies:
        world.cli("sprite", "destroy", name)
    assert sprites(world) == []
