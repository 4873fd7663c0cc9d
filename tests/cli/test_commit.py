"""`apply --commit` and `--branch` commit the turn's change alone, or refuse."""

import json

import pytest
from support.applying import LINES, PATHS, refused, sample_turn
from support.evidence import contents, export, verify
from support.repositories import GIT_CRYPT, LFS, PASSED, SPARSE, clone, commit_after, gate, shell

WILL_NOT_VERIFY = "commit.will_not_verify"


@pytest.fixture
def turn(world):
    return sample_turn(world)


def committed_paths(world):
    return world.git("show", "--format=", "--name-only", "--no-renames").splitlines()


def message(world, commit="HEAD"):
    """Without our trailer."""
    return world.git("log", "-1", "--format=%B", commit).split("Attestation-Ref: ")[0].strip()


def test_commit_takes_only_the_turns_paths(world, turn):
    world.write({"staged": "staged\n", "README.md": "staged\n"})
    world.git("add", "-A")
    world.write({"README.md": "unstaged\n", "untracked": ""})
    status = world.git("status", "--short")
    assert WILL_NOT_VERIFY not in world.cli("apply", "--commit").stderr
    assert committed_paths(world) == PATHS
    assert (world.git("status", "--short"), world.git("show", ":README.md")) == (status, "staged\n")
    message = world.git("log", "-1", "--format=%s|%(trailers:key=Attestation-Ref,valueonly)")
    assert message.strip() == f"Spell out two|{turn['attestationRef']}"


def test_commit_after_apply_commits_once_and_can_be_reversed(world, turn):
    base = world.git("rev-parse", "HEAD").strip()
    world.cli("apply")
    for _ in range(2):
        assert WILL_NOT_VERIFY not in world.cli("apply", "--commit").stderr
        assert (world.git("rev-list", "--count", f"{base}.."), world.git("status", "--short")) == ("1\n", "")
    world.cli("apply", "--commit", "--reverse")
    assert world.git("diff", base, "HEAD") == world.git("status", "--short") == ""
    assert f"Reverts-Attestation-Ref: {turn['attestationRef']}" in world.git("log", "-1")


@pytest.mark.parametrize(
    ("setup", "verifies"),
    [
        ("true", True),
        ("echo '* text=auto' >.gitattributes; git add -A; git commit -qm a", True),
        ("echo '* eol=crlf' >.gitattributes; git add -A; git commit -qm a", True),
        ("git config core.autocrlf input", True),
        ("git config core.fileMode false", True),
        ("git lfs install; git lfs track new; git add -A; git commit -qm a", True),
        ("echo mine >untracked", False),
        ("echo mine >README.md", False),
        ("rm -rf .git README.md; git init -q", True),
        ("git checkout -q --detach", True),
    ],
    ids=["clean", "text", "crlf", "autocrlf", "no modes", "lfs", "untracked", "dirty", "no commit", "detached"],
)
def test_commit_says_when_a_clone_will_not_verify(world, setup, verifies):
    shell(world, setup)
    world.turn("printf 'ab\\r\\n' >new; chmod +x new")
    warned = WILL_NOT_VERIFY in world.cli("apply", "--commit").stderr
    world.git("clone", "-q", ".", world.root / "clone")
    verdict, _ = verify(world, export(world), "--tree", world.root / "clone")
    assert (warned, verdict == "passed") == (not verifies, verifies)


def test_commit_takes_paths_literally(world):
    world.commit({"a.txt": "", "was-file": "", "was-folder/a": ""})
    world.turn("touch '*.txt' ':(top)x' ./-n; rm -r was-*; mkdir was-file; touch was-file/a was-folder")
    world.write({"a.txt": "mine\n"})
    world.cli("apply", "--commit")
    assert world.git("status", "--short") == " M a.txt\n"


