"""What a merge makes of each kind of change. Each case is run from both sides."""

import os

import pytest

from pgfs.model.edits import EditConflictError
from tests.support.pairs import files
from tests.support.trees import returning, snapshot

FIVE = "seq 5 > f"
TREE = "mkdir d; seq 5 > d/f; echo g > d/g; echo h > d/h"
FIRST, LAST = "sed -i s/1/one/", "sed -i s/5/five/"

CLEAN = {
    "different files": (":", "echo a > a", "echo b > b", {"a": "a", "b": "b"}),
    "different lines": (FIVE, f"{FIRST} f", f"{LAST} f", {"f": "one 2 3 4 five"}),
    "an append against a temp-file save": (FIVE, f"{FIRST} f", "echo 6 >> f", {"f": "one 2 3 4 5 6"}),
    "the same change": (FIVE, f"{FIRST} f", f"{FIRST} f", {"f": "one 2 3 4 5"}),
    "the same new file": (":", FIVE, FIVE, {"f": "1 2 3 4 5"}),
    "the same new directory": (":", "mkdir t; echo a > t/a", "mkdir -m 700 t; echo b > t/b", {"t/a": "a", "t/b": "b"}),
    "a deletion": (TREE, "echo a > a", "rm -r d", {"a": "a"}),
    "the same deletion": (TREE, "rm -r d", "rm -r d", {}),
    "a deletion against a save that changes nothing": (FIVE, "rm f", "cp f t; mv t f; touch f", {}),
    "a rename": (FIVE, "mv f g", f"{LAST} f", {"g": "1 2 3 4 five"}),
    "a rename and a save": (FIVE, f"mv f g; {FIRST} g", f"{LAST} f", {"g": "one 2 3 4 five"}),
    "a file moved by copying": (
        "seq 9 > f", "sed 1d f > g; rm f", f"{LAST} f", {"g": "2 3 4 five 6 7 8 9"},
    ),
    "the same rename": (FIVE, f"mv f g; {FIRST} g", f"{LAST} f; mv f g", {"g": "one 2 3 4 five"}),
    "a save that keeps a backup": (FIVE, "mv f f~; seq 6 > f", f"{FIRST} f", {"f": "one 2 3 4 5 6", "f~": "1 2 3 4 5"}),
    "a renamed directory": (
        TREE, "mv d e", f"{LAST} d/f; rm d/g; echo n > d/n", {"e/f": "1 2 3 4 five", "e/h": "h", "e/n": "n"},
    ),
    "a directory moved by copying": (
        TREE, "cp -r d e; rm -r d", "echo G > d/g; echo n > d/n",
        {"e/f": "1 2 3 4 5", "e/g": "G", "e/h": "h", "e/n": "n"},
    ),
    "a directory moved file by file": (
        TREE, "mkdir e; mv d/* e; rmdir d", "echo n > d/n", {"e/f": "1 2 3 4 5", "e/g": "g", "e/h": "h", "e/n": "n"},
    ),
    "a rename inside a renamed directory": (
        TREE, "mv d e", "mv d/g d/i; mv d/f f", {"f": "1 2 3 4 5", "e/i": "g", "e/h": "h"},
    ),
    "a directory renamed to one that is new": (
        "mkdir d; echo g > d/g", "mv d e", "mkdir e; echo n > e/n", {"e/g": "g", "e/n": "n"},
    ),
    "swapped files": ("echo a > a; echo b > b", "mv a t; mv b a; mv t b", "echo A >> a", {"a": "b", "b": "a A"}),
    "a parent put inside its child": (
        "mkdir -p p/c; echo x > p/x", "mv p/c t; mv p t/c; mv t p", "echo y > p/c/y", {"p/c/x": "x", "p/y": "y"},
    ),
    "a file that became a directory": (FIVE, "echo a > a", "rm f; mkdir f; echo x > f/x", {"a": "a", "f/x": "x"}),
    "a directory that became a symlink": (TREE, "echo a > a", "rm -r d; ln -s a d", {"a": "a", "d": "-> a"}),
    "what is saved from a deleted directory": (TREE, "echo G > d/g", "mv d/g g; rm -r d", {"g": "G"}),
    "an empty directory": (":", "mkdir a", "mkdir -p b/c", {"a/": "", "b/c/": ""}),
    "a name that is not UTF-8": (":", "echo a > a", r"echo b > $'caf\xe9'", {"a": "a", "caf\udce9": "b"}),
    "a new hard link to an edited file": (FIVE, "ln f g", "echo 6 >> f", {"f": "1 2 3 4 5 6", "g": "1 2 3 4 5 6"}),
}  # fmt: skip

