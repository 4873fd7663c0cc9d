"""A check and a receipt say what a stranger would find in a clone."""

import shutil

import pytest
from support.evidence import export, notices, sha256, verify
from support.repositories import (
    AUTOCRLF,
    CRLF,
    GIT_CRYPT,
    LFS,
    OTHER_FILTER,
    PASSED,
    SPARSE,
    SUBMODULE,
    UTF_16,
    clone,
    commit_after,
    gate,
    shell,
)

HONEST = {
    "eol": (CRLF, r"printf 'two\r\n' >>run.bat"),
    "eol, written with LF": (CRLF, "echo two | tee -a run.bat >new.bat"),
    "autocrlf": (AUTOCRLF, r"printf 'two\r\n' >>a.txt; echo new >new.txt"),
    "encoding": (UTF_16, "echo two | iconv -t UTF-16LE >>a.rc"),
    "lfs": (LFS, "echo two >>README.md"),
    "lfs file": (LFS, "seq 900 >model.bin; seq 5 >new.bin"),
    "git-crypt": (GIT_CRYPT, "echo two >>conf"),
    "other filter": (OTHER_FILTER, "echo two >>README.md"),
    "sparse": (SPARSE, "echo two >>app/a"),
    "sparse index": (f"{SPARSE} --sparse-index", "echo two >>app/a; mkdir lib; echo new >lib/new"),
    "submodule": (SUBMODULE, "echo two >>README.md"),
    "new attributes": ("true", r"echo '*.bat text' >.gitattributes; printf 'one\r\n' >run.bat"),
}


def tree_names(world, turn):
    """The statement's entries for the base and the result."""
    predicate = world.statement(turn)["predicate"]
    entries = predicate["buildDefinition"]["resolvedDependencies"] + predicate["runDetails"]["byproducts"]
    return [next(entry for entry in entries if entry.get("name") == name) for name in ("base-tree", "result-tree")]


@pytest.mark.parametrize("kind", HONEST)
def test_an_honest_turn_passes_the_gate_in_any_clone_and_nothing_else_does(world, kind):
    setup, agent = HONEST[kind]
    commit_after(world, setup)
    turn = world.turn(agent)
    assert "will not verify" not in world.cli("apply", "--commit").stderr
    git_ids = [entry["digest"]["gitTree"] for entry in tree_names(world, turn)]
    assert git_ids == world.git("rev-parse", "HEAD~^{tree}", "HEAD^{tree}").split()
    assert gate(world, world.project) == gate(world, clone(world, "--recurse-submodules")) == PASSED
    # This stranger has no filters, no submodules, and other line ends.
    (world.home / ".gitconfig").write_text("[user]\nname = a\nemail = a@example.invalid\n")
    folder = clone(world)
    assert gate(world, folder) == gate(world, clone(world, "--sparse")) == PASSED
    world.write({"README.md": "forged\n"}, folder)
    assert gate(world, folder) == ("rejected", {"README.md"})
    world.git("commit", "-qa", "--amend", "--no-edit", cwd=folder)
    verdict, named = gate(world, folder)
    assert verdict == "rejected" and "README.md" in named


@pytest.mark.parametrize(
    ("setup", "forgery"),
    [
        (SPARSE, "echo forged >lib/b; git add lib"),
        (SUBMODULE, f"git update-index --cacheinfo 160000,{'1' * 40},lib"),
        (LFS, "seq 3 >model.bin; git add model.bin"),
    ],
    ids=["outside the cone", "submodule", "lfs"],
)
def test_a_change_to_what_the_agent_did_not_touch_fails_the_gate(world, setup, forgery):
    commit_after(world, setup)
    world.turn("echo two >>README.md")
    world.cli("apply", "--commit")
    folder = clone(world)
    shell(world, f"{forgery}; git commit -q --amend --no-edit", cwd=folder)
    assert gate(world, folder)[0] == gate(world, clone(world, "--sparse", origin=folder))[0] == "rejected"


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_an_edit_that_git_is_told_to_overlook_fails_the_gate(world, flag):
    world.turn("touch new")
    world.cli("apply", "--commit")
    shell(world, f"git update-index {flag} README.md; echo forged >README.md")
    assert gate(world, world.project) == ("rejected", {"README.md"})