@pytest.mark.parametrize(
    "setup", ["rm -rf .git", "touch .git/index.lock", "git rev-parse HEAD >.git/MERGE_HEAD", "git config user.name ''"]
)
def test_a_commit_that_cannot_be_made_writes_nothing(world, turn, setup):
    shell(world, setup)
    assert "Nothing was written" in refused(world, turn["id"], "--commit")


@pytest.mark.parametrize("staged", [False, True], ids=["unstaged", "staged"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_the_users_edit_of_the_same_file_stays_uncommitted(world, staged, when):
    world.commit({"lines": LINES})
    edit = "sed -i s/^19$/mine/ lines" + ("; git add lines" if staged else "")
    shell(world, edit if when == "before" else "")
    world.turn("sed -i s/^2$/agent/ lines")
    shell(world, edit if when == "after" else "")
    world.cli("apply", "--commit", "--merge")
    committed = LINES.replace("\n2\n", "\nagent\n")
    assert world.git("show", "HEAD:lines") == committed
    assert (world.project / "lines").read_text() == committed.replace("19", "mine")
    assert world.git("status", "--short") == ("M  lines\n" if staged else " M lines\n")


@pytest.mark.parametrize(
    ("mine", "agent"),
    [
        ("echo private >notes", "echo agent >>notes"),
        ("echo private >notes", "mv notes moved"),
        ("echo private >notes; git add notes", "echo agent >>notes"),
        ("echo private >>README.md", "echo agent >>README.md"),
        ("echo private >>README.md", "mv README.md moved"),
        ("rm README.md", "echo agent >README.md"),
    ],
    ids=["untracked", "untracked, renamed", "staged", "next line", "edited, renamed", "removed"],
)
def test_a_change_that_builds_on_the_users_own_is_not_committed(world, mine, agent):
    shell(world, mine)
    world.turn(f"{agent}; touch new")
    for how in (["--commit"], ["--branch", "fix"]):
        assert "not committed" in refused(world, *how)
    world.cli("apply")


def test_the_users_change_of_mode_stays_uncommitted(world):
    shell(world, "chmod +x README.md")
    world.turn("echo agent >>README.md")
    world.cli("apply", "--commit")
    assert world.git("ls-tree", "HEAD").startswith("100644") and "new mode 100755" in world.git("diff")


def test_an_edit_that_the_user_hides_from_git_stays_hidden(world):
    world.commit({"lines": LINES})
    shell(world, "git update-index --skip-worktree lines; sed -i s/^19$/mine/ lines")
    world.turn("sed -i s/^2$/agent/ lines")
    world.cli("apply", "--commit")
    assert "mine" not in world.git("show", "HEAD:lines") and world.git("ls-files", "-t", "lines") == "S lines\n"


def test_filtered_files_are_committed_as_their_filters_would(world):
    commit_after(world, f"{LFS}; {GIT_CRYPT}")
    world.turn("seq 900 >new.bin; echo private >conf")
    world.cli("apply", "--commit")
    assert "private" not in world.git("show", "HEAD:conf") and "git-lfs" in world.git("show", "HEAD:new.bin")
    restored = shell(world, "git lfs fsck >/dev/null; rm conf new.bin; git checkout -q .; cat conf; wc -l <new.bin")
    assert (restored, world.git("status", "--short")) == ("private\n900\n", "")


@pytest.mark.parametrize(
    ("agent", "args", "expected"),
    [
        ("git commit -qam 'Count' -m 'To two.'", [], "Count\n\nTo two."),
        ("git commit -qam One; git commit -q --allow-empty -m Two", [], "One\n\nTwo"),
        ("git switch -qc fix; git commit -qam Draft; git commit -q --amend -m Final", [], "Final"),
        ("git commit -qam Theirs", ["-m", "- Mine"], "- Mine"),
        ("true", [], "The prompt"),
    ],
    ids=["one", "several", "amended", "overridden", "none"],
)
def test_the_message_is_the_agents_unless_one_is_given(world, agent, args, expected):
    turn = world.turn(f"echo two >>README.md; {agent}", "The prompt\nin full")
    world.cli("apply", "--commit", *args)
    assert message(world) == expected
    assert world.git("log", "-1", "--format=%an %(trailers:key=Attestation-Ref,valueonly)").split() == [
        "test",
        turn["attestationRef"],
    ]


def test_the_users_own_commits_that_the_agent_rebased_give_no_message(world):
    shell(world, "git switch -qc topic; touch a; git add a; git commit -qm Mine; git switch -q main")
    commit_after(world, "touch b")
    world.git("switch", "-q", "topic")
    world.turn("git rebase -q main && touch c && git add c && git commit -qm Theirs")
    world.cli("apply", "--commit")
    assert message(world) == "Theirs"


@pytest.mark.parametrize("index", ["", "--sparse-index"])
def test_an_edit_outside_the_sparse_checkout_is_committed_as_an_edit(world, index):
    commit_after(world, f"mkdir lib; touch lib/c; {SPARSE.replace('app lib', 'app')} {index}")
    world.turn("git sparse-checkout add lib && echo two >>lib/b")
    world.cli("apply", "--commit")
    assert world.git("show", "--format=", "--numstat") == "1\t0\tlib/b\n" and world.git("status", "--short") == ""
    assert gate(world, clone(world)) == PASSED


def test_nothing_is_committed_beside_conflicts(world):
    shell(world, "git switch -qc other; echo 1 >README.md; git commit -qam 1; git switch -q main")
    shell(world, "echo 2 >README.md; git commit -qam 2; ! git rebase -q other")
    world.turn("touch new")
    assert "conflicts" in refused(world, "--commit")


def test_a_later_turn_on_a_sprite_has_only_its_own_messages(world):
    world.cli("sprite", "create", "dev")
    for word in ("One", "Two"):
        world.turn(f"touch {word}; git add -A; git commit -qm {word}", "--sprite", "dev")
        world.cli("apply", "--commit")
        assert message(world) == word
    assert gate(world, clone(world)) == PASSED


def test_a_secret_in_a_commit_message_is_masked(world):
    secret = "dummy-s3cret-0123456789"
    world.turn('touch new; git add new; git commit -qm "Use $TOKEN"', "--env", "TOKEN", env={"TOKEN": secret})
    world.cli("apply", "--commit")
    assert message(world).startswith("Use ") and secret not in message(world)


def test_ten_turns_become_ten_branches_on_their_base(world):
    base = world.git("rev-parse", "HEAD")
    turns = [world.turn(f"echo {number} >README.md") for number in range(10)]
    world.commit({"later": ""})
    shell(world, "echo staged >README.md; git add -u; echo mine >README.md")
    before = contents(world.project), (world.project / ".git/index").read_bytes(), world.git("rev-parse", "HEAD")
    for number, turn in enumerate(turns):
        done = json.loads(world.cli("apply", turn["id"], "--branch", f"try/{number}", "-m", "Try", "--json").stdout)
        assert world.git("rev-parse", done["branch"], f"try/{number}~") == f"{done['commit']}\n{base}"
        assert world.git("show", f"try/{number}:README.md") == f"{number}\n"
    assert (
        contents(world.project),
        (world.project / ".git/index").read_bytes(),
        world.git("rev-parse", "HEAD"),
    ) == before
    assert gate(world, clone(world, "--branch=try/3"), turn=turns[3]) == PASSED


def test_a_branch_is_never_moved(world, turn):
    world.git("branch", "taken/below")
    for name in ("main", "main/below", "taken", "taken/below"):
        assert "already" in refused(world, "--branch", name)


@pytest.mark.parametrize(
    "args",
    [["--branch", "a..b"], ["--branch=-x"], ["--branch", "x", "--reverse"], ["-m", "x"], ["--commit", "-m", " "]],
)
def test_a_bad_branch_or_message_is_bad_input(world, turn, args):
    before = contents(world.project), contents(world.project / ".git")
    world.cli("apply", *args, expect=2)
    assert (contents(world.project), contents(world.project / ".git")) == before
