"""Undo, redo, and atomic blocks."""

import uuid

import pytest

from pgfs.errors import ConflictError, PgfsError
from pgfs.model.edits import EditConflictError
from tests.support.pairs import files
from tests.support.trees import snapshot, timestamp


@pytest.fixture(autouse=True, scope="module")
def rights(mounted_pair):
    mounted_pair.main.set_policy('agents.may = "take-back-others"')


@pytest.fixture(autouse=True)
def actor(pair, monkeypatch):
    """One whose stack is empty."""
    monkeypatch.setenv("PGFS_ACTOR", name := uuid.uuid4().hex)
    return {"PGFS_ACTOR": name}


def test_undo_and_redo_walk_as_in_an_editor(pair):
    pair.ours.sh("echo 1 > f")
    first = timestamp()
    pair.diverge("echo 2 > f", theirs="echo s > s")
    states = [snapshot(pair.ours)]
    for action in (
        lambda: pair.main.merge("side"),
        lambda: pair.main.restore(first, "f"),
        lambda: pair.main.rollback(first),
    ):
        action()
        states.append(snapshot(pair.ours))
    for step, kind, index in [
        ("undo", "rollback", 2), ("undo", "restore", 1), ("redo", "restore", 2), ("undo", "restore", 1),
        ("undo", "merge", 0), ("redo", "merge", 1), ("redo", "restore", 2), ("redo", "rollback", 3),
    ]:  # fmt: skip
        edit = getattr(pair.main, step)()
        assert (edit.reversed_kind, [change.path for change in edit.changes]) == (
            kind,
            ["/f" if kind == "restore" else "/s"],
        )
        assert snapshot(pair.ours) == states[index]
    pair.main.undo()
    pair.main.restore("side", "f")
    with pytest.raises(PgfsError, match="nothing to redo"):
        pair.main.redo()


def test_each_actor_undoes_only_its_own(pair, monkeypatch, actor):
    pair.diverge(theirs="echo a > a; echo b > b")
    pair.main.restore("side", "a")
    pair.ours.run("restore", "side", "b", env={"PGFS_ACTOR": "other"})
    pair.main.undo()
    assert files(pair.ours) == {"b": "b"}
    with pytest.raises(PgfsError, match="nothing to undo"):
        pair.main.undo()


def test_undoing_a_rollback_keeps_what_was_written_since(pair):
    pair.ours.sh("seq 5 > f; echo '*.log' > .gitignore")
    then = timestamp()
    pair.ours.sh("sed -i s/1/one/ f; echo x > x.log")
    pair.main.rollback(then)
    pair.ours.sh("echo 6 >> f; mv f g")
    preview = pair.main.undo(dry_run=True)
    assert [change.path for change in preview.changes] == ["/g", "/x.log"]
    pair.main.undo(expect=preview.expect)
    assert files(pair.ours) == {".gitignore": "*.log", "g": "one 2 3 4 5 6", "x.log": "x"}


def test_undo_never_deletes_a_file_that_was_saved_since(pair):
    pair.diverge(theirs="echo 1 > f")
    pair.main.merge("side")
    pair.ours.sh("echo 2 > t; mv t f")
    with pytest.raises(EditConflictError):
        pair.main.undo()
    pair.main.undo(prefer="ours")
    assert files(pair.ours) == {"f": "2"}


def fail_after(workspace, *steps):
    with workspace.atomic():
        for step in steps:
            step()
        raise KeyboardInterrupt


def test_an_atomic_block_is_taken_back_only_if_it_raises(pair, actor):
    with pair.main.atomic():
        pair.ours.sh("mkdir d; echo 1 > d/f", env=actor)
    before = snapshot(pair.ours)
    with pytest.raises(KeyboardInterrupt):
        fail_after(pair.main, lambda: pair.ours.sh("rm -r d", env=actor), lambda: (pair.ours / "n").write_text("n"))
    assert snapshot(pair.ours) == before
    pair.main.undo()
    assert files(pair.ours) == {"n": "n"}


def test_an_atomic_block_leaves_the_work_of_others(pair, actor):
    pair.ours.sh("mkdir d; echo 1 > d/f")
    with pytest.raises(KeyboardInterrupt):
        fail_after(
            pair.main,
            lambda: pair.ours.sh("mv d/f d/g; mkdir e; echo n > e/n", env=actor),
            lambda: pair.ours.sh("echo theirs > d/t", env={"PGFS_ACTOR": "other"}),
        )
    assert files(pair.ours) == {"d/f": "1", "d/t": "theirs"}

    with pytest.raises(ConflictError, match="conflicts at 1 path") as raised:
        fail_after(
            pair.main,
            lambda: pair.ours.sh("echo 2 > d/f", env=actor),
            lambda: pair.ours.sh("echo theirs > d/f", env={"PGFS_ACTOR": "other"}),
        )
    assert isinstance(raised.value.__context__, KeyboardInterrupt)
    assert files(pair.ours)["d/f"] == "theirs"


def test_a_block_that_wrote_nothing_logs_nothing(pair):
    version = pair.main.version("now")
    with pytest.raises(KeyboardInterrupt):
        fail_after(pair.main)
    assert pair.main.version("now") == version


def test_the_first_thing_done_in_a_workspace_can_be_undone(mount, tmp_path):
    (tmp_path / "f").write_text("f")
    mount.run("import", tmp_path)
    mount.run("undo")
    assert files(mount) == {}


@pytest.mark.parametrize("rules", ["f theirs", "f ours", "f union", "nonsense"])
def test_no_driver_decides_an_undo(pair, rules):
    pair.diverge("echo 1 > f", theirs=f"echo 2 > f; echo {rules} > .pgfsmerge")
    pair.main.merge("side")
    pair.ours.sh("echo later > f")
    with pytest.raises(EditConflictError):
        pair.main.undo()


def test_a_block_is_taken_back_under_all_names_and_leaves_the_merge_of_another(pair, actor):
    pair.diverge("mkdir d; echo 1 > f; ln f d/g", theirs="echo n > n")
    with pytest.raises(KeyboardInterrupt):
        fail_after(
            pair.main,
            lambda: pair.ours.sh("echo 2 >> f", env=actor),
            lambda: pair.ours.run("merge", "side", env={"PGFS_ACTOR": "other"}),
        )
    assert files(pair.ours) == {"f": "1", "d/g": "1", "n": "n"}
    assert (pair.ours / "f").samefile(pair.ours / "d/g")
    pair.ours.sh("rm n")
    assert pair.main.merge("side").changes == []


def test_a_merge_that_a_block_took_back_can_be_made_again(pair):
    pair.diverge(theirs="echo n > n")
    with pytest.raises(KeyboardInterrupt):
        fail_after(
            pair.main, lambda: pair.main.merge("side"), lambda: pair.ours.sh("echo o > o", env={"PGFS_ACTOR": "other"})
        )
    assert [change.path for change in pair.main.merge("side").changes] == ["/n"]
