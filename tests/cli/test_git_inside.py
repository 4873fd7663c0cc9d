"""git answers in a sandbox as it does in the user's checkout."""

import os
import shutil
import time

import pytest
from support.observe import changed, files_in, printed
from support.repositories import (
    AUTOCRLF,
    CRLF,
    GIT_CRYPT,
    LFS,
    OTHER_FILTER,
    SPARSE,
    SUBMODULE,
    UTF_16,
    clone,
    commit_after,
    same_inside,
    shell,
)
from support.world import TOOLS

LOOKS = "git status; git diff; git diff --cached; git log --stat --decorate; git ls-files -s -v"
CONVERSIONS = {
    "lfs": LFS,
    "git-crypt": GIT_CRYPT,
    "other filter": OTHER_FILTER,
    "eol": CRLF,
    "autocrlf": AUTOCRLF,
    "encoding": UTF_16,
    "ident": "echo '*.c ident' >.gitattributes; echo '$Id$' >a.c; git add -A; rm a.c; git checkout -q a.c",
    "no modes": "git config core.fileMode false; chmod +x README.md",
    "no links": "ln -s README.md link; git add -A; git config core.symlinks false; rm link; git checkout -q link",
    "global attributes": r"mkdir -p ~/.config/git; echo '* text' >~/.config/git/attributes; printf 'a\r\n' >a",
}


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_converted_files_look_unedited_and_survive_a_checkout(world, kind):
    commit_after(world, CONVERSIONS[kind])
    before = files_in(world.project, leave_out=())
    # The next turn's warm copy has these files written again.
    assert "working tree clean" in printed(world, "git ls-files -z | xargs -0 touch; git status")
    files = "git ls-files | grep -v -e gitattributes -e README -e '^a$'"
    for command in ["git checkout -q .", "git stash -q; git reset -q --hard", f"{files} | xargs rm -f; git restore ."]:
        assert changed(world.turn(f"set -e; {command}")) == {}
    assert files_in(world.project, leave_out=()) == before
    same_inside(world, LOOKS)


@pytest.mark.parametrize(("setup", "path"), [(LFS, "model.bin"), (GIT_CRYPT, "conf"), (OTHER_FILTER, "a.rot")])
def test_the_agents_edit_of_a_filtered_file_survives_a_stash_and_a_commit(world, setup, path):
    commit_after(world, setup)
    base = (world.project / path).read_text()
    work = f"""echo more >>{path}; git stash -q; cat {path}; git stash pop -q
        git commit -qam more; rm {path}; git checkout -q .; cat {path}; git status --short"""
    assert printed(world, work) == f"{base}{base}more\n"
    world.cli("apply")
    assert (world.project / path).read_text() == f"{base}more\n"


@pytest.mark.parametrize(("setup", "path"), [(LFS, "model.bin"), (GIT_CRYPT, "conf")], ids=["lfs", "git-crypt"])
def test_a_filtered_file_is_had_as_on_the_default_branch_and_never_as_a_pointer(world, setup, path):
    commit_after(world, setup)
    commit_after(world, f"echo main >{path}")
    commit_after(world, f"git switch -qc topic; echo topic >{path}")
    shell(world, f"echo mine >{path}")
    assert printed(world, f"git checkout -q .; cat {path}; git switch -q main; cat {path}") == "topic\nmain\n"
    older = world.cli("run", f"git checkout main~ -- {path}", expect=1)
    assert "not in the sandbox" in older.stderr
    assert "\n-mine\n+topic\n" in world.cli("diff").stdout


def test_the_real_git_lfs_works_inside_too(world):
    commit_after(world, LFS)
    work = "seq 9 >new.bin; git add -A; git lfs install; rm *.bin; git checkout -q .; git lfs fsck; cksum *.bin"
    same_inside(world, work, "--read-root", TOOLS / "git")


