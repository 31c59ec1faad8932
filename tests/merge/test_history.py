"""Merges that follow other merges, and merges of a part."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import pgfs
from pgfs.errors import ConflictError, PgfsError
from pgfs.model.edits import EditConflictError
from tests.support.pairs import files


def test_a_merged_file_that_was_deleted_stays_deleted(pair):
    pair.diverge(theirs="echo new > new")
    pair.main.merge("side")
    pair.ours.sh("rm new")
    assert pair.main.merge("side").version is None
    pair.theirs.sh("echo more > more")
    pair.main.merge("side")
    assert files(pair.ours) == {"more": "more"}
    pair.side.merge("main")
    assert files(pair.theirs) == {"more": "more"}


def test_a_later_merge_follows_the_rename_of_a_merged_file(pair):
    pair.diverge(theirs="mkdir d; echo 1 > d/f")
    pair.main.merge("side")
    pair.ours.sh("mv d e; mv e/f e/g")
    pair.theirs.sh("echo 2 > d/f; echo n > d/n")
    pair.main.merge("side")
    assert files(pair.ours) == {"e/g": "2", "e/n": "n"}


@pytest.mark.parametrize("way", ["rollback", "undo", "undo after a write"])
def test_a_merge_that_was_taken_back_can_be_made_again(pair, way):
    pair.diverge(theirs="echo new > new")
    before = pair.main.merge("side").before
    if way == "undo after a write":
        pair.ours.sh("touch later; rm later")
    pair.main.rollback(before) if way == "rollback" else pair.main.undo()
    assert files(pair.ours) == {}
    pair.main.merge("side")
    assert files(pair.ours) == {"new": "new"}


def test_a_merge_that_was_redone_counts_again(pair):
    pair.diverge(theirs="echo new > new")
    pair.main.merge("side")
    for step in (pair.main.undo, pair.main.redo):
        pair.ours.sh("echo x >> log")
        step()
    pair.ours.sh("rm new")
    assert pair.main.merge("side").version is None


def test_paths_take_a_part_and_leave_the_rest_for_later(pair):
    pair.diverge(
        "mkdir a b; seq 3 > a/f; echo b > b/f; echo m > moved",
        "echo ours > b/f",
        "echo 4 >> a/f; mkdir -p n/deep; echo x > n/deep/x; echo y > n/y; echo theirs > b/f; mv moved a/; echo z > z",
    )
    pair.main.merge("side", "a", "n/deep/x")
    assert files(pair.ours) == {"a/f": "1 2 3 4", "a/moved": "m", "b/f": "ours", "n/deep/x": "x"}
    assert pair.main.merge("side", "a").version is None
    pair.ours.sh("sed -i 4d a/f; rm a/moved n/deep/x")
    with pytest.raises(EditConflictError) as raised:
        pair.main.merge("side")
    assert [conflict.path for conflict in raised.value.edit.conflicts] == ["/b/f"]
    pair.main.merge("side", prefer="theirs")
    assert files(pair.ours) == {"a/f": "1 2 3", "b/f": "theirs", "n/deep/": "", "n/y": "y", "z": "z"}
    with pytest.raises(PgfsError, match="Neither side has /typo"):
        pair.main.merge("side", "typo")


def test_what_a_partial_merge_left_is_no_deletion_to_the_other_side(pair):
    pair.diverge(theirs="echo a > a; echo b > b")
    pair.main.merge("side", "a")
    pair.side.merge("main")
    assert files(pair.theirs) == {"a": "a", "b": "b"}


def test_a_part_of_a_renamed_directory(pair):
    pair.diverge("mkdir d; seq 5 > d/f; echo g > d/g", theirs="mv d e; echo 6 >> e/f; echo G > e/g")
    pair.main.merge("side", "e/f")
    assert files(pair.ours) == {"d/f": "1 2 3 4 5 6", "d/g": "g"}
    pair.ours.sh("sed -i 6d d/f")
    pair.main.merge("side")
    assert files(pair.ours) == {"e/f": "1 2 3 4 5", "e/g": "G"}


def test_two_branches_that_merged_each_other_at_once(pair):
    pair.diverge("seq 9 > f", "sed -i s/1/a/ f; echo o > o", "sed -i s/9/b/ f; echo t > t")
    ours = pair.main.savepoint().version
    pair.main.merge("side")
    pair.side.merge(ours)
    pair.ours.sh("sed -i s/b/B/ f; rm t")
    pair.theirs.sh("sed -i s/a/A/ f; rm o")
    pair.main.merge("side")
    assert files(pair.ours) == {"f": "A 2 3 4 5 6 7 8 B"}


def test_one_conflict_that_was_settled_in_two_ways_is_a_conflict_again(pair):
    pair.diverge("echo base > f", "echo ours > f", "echo theirs > f")
    ours = pair.main.savepoint().version
    pair.main.merge("side", prefer="ours")
    pair.side.merge(ours, prefer="ours")
    with pytest.raises(EditConflictError):
        pair.main.merge("side")


def test_work_that_came_through_another_fork_is_not_merged_twice(pair):
    pair.diverge("seq 3 > f", theirs="echo 4 >> f; echo n > n")
    pair.main.fork("middle")
    with pgfs.open(name=f"{pair.ours.workspace}/middle") as middle:
        middle.merge("side")
    pair.main.merge("middle")
    pair.main.delete_branch("middle")
    pair.ours.sh("rm n")
    pair.theirs.sh("echo 5 >> f")
    pair.main.merge("side")
    assert files(pair.ours) == {"f": "1 2 3 4 5"}


@pytest.mark.parametrize("mover", ["ours", "theirs"])
def test_a_preview_applies_only_to_the_trees_that_it_saw(pair, mover):
    pair.diverge(theirs="echo a > a")
    preview = pair.main.merge("side", dry_run=True)
    assert (preview.version, [change.path for change in preview.changes], files(pair.ours)) == (None, ["/a"], {})
    getattr(pair, mover).sh("echo b > b")
    with pytest.raises(ConflictError, match="has moved since the preview"):
        pair.main.merge("side", expect=preview.expect)
    assert "a" not in files(pair.ours)
    pair.main.merge("side", expect=pair.main.merge("side", dry_run=True).expect)
    assert files(pair.ours) == {"a": "a", "b": "b"}


def test_a_write_during_a_merge_is_merged_too(pair):
    pair.diverge("seq 5 > f; echo 0 > slow", "echo 1 > slow", "echo 2 > slow; sed -i s/1/one/ f")

    def write_meanwhile(path, base, ours, theirs):
        pair.ours.sh("echo 6 >> f")
        return b"3\n"

    pair.main.merge("side", drivers={"slow": write_meanwhile})
    assert files(pair.ours) == {"f": "one 2 3 4 5 6", "slow": "3"}


def test_edits_under_busy_writers_lose_no_write(pair):
    pair.diverge("echo 0 > f")
    script = (
        "n=0; until [ -e ../stop ]; do n=$((n + 1)); echo $n >> count; cat f > /dev/null; done; rm ../stop; echo $n"
    )
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(pair.ours.sh, script)
        try:
            for round in range(1, 6):
                pair.theirs.sh(f"echo {round} > f")
                pair.main.merge("side")
                assert (pair.ours / "f").read_text() == f"{round}\n"
                pair.main.undo()
                assert (pair.ours / "f").read_text() == f"{round - 1}\n"
                pair.main.redo()
        finally:
            (pair.ours / "../stop").touch()
    written = "".join(f"{n + 1}\n" for n in range(int(writer.result())))
    assert (pair.ours / "count").read_text() == written == pair.main.read("now", "count").decode()
