"""Random mixes of git's features, each compared with real git. REPOSITORY_SEEDS=N runs more of them."""

import os
import random
import re
import shutil

import pytest
from support.observe import files_in, printed
from support.repositories import PASSED, ROT13, clone, gate, shell

SEEDS = range(int(os.environ.get("REPOSITORY_SEEDS", "16")))
# The extension of each kind of file, and its attributes.
ATTRIBUTES = {
    "bin": "filter=lfs diff=lfs merge=lfs -text",
    "conf": "filter=git-crypt diff=git-crypt -text",
    "rot": "filter=rot",
    "bat": "text eol=crlf",
    "auto": "text=auto",
    "rc": "text working-tree-encoding=UTF-16LE",
}
CLONES = [[], [], ["--depth=2", "--no-single-branch"], ["--filter=blob:none"], ["--filter=tree:0"]]
LOOKS = """git status --porcelain --branch; git diff; git diff --cached; git diff HEAD --stat
    git log --format='%H %T %s%d'; git describe --always; git submodule -q foreach git status --short"""


def append(path, line, random):
    """A command that adds a line to a file, in the file's own encoding."""
    encode = "| iconv -t UTF-16LE" if path.endswith(".rc") else ""
    end = random.choice([r"\n", r"\r\n"])
    return f"mkdir -p {os.path.dirname(path)}; printf '{line}{end}' {encode} >>{path}"


class Mix:
    def __init__(self, world, seed):
        self.world, self.random = world, random.Random(seed)
        self.kinds = ["txt", *(kind for kind in ATTRIBUTES if self.maybe())]
        self.has_submodule, self.is_sparse = self.maybe(), self.maybe()
        self.lines = 0

    def maybe(self):
        return self.random.random() < 0.5

    def append(self, path):
        self.lines += 1
        return append(path, f"line {self.lines}, long enough for git-crypt to show", self.random)

    def make_origin(self):
        world, origin = self.world, self.world.root / "origin"
        autocrlf = self.random.choice(["false", "false", "true", "input"])
        settings = {"core.autocrlf": autocrlf, "protocol.file.allow": "always", "uploadpack.allowFilter": "true"}
        for key, value in {**settings, "filter.rot.clean": ROT13, "filter.rot.smudge": ROT13}.items():
            world.git("config", "--global", key, value)
        shell(world, "git lfs install --skip-repo; git clone -q . ../library; git init -q ../origin")
        rules = "".join(f"*.{kind} {ATTRIBUTES[kind]}\n" for kind in self.kinds[1:])
        world.write({".gitattributes": rules, ".gitignore": "*.log\n"}, origin)
        steps = ["git-crypt init; git-crypt export-key ../key"] if "conf" in self.kinds else []
        steps += [f"git submodule add -q file://{world.root}/library sub"] if self.has_submodule else []
        paths = [f"{folder}/{kind}.{kind}" for folder in ("mine", "app", "app/deep", "far") for kind in self.kinds]
        for number in range(3):
            steps += [self.append(path) for path in paths if number == 0 or self.maybe()]
            steps += ["git add -A", f"git commit -q --allow-empty -m {number}", f"git tag -am {number} v{number}"]
        shell(world, "\n".join(steps), cwd=origin)
        return origin

    def make_checkout(self, origin):
        formats = ["--ref-format=reftable"] if self.maybe() and not self.has_submodule else []
        folder = clone(self.world, "--recurse-submodules", *formats, *self.random.choice(CLONES), origin=origin)
        steps = ["git-crypt unlock ../key"] if "conf" in self.kinds else []
        if self.is_sparse:
            steps += [f"git sparse-checkout set app mine {self.random.choice(['', '--sparse-index'])}"]
        if self.maybe():
            steps += ["git switch -qc topic", self.append("app/txt.txt"), "git commit -qam topic"]
        shell(self.world, "\n".join(steps), cwd=folder)
        return folder

    def edits(self, folder, top):
        """Commands that change some of the files below `top`. No edit under an unknown filter can be compared."""
        paths = sorted(str(path.relative_to(folder)) for path in (folder / top).rglob("*.*") if path.suffix != ".rot")
        steps = []
        for path in self.random.sample(paths, self.random.randint(1, len(paths))):
            name, kind = path.rsplit(".", 1)
            new = f"{name}-{self.lines}.{kind}"
            edit, add = self.append(path), self.append(new)
            steps += [
                self.random.choice(
                    [
                        edit,
                        f"{edit}; git add {path}",
                        f"{edit}; git add {path}; {self.append(path)}",
                        f"{edit}; git checkout -q {path}",
                        add,
                        f"{add}; git add {new}",
                        f"rm {path}",
                        f"chmod +x {path}",
                        f"git add {path}; git mv {path} {new}",
                    ]
                )
            ]
        return "\n".join([*steps, self.append(f"{top}/{self.lines}.txt")])


def comparable(output):
    """The sandbox has no git-crypt key, so it cannot have the ids of new ciphertext, nor its likeness to the old."""
    return re.sub(r"(diff --git \S+\.conf .*\n(?:(?:old|new|deleted) .*\n)*)index .*\n", r"\1", output)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_repository_behaves_as_with_real_git(world, seed):
    mix = Mix(world, seed)
    project = world.project = mix.make_checkout(mix.make_origin())

    def twin(name):
        return shutil.copytree(project, world.root / name, symlinks=True)

    def git_tree_after(script, folder):
        return shell(world, f"{script}\ngit add -A; git write-tree", cwd=folder)

    # Beside the user's uncommitted work, git says the same inside, and the commit has the turn's change alone.
    clean = twin("clean")
    shell(world, mix.edits(project, "mine"))
    dirty, edits = twin("dirty"), mix.edits(project, "app")
    script = f"{LOOKS}\n{edits}\n{LOOKS}"
    outside = shell(world, script, cwd=dirty)
    # A partial clone fetches what it is asked for, and the sandbox has only what has been fetched.
    status = shell(world, f"({LOOKS}) >/dev/null; git status --porcelain")
    assert comparable(printed(world, script)) == comparable(outside)
    world.cli("apply", "--commit")
    assert files_in(project) == files_in(dirty)
    assert world.git("rev-parse", "HEAD^{tree}") == git_tree_after(edits, clean)
    assert world.git("status", "--porcelain") == status

    # From a commit, a turn gives git's own tree, and verifies in a fresh clone.
    shell(world, "git add -A; git commit -qm mine")
    committed, edits = twin("committed"), mix.edits(project, "app")
    world.turn(f"set -e\n{edits}", "--check", 'test -z "$(git status --porcelain)"')
    world.cli("apply", "--commit")
    assert world.git("rev-parse", "HEAD^{tree}") == git_tree_after(edits, committed)
    assert world.git("status", "--porcelain") == ""
    world.git("push", "-q", "--no-verify", "origin", "HEAD:refs/heads/review")
    # git-lfs cannot push from a partial clone.
    shell(world, "test ! -d .git/lfs/objects || cp -rn .git/lfs/objects ../origin/.git/lfs")
    fresh = clone(world, "--branch=review", origin=world.root / "origin")
    assert gate(world, fresh) == PASSED