def test_a_git_crypt_file_has_a_readable_diff_and_its_key_stays_out(world):
    commit_after(world, GIT_CRYPT)
    commit_after(world, "echo newer >>conf")
    assert "+more" in same_inside(
        world, "echo more >>conf; git diff --stat; git diff | grep -v ^index; git restore conf"
    )
    assert "+newer" in printed(world, "git --no-pager -C . log -p conf")
    key = (world.project / ".git/git-crypt/keys/default").read_bytes()
    everything = "git cat-file --batch-all-objects --batch; find .git -type f -exec cat {} +"
    assert key[-32:].hex() not in printed(world, f"({everything}) | od -An -v -tx1 | tr -d ' \\n'")


def test_the_users_filter_never_runs_for_a_turn(world):
    commit_after(world, OTHER_FILTER)
    for action in ("clean", "smudge"):
        world.git("config", f"filter.rot.{action}", f"touch {world.root}/marker; cat")
    world.write({"a.rot": "mine\n"})
    world.turn("echo agent | tee a.rot b.rot; git add -A", "--check", "git status")
    world.cli("apply")
    world.cli("verify", "--tree", ".")
    assert not (world.root / "marker").exists()


def test_the_default_branch_upstreams_and_tags_are_there(world):
    shell(world, "git tag -a v1.2 -m v1.2; git commit -q --allow-empty -m more; git tag light")
    folder = clone(world)
    shell(
        world, "git switch -qc topic; echo two >>README.md; git commit -qam two; git push -qu origin topic", cwd=folder
    )
    shell(world, "git commit -q --allow-empty -m ahead", cwd=folder)
    looks = """git describe; git describe --tags; git diff --stat main; git log --oneline origin/HEAD..
        git status -sb; git merge-base origin/main HEAD; git branch -avv; git tag -n; git rev-parse @{u}"""
    assert "ahead 1" in same_inside(world, looks, cwd=folder)


def test_a_tag_that_no_given_branch_reaches_stays_out(world):
    shell(
        world, "git switch -qc private; git commit -q --allow-empty -m decoy; git tag -am decoy t; git switch -q main"
    )
    assert "decoy" not in printed(world, "git tag; git cat-file --batch-all-objects --batch")


STATES = {
    "staged and unstaged": "echo two >>a; git add a; echo three >>a; echo two >>b; touch new",
    "renamed and removed": "git mv a moved; git rm -q --cached b; rm README.md",
    "intent to add": "echo new >new; git add -N new",
    "hidden edits": "git update-index --skip-worktree a; git update-index --assume-unchanged b; echo x | tee a b",
    "conflict": """git switch -qc other; echo other >a; git commit -qam other; git switch -q main
        echo main >a; git commit -qam main; ! git merge -q other; git branch -qD other""",
    "detached": "git switch -q --detach HEAD~",
    "index version 4": "git update-index --index-version 4; echo two >>a; git add a",
    "split index": "git update-index --split-index; echo two >>a; git add a",
    "untracked cache": "git config core.untrackedCache true; touch new; git status",
    "sparse": SPARSE,
    "sparse index": f"{SPARSE} --sparse-index; echo two >>app/a; git add app",
    "sparse patterns": "git sparse-checkout set --no-cone /a",
    "submodule": f"{SUBMODULE}; git commit -qm lib",
    "edited submodule": f"{SUBMODULE}; git commit -qm lib; cd lib; echo two >>a; git commit -qam two; echo x >>b",
    "submodule left empty": f"{SUBMODULE}; git commit -qm lib; git submodule deinit -q lib",
}


@pytest.mark.parametrize("state", STATES)
def test_the_state_of_a_checkout_looks_the_same(world, state):
    world.commit({"a": "one\n", "b": "one\n"})
    shell(world, STATES[state])
    looks = "git status --porcelain=v2 --branch; git diff; git diff --cached; git log; git ls-files -s -v"
    for _ in ("cold", "warm"):
        same_inside(world, f"{looks}; git submodule -q foreach 'git status --short; git log'")
    assert changed(world.turn("git add -u")) == {}


@pytest.mark.parametrize("options", ["--ref-format=reftable", "--object-format=sha256"])
def test_other_formats_of_repository_look_the_same(world, options):
    shutil.rmtree(world.project / ".git")
    commit_after(world, f"git init -qb topic {options}")
    shell(world, "git tag -am one v1; echo two >>README.md")
    assert "On branch topic" in same_inside(world, f"{LOOKS}; git describe")