# The last three are the conflicts, the tree when the first side wins, and the tree when the second does.
CONFLICTING = {
    "the same line": (
        FIVE, f"{FIRST} f", f"sed -i s/1/uno/ f; {LAST} f",
        [("/f", "content")], {"f": "one 2 3 4 five"}, {"f": "uno 2 3 4 five"},
    ),
    "different new files": (":", "echo a > f", "echo b > f", [("/f", "content")], {"f": "a"}, {"f": "b"}),
    "binary files": (
        r"printf '\0\n2\n3\n4\n5\n' > f", "sed -i s/2/two/ f", f"{LAST} f",
        [("/f", "content")], {"f": "\0 two 3 4 5"}, {"f": "\0 2 3 4 five"},
    ),
    "symlinks": ("ln -s a l", "ln -sf b l", "ln -sf c l", [("/l", "content")], {"l": "-> b"}, {"l": "-> c"}),
    "an edit of a deleted file": (FIVE, "rm f", "echo x > f", [("/f", "deletion")], {}, {"f": "x"}),
    "an edit in a deleted directory": (TREE, "rm -r d", "echo x > d/f", [("/d/f", "deletion")], {}, {"d/f": "x"}),
    "an edit of a file that was renamed over": (
        "echo a > a; echo b > b", "mv b a", "echo x > a", [("/a", "deletion")], {"a": "b"}, {"a": "x", "b": "b"},
    ),
    "a rename of a deleted directory": (
        TREE, "rm -r d", "mv d e", [("/d", "deletion")], {}, {"e/f": "1 2 3 4 5", "e/g": "g", "e/h": "h"},
    ),
    "new files in a deleted directory": (
        TREE, "rm -r d", "mkdir d/n; echo x > d/n/x", [("/d/n", "orphan")], {}, {"d/n/x": "x"},
    ),
    "two new names": ("echo f > f", "mv f a", "mv f b", [("/f", "rename")], {"a": "f"}, {"b": "f"}),
    "one new name for two": (
        "echo a > a; echo b > b", "mv a c", "mv b c", [("/c", "collision")], {"b": "b", "c": "a"}, {"a": "a", "c": "b"},
    ),
    "a file and a directory": (
        ":", "echo f > n", "mkdir n; echo x > n/x", [("/n", "collision")], {"n": "f"}, {"n/x": "x"},
    ),
    "each directory inside the other": (
        "mkdir a b; echo x > a/x; echo y > b/y", "mv a b/", "mv b a/",
        [("/a", "cycle"), ("/b", "cycle")], {"b/a/x": "x", "b/y": "y"}, {"a/x": "x", "a/b/y": "y"},
    ),
    "several at once": (
        "echo a > a; echo b > b", "echo 1 > a; rm b", "echo 2 > a; echo 2 > b; echo c > c",
        [("/a", "content"), ("/b", "deletion")], {"a": "1", "c": "c"}, {"a": "2", "b": "2", "c": "c"},
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CLEAN)
def test_clean_merge(pair, case):
    *scripts, expected = CLEAN[case]
    pair.diverge(*scripts)
    ours = pair.main.savepoint().version
    pair.main.merge("side")
    assert files(pair.ours) == expected
    pair.side.merge(ours)
    assert files(pair.theirs) == expected


@pytest.mark.parametrize("case", CONFLICTING)
def test_conflict_changes_nothing_until_a_side_wins(pair, case):
    *scripts, conflicts, first, second = CONFLICTING[case]
    pair.diverge(*scripts)
    for workspace, mount, other, outcomes in (
        (pair.main, pair.ours, "side", (first, second)),
        (pair.side, pair.theirs, "main", (second, first)),
    ):
        before, version = snapshot(mount), workspace.version("now")
        with pytest.raises(EditConflictError) as raised:
            workspace.merge(other)
        assert [(conflict.path, conflict.kind) for conflict in raised.value.edit.conflicts] == conflicts
        assert workspace.version("now") == version
        for side, expected in zip(("ours", "theirs"), outcomes, strict=True):
            workspace.merge(other, prefer=side)
            assert files(mount) == expected, side
            assert workspace.merge(other).version is None
            with returning(mount, before):
                workspace.undo()
            before = snapshot(mount)


def test_attributes_merge_apart_from_content(pair):
    pair.diverge(f"{FIVE}; mkdir d", f"{FIRST} f", "chmod 755 f; chmod 700 d")
    os.setxattr(pair.ours / "f", "user.ours", b"1")
    os.setxattr(pair.theirs / "f", "user.theirs", b"2")
    pair.main.merge("side")
    tree = snapshot(pair.ours)
    assert (tree["/f"]["mode"], tree["/d"]["mode"]) == ("0o100755", "0o40700")
    assert tree["/f"]["xattrs"] == {"user.ours": b"1", "user.theirs": b"2"}
    assert files(pair.ours)["f"] == "one 2 3 4 5"

    pair.ours.sh("chmod 600 f")
    pair.theirs.sh("chmod 640 f")
    with pytest.raises(EditConflictError) as raised:
        pair.main.merge("side")
    assert [conflict.reason for conflict in raised.value.edit.conflicts] == [
        "each side gave it another mode (600 and 640)"
    ]


def test_merged_files_are_fresh_and_the_rest_is_untouched(pair):
    pair.diverge(
        "echo a > a; echo b > b; echo c > c; touch -d 2001-01-01 *", theirs="echo A > a; touch -d 2002-01-01 a; mv c d"
    )
    before, began = snapshot(pair.ours), (pair.ours.path.stat()).st_mtime_ns
    edit = pair.main.merge("side")
    after = snapshot(pair.ours)
    assert after["/a"]["mtime"] >= began
    assert after["/b"] == before["/b"]
    assert after["/d"]["inode"] == before["/c"]["inode"]
    assert [(c.change, c.path, c.old_path) for c in edit.changes] == [("modified", "/a", None), ("renamed", "/d", "/c")]


def test_hard_links_stay_one_file(pair):
    pair.diverge(
        f"{FIVE}; ln f g", "printf 0 | dd of=f conv=notrunc status=none", "echo 6 >> g; ln g h; echo n > n; ln n m"
    )
    pair.main.merge("side")
    tree = snapshot(pair.ours)
    assert {name: tree[f"/{name}"]["same as"] for name in "fghmn"} == dict(
        zip("fghmn", ["/f"] * 3 + ["/m"] * 2, strict=True)
    )
    assert (tree["/f"]["links"], files(pair.ours)["h"]) == (3, "0 2 3 4 5 6")


def test_names_that_theirs_joined_or_parted_are_so_here(pair):
    pair.diverge("echo x | tee a b c; ln c d", theirs="ln -f a b; cp d t; mv t d")
    pair.main.merge("side")
    assert snapshot(pair.ours, exact=False) == snapshot(pair.theirs, exact=False)


def test_large_and_sparse_files_are_taken_whole_but_not_merged(pair):
    pair.diverge("truncate -s 40M big; cp big same", "cp same t; mv t same", "echo x >> big; truncate -s 1G same")
    pair.main.merge("side")
    assert pair.ours.sh("stat -c %s big same; tail -c 2 big").split() == [str((40 << 20) + 2), str(1 << 30), "x"]
    assert (pair.ours / "same").stat().st_blocks == 0
    pair.ours.sh("echo 1 >> big")
    pair.theirs.sh("echo 2 >> big")
    with pytest.raises(EditConflictError) as raised:
        pair.main.merge("side")
    assert "larger than the 32 MiB" in raised.value.edit.conflicts[0].reason
