"""Restoring paths."""

import mmap
import os

import pytest

from pgfs.errors import PgfsError, UsageError
from tests.support.pairs import files
from tests.support.trees import returning, snapshot, timestamp


def test_only_the_named_paths_go_back(pair):
    pair.ours.sh("mkdir -p d/e; echo 1 | tee d/e/f d/g d/same other; chmod 750 d/e; touch -d 2001-01-01 d/g")
    then = timestamp()
    pair.ours.sh("rm -r d/e; echo 2 | tee d/g d/new other new")
    before = snapshot(pair.ours)
    edit = pair.main.restore(then, "d", "d/g", "new")
    assert files(pair.ours) == {"d/e/f": "1", "d/g": "1", "d/same": "1", "other": "2"}
    assert [(change.change, change.path) for change in edit.changes] == [
        ("added", "/d/e/f"), ("modified", "/d/g"), ("deleted", "/d/new"), ("deleted", "/new"),
    ]  # fmt: skip
    after = snapshot(pair.ours)
    assert after["/d/e"]["mode"] == "0o40750"
    assert after["/d/same"] == before["/d/same"]
    assert after["/d/g"]["mtime"] >= before["/d/g"]["mtime"]
    with returning(pair.ours, before):
        pair.main.undo()


def test_from_another_branch_with_the_directories_above(pair):
    pair.diverge(theirs="mkdir -p a/b; chmod 700 a; echo f > a/b/f; echo g > a/b/g")
    then = timestamp()
    pair.theirs.sh("rm -r a")
    pair.main.restore(f"side{then}", "a/b/f")
    assert files(pair.ours) == {"a/b/f": "f"}
    assert (pair.ours / "a").stat().st_mode == 0o40700


def test_what_cannot_be_restored_changes_nothing(pair):
    pair.diverge(ours="echo file > d", theirs="mkdir d; echo f > d/f; echo a > a")
    with pytest.raises(PgfsError, match="/d is no longer a directory"):
        pair.main.restore("side", "a", "d/f")
    with pytest.raises(PgfsError, match="nothing at /typo, neither in side nor now"):
        pair.main.restore("side", "a", "typo")
    for paths in ([], [""], ["a\0"], ["../outside"], [".pgfs/at"]):
        with pytest.raises(UsageError):
            pair.main.restore("side", *paths)
    assert files(pair.ours) == {"d": "file"}


def test_another_name_of_the_file_is_not_restored_with_it(pair):
    pair.ours.sh("echo 1 | tee a b; ln a a2; ln b b2")
    then = timestamp()
    pair.ours.sh("echo 2 > a; rm b")
    pair.main.restore(then, "a", "b")
    assert files(pair.ours) == {"a": "1", "a2": "2", "b": "1", "b2": "1"}
    assert (pair.ours / "b").samefile(pair.ours / "b2")


def test_a_program_keeps_the_file_that_it_has_open(pair):
    pair.ours.sh("echo old > f")
    then = timestamp()
    pair.ours.sh("echo new > f")
    with open(pair.ours / "f", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:1] = b"N"
        edit = pair.main.restore(then, "f")
        assert [holder.pid for holder in edit.open_for_writing] == [os.getpid()]
        assert (mapping[:], (pair.ours / "f").read_bytes()) == (b"New\n", b"old\n")
    assert b"".join(pair.main.cat(edit.before, "f")) == b"New\n"