@pytest.mark.parametrize("option", ["--filter=tree:0", "--filter=blob:none", "--depth=1"])
def test_a_clone_that_lacks_objects_needs_no_origin(world, option):
    for text in ("one", "two"):
        world.commit({"d/a": text})
    world.git("config", "uploadpack.allowFilter", "true")
    folder = clone(world, option)
    shutil.rmtree(world.project / ".git")
    looks = "echo three >d/a; git status --short; git diff; git log --format=%H%s; git restore d"
    same_inside(world, looks, cwd=folder)
    assert changed(world.turn("echo x >d/b; git add -A; git commit -qm x", "--check", "git grep x", cwd=folder))


def test_history_is_whole_where_it_fits(world):
    commit = "commit refs/heads/main\ncommitter a <a@example.invalid> 1 +0000\ndata 0\n"
    world.git("fast-import", "--quiet", input=f"{commit}from refs/heads/main^0\n" + commit * 1500)
    assert same_inside(world, "git rev-list --count HEAD") == "1502\n"


def test_an_amended_commit_does_not_store_the_history_again(world):
    world.commit({"old": os.urandom(4 << 20)})
    (world.project / "old").unlink()
    world.commit()
    sizes = []
    for number in range(4):
        world.write({"README.md": f"{number}\n"})
        world.git("commit", "-qa", "--amend", "--no-edit")
        world.turn("git cat-file -e HEAD~:old")
        sizes.append(sum(pack.stat().st_size for pack in (world.store / "packs").iterdir()))
    assert 4 << 20 < sizes[0] <= sizes[-1] < sizes[0] + (1 << 20)


def test_a_history_that_is_too_large_reaches_the_merge_base_and_the_nearest_tag(world):
    world.git("config", "core.compression", "0")
    world.git("config", "core.bigFileThreshold", "1m")
    commit_after(world, "head -c 260M /dev/zero >huge")
    commit_after(world, "rm huge")
    shell(world, "git tag -am one v1; git commit -q --allow-empty -m fork; git switch -qc topic")
    world.commit({"a": ""})
    shell(world, "git switch -q main; git commit -q --allow-empty -m later; git switch -q topic")
    for _ in range(2):
        same_inside(world, "git describe; git diff --stat main...; git log --format=%H v1..; git fsck")
        assert printed(world, "git rev-parse --is-shallow-repository; du -sm .git").split()[:2] == ["true", "1"]
        world.commit()


@pytest.mark.parametrize("backend", ["local", "fly"])
def test_git_status_reads_no_unchanged_file(world, backend):
    if backend == "fly":
        world.emulator()
    world.commit({f"d/{number}": f"{number}\n" for number in range(50)})
    time.sleep(0.05)
    # This trusts stat data alone, so it names each file that `git status` would have to read.
    stale = "git diff-files --name-only"
    for _ in ("cold", "warm"):
        work = f"{stale}; git fsck; touch d/3; echo 3 >d/4"
        assert printed(world, work, "--backend", backend, "--check", "git diff-index --quiet HEAD") == ""
    world.write({"d/1": "2\n"})
    os.utime(world.project / "d/2")
    assert printed(world, f"{stale}; git status --short", "--backend", backend) == "d/1\n M d/1\n"


def test_a_stamped_index_never_hides_an_edit(world):
    world.commit({"a": "1\n"})
    for text in ["2\n", "1\n", "3\n", "1\n"]:
        world.write({"a": text})
        same_inside(world, "git status --short; git diff")
        assert printed(world, "echo 9 >a; git status --short") == " M a\n"


def test_git_is_the_same_on_fly(world):
    commit_after(world, f"{LFS}; {CRLF}")
    shell(world, "git tag v1; git switch -qc topic; echo two >>README.md; git add -u; echo 1 >>model.bin")
    world.emulator()
    same_inside(world, f"{LOOKS}; git describe --tags", "--backend", "fly")
    assert changed(world.turn("rm run.bat; git checkout -q run.bat", "--backend", "fly")) == {}
