"""Any edit of any tree is exact through the patch, the tree ids, `apply` and `rollback`. git is the judge."""

import io
import itertools
import os
import random
import shutil
import tarfile

import pytest
from support.observe import changed, files_in, in_sprite

# `a.b`, `a-` and `a0` sort on either side of the folder `a/`.
NAMES = [b"a", b"a.b", b"a-", b"a0", b"A", b"b", b"two words", b" edge ", b'"q"', b"it's", b"new\nline", b"tab\t"]
NAMES += [b"back\\slash", b"-dash", "é☃".encode(), b"\xff\xfe", b"cr\r", b"*", b"a b", b"dev", b"null", b"\x7f"]
LINES = [b"", b"same", b"same", b"other", b"-- a/x", b"++ b/x", b"@@ -1 +1 @@", b"\\ No newline at end of file"]
LINES += [b"diff --git a/x b/x", b"trailing  ", b"\ttab", b"bare\rreturn", "é\u2028".encode()]
# None can make a loop, which `git apply` cannot replace even by a patch of its own.
TARGETS = [b"gone", b"../a", b"/absent/place", b".", b"other words", b"other\nline", b"\xff"]


def random_file(rng):
    kind = rng.choice(["file"] * 4 + ["program", "link"])
    if kind == "link":
        return kind, rng.choice(TARGETS)
    end = rng.choice([b"\n", b"\n", b"\r\n"])
    text = end.join(rng.choices(LINES, k=rng.randrange(40))) + rng.choice([end, b""])
    return kind, rng.choice([text] * 5 + [b"", text + b"\xe9", text + b"\0", rng.randbytes(rng.randrange(3000))])


def add_at_random(rng, tree):
    """Whatever is in the way goes, which turns files into folders and folders into files."""
    new = b"/".join(rng.choices(NAMES, k=rng.choice([1, 1, 2, 2, 3])))
    for path in [path for path in tree if path.startswith(new + b"/") or new.startswith(path + b"/")]:
        del tree[path]
    tree[new] = random_file(rng)


def edited(rng, base):
    tree = dict(base)
    for path, (kind, data) in base.items():
        lines, at = data.split(b"\n"), rng.randrange(data.count(b"\n") + 1)
        lines[at : at + rng.randrange(3)] = rng.choices(LINES, k=rng.randrange(3))
        edits = [(kind, data), random_file(rng)]
        if kind != "link":
            edits += [(kind, b"\n".join(lines))] * 3
            edits += [("program" if kind == "file" else "file", data), (kind, data + b"\n"), (kind, data[:-1])]
        tree[path] = rng.choice(edits)
        if rng.random() < 0.1:
            del tree[path]
    for _ in range(8):
        add_at_random(rng, tree)
    return tree