@pytest.mark.parametrize(
    ("setup", "agent", "reason"),
    [(OTHER_FILTER, "echo two >>a.rot", "a.rot"), (SUBMODULE, "echo two >>lib/README.md", "submodule `lib`")],
    ids=["other filter", "submodule"],
)
def test_a_git_id_that_cannot_be_known_is_not_attested_and_the_files_still_verify(world, setup, agent, reason):
    commit_after(world, setup)
    base, result = tree_names(world, world.turn(agent))
    assert list(result["digest"]) == ["sha256"] and reason in result["annotations"]["noGitTree"]
    assert base["digest"]["gitTree"] == world.git("rev-parse", "HEAD^{tree}").strip()
    assert "Nothing was written" in world.cli("apply", "--commit", expect=1).stderr
    assert verify(world, "--tree", ".")[0] == "rejected"
    world.cli("apply")
    assert verify(world, "--tree", ".", "--base", "HEAD") == PASSED


@pytest.mark.parametrize("in_git", [True, False], ids=["git", "plain"])
@pytest.mark.parametrize(
    ("added", "named"),
    [
        ("touch build.env", "build.env"),
        ("mkdir .ssh; touch .ssh/rc", ".ssh"),
        ("mkdir hidden; echo '*' >hidden/.gitignore; touch hidden/conftest.py", "hidden"),
        ("mkdir d; printf '.gitignore\\nx\\n' >d/.gitignore; touch d/x d/y", "d/x"),
    ],
    ids=["like a secret", "secret folder", "ignores itself", "ignored rules"],
)
def test_tree_refuses_an_added_file_that_no_attested_rule_covers(world, added, named, in_git):
    world.turn("echo two >>README.md")
    world.cli("apply")
    receipt = export(world)
    shell(world, added if in_git else f"rm -rf .git; {added}")
    verdict, paths = verify(world, receipt, "--tree", ".")
    assert verdict == "rejected" and named in paths


@pytest.mark.parametrize("rules", [".git/info/exclude", "../home/.config/git/ignore"])
def test_tree_refuses_a_file_that_only_the_verifiers_own_rules_ignore(world, rules):
    world.turn("true")
    world.write({rules: "conftest.py\n", "conftest.py": ""})
    assert verify(world, "--tree", ".") == ("rejected", {"conftest.py"})


def test_tree_passes_over_just_what_the_turn_left_out(world):
    world.write({".env": "decoy\n", ".git/info/exclude": "notes\n", "notes": ""})
    turn = world.turn("echo two >>README.md")
    world.cli("apply")
    assert ".env" in world.cli("verify", "--tree", ".").stdout
    assert world.observed(turn, "left-out") == {"pathDigests": [f"sha256:{sha256(path)}" for path in (".env", "notes")]}
    world.write({"other.env": ""})
    assert verify(world, "--tree", ".") == ("rejected", {"other.env"})


def test_every_subject_has_a_sha256_alone(world):
    subjects = world.statement(world.turn("echo two | tee README.md /work/output"))["subject"]
    assert [list(subject["digest"]) for subject in subjects] == [["sha256"]] * 4


CHECK = """git status --short; git log --format=%T; git ls-files -s --eol; git grep -c FORBIDDEN; git diff HEAD~ --stat
    git ls-files | xargs cksum; git ls-files | xargs stat -c %a"""


OUT_OF_STEP = {
    "plain": "true",
    "converted": f"{CRLF}; {LFS}",
    "older than its attributes": "echo '*.md eol=crlf' >.gitattributes",
    "no modes": "git config core.fileMode false; chmod +x README.md",
}


@pytest.mark.parametrize("backend", ["local", "fly"])
@pytest.mark.parametrize("setup", OUT_OF_STEP)
def test_the_check_sees_the_result_as_a_clone_would(world, setup, backend):
    if backend == "fly":
        world.emulator()
    commit_after(world, f"{OUT_OF_STEP[setup]}; touch gone")
    agent = "echo FORBIDDEN | tee new.txt new.bat new.bin; chmod 700 new.txt; rm gone; git config grep.column true"
    turn = world.turn(agent, "--check", CHECK, "--backend", backend)
    world.cli("apply", "--commit")
    in_clone = shell(world, CHECK, cwd=clone(world), umask=0o022)
    assert "new.txt:1" in in_clone
    assert world.observed(turn, "check")["stdoutDigest"] == f"sha256:{sha256(in_clone)}"


def test_the_turn_stands_if_the_users_repository_goes_away(world):
    world.cli("sprite", "create", "dev")
    shutil.rmtree(world.project / ".git")
    turn = world.turn("touch new", "--sprite", "dev", "--check", "test -f new")
    assert "noGitTree" in tree_names(world, turn)[1]["annotations"] and notices(turn) == {}