def lay_out(tree, folder):
    for name, (kind, data) in tree.items():
        path = folder / os.fsdecode(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "link":
            path.symlink_to(os.fsdecode(data))
        else:
            path.write_bytes(data)
            path.chmod(0o755 if kind == "program" else 0o644)


def files_in_sprite(world):
    archive = in_sprite(world, "dev", "tar -c --exclude=./.git .", text=False)
    found = {}
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            name = os.fsencode(member.name).removeprefix(b"./")
            if member.issym():
                found[name] = ("link", os.fsencode(member.linkname))
            elif not member.isdir():
                found[name] = ("program" if member.mode & 0o100 else "file", tar.extractfile(member).read())
    return found


def tree_id(world):
    world.git("add", "-A")
    return world.git("write-tree").strip()


def assert_exact(world, base, result, script=None, object_format="sha256"):
    """`script` turns `base` into `result`. By default it copies that into place."""
    shutil.rmtree(world.project)
    world.project.mkdir()
    lay_out(base, world.project)
    lay_out(result, world.root / "result")
    world.give(world.root)
    world.git("init", "-q", f"--object-format={object_format}")
    world.commit()
    base_id = tree_id(world)
    clear = "find . -mindepth 1 -maxdepth 1 ! -name .git -exec rm -rf {} +"
    args = [script] if script else [f"{clear}; cp -a {world.root}/result/. .", "--read-root", world.root / "result"]

    world.cli("sprite", "create", "dev")
    turn = world.turn(*args, "--sprite", "dev")
    assert files_in_sprite(world) == result
    world.cli("rollback")
    assert files_in_sprite(world) == base
    # The second fresh turn starts in the folder that the first has edited.
    for _ in range(2):
        assert world.turn(*args)["changes"] == turn["changes"]

    world.cli("apply")
    assert files_in(world.project) == result
    world.cli("apply", "--reverse")
    assert files_in(world.project) == base

    world.git("apply", input=world.cli("diff", text=False).stdout)
    assert files_in(world.project) == result
    world.cli("apply", "--reverse")
    world.cli("export", world.root / turn["id"])
    world.git("apply", input=(world.root / turn["id"] / "changes.patch").read_bytes().decode("utf-8"))
    assert files_in(world.project) == result
    if object_format == "sha256":
        assert (turn["changes"]["baseTree"], turn["changes"]["resultTree"]) == (base_id, tree_id(world))
    return turn


@pytest.mark.parametrize("seed", range(int(os.environ.get("TREE_SEEDS", "8"))))
def test_random_edits_of_random_trees_are_exact(world, seed):
    rng, base = random.Random(seed), {}
    for _ in range(50):
        add_at_random(rng, base)
    assert_exact(world, base, edited(rng, base), object_format="sha256" if seed % 4 else "sha1")


KINDS = {
    "file": lambda side: {b"": ("file", side + b"\n")},
    "folder": lambda side: {b"/both": ("file", side), b"/" + side + b"/deep": ("file", b"x\n")},
    "link": lambda side: {b"": ("link", side)},
    "absent": lambda side: {},
}


def test_change_of_kind_is_exact_for_every_pair(each_user):
    # The links lead to folders, which must not be written through them.
    base = {b"old/both": ("file", b"bystander\n"), b"new/both": ("file", b"bystander\n")}
    result = dict(base)
    for before, after in itertools.product(KINDS, repeat=2):
        name = f"{before}-to-{after}".encode()
        base |= {name + rest: file for rest, file in KINDS[before](b"old").items()}
        result |= {name + rest: file for rest, file in KINDS[after](b"new").items()}
    assert_exact(each_user, base, result)


def test_recreated_folder_loses_its_old_files(each_user):
    script = "rm -r d && mkdir d && echo x >d/b"
    turn = assert_exact(each_user, {b"d/a": ("file", b"a\n")}, {b"d/b": ("file", b"x\n")}, script)
    assert changed(turn) == {"d/a": "deleted", "d/b": "added"}


@pytest.mark.parametrize("script", ["git mv src lib", "perl -e 'rename(qw(src), \"lib\") or die'"], ids=["git", "call"])
def test_folder_rename_keeps_the_contents(each_user, script):
    base, result = ({name + b"/a": ("file", b"a\n"), name + b"/d/b": ("program", b"b")} for name in (b"src", b"lib"))
    assert_exact(each_user, base, result, script)


def test_folders_that_swap_names_are_seen_though_no_file_is_touched(world):
    base, result = (
        {one + b"/d/f": ("file", b"1"), two + b"/d/f": ("file", b"2")} for one, two in [(b"a", b"b"), (b"b", b"a")]
    )
    assert_exact(world, base, result, "mv a t; mv b a; mv t b")


def test_modes_alone_are_a_change(each_user):
    turn = assert_exact(each_user, {b"s.sh": ("file", b":\n")}, {b"s.sh": ("program", b":\n")}, "chmod +x s.sh")
    assert "old mode 100644\nnew mode 100755\n" in turn["artifacts"]["diff"]


def test_large_and_binary_files_are_exact(each_user):
    large, png = random.Random(0).randbytes(2 << 20), b"\x89PNG\r\n\x1a\n\0\0"
    result = {b"large": ("file", large[:1000]), b"a.png": ("file", png)}
    script = r"truncate -s 1000 large; printf '\211PNG\r\n\032\n\0\0' >a.png"
    assert_exact(each_user, {b"large": ("file", large)}, result, script)


def test_an_edit_through_a_hard_link_changes_both_names(world):
    both = ("file", b"a\nb\n")
    assert_exact(world, {b"a": ("file", b"a\n")}, {b"a": both, b"b": both}, "ln a b; echo b >>b")
