"""Forks and merges of random trees."""

import contextlib
import os
import random
import shutil

import pytest

from pgfs.history.merge import tree_merge
from pgfs.model.edits import EditConflictError
from tests.support.effort import LONG, SEED
from tests.support.random_operations import Generator
from tests.support.trees import returning, snapshot

SEEDS = range(SEED, SEED + 5 * LONG)


def scramble(seed, count, root):
    generator = Generator(seed)
    for _ in range(count):
        generator.next(root)(root)


def plain(root):
    return snapshot(root, exact=False)


def outcome_of_merge(pair, *paths, prefer):
    try:
        edit = pair.main.merge("side", *paths, prefer=prefer)
    except EditConflictError as error:
        return error.edit.conflicts
    return edit.changes, edit.warnings, edit.version is None, plain(pair.ours)


@pytest.mark.parametrize("seed", SEEDS)
def test_merging_disjoint_work_equals_doing_both(pair, seed):
    pair.ours.sh("mkdir left right")
    for name in ("left", "right"):
        scramble(f"{seed}{name}", 40, pair.ours / name)
    pair.diverge(ours="mv right renamed")
    origin = snapshot(pair.ours)
    scramble(seed, 30, pair.theirs / "right")
    assert snapshot(pair.ours) == origin
    fork = snapshot(pair.theirs)
    scramble(-seed, 30, pair.ours / "left")
    before, left = snapshot(pair.ours), plain(pair.ours / "left")

    pair.main.merge("side")
    assert sorted(os.listdir(pair.ours)) == ["left", "renamed"]
    assert plain(pair.ours / "left") == left
    assert plain(pair.ours / "renamed") == plain(pair.theirs / "right")
    assert snapshot(pair.theirs) == fork

    merged = snapshot(pair.ours)
    assert pair.main.merge("side").version is None
    assert snapshot(pair.ours) == merged
    with returning(pair.ours, before):
        pair.main.undo()


@pytest.mark.parametrize("seed", SEEDS)
def test_any_two_trees_merge_into_a_tree_that_can_be_undone(pair, seed):
    scramble(seed, 60, pair.ours.path)
    pair.diverge()
    scramble(f"{seed}ours", 25, pair.ours.path)
    scramble(f"{seed}theirs", 25, pair.theirs.path)
    before, exact = plain(pair.ours), snapshot(pair.ours)
    with contextlib.suppress(EditConflictError):
        pair.main.merge("side", dry_run=True)
    assert snapshot(pair.ours) == exact

    prefer = random.Random(seed).choice(["ours", "theirs"])
    pair.main.merge("side", prefer=prefer)
    merged = plain(pair.ours)
    assert pair.main.merge("side").version is None
    pair.side.merge("main")
    assert plain(pair.theirs) == merged

    # After a write, undo and redo are merges themselves.
    for step, expected in ((pair.main.undo, before), (pair.main.redo, merged)):
        pair.ours.sh("touch later; rm later")
        step()
        assert plain(pair.ours) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_restoring_makes_a_path_as_it_was(pair, seed):
    pair.ours.sh("mkdir inside outside")
    scramble(seed, 60, pair.ours / "inside")
    then, expected = pair.main.savepoint().version, plain(pair.ours / "inside")
    scramble(-seed, 40, pair.ours / "inside")
    scramble(seed, 10, pair.ours / "outside")
    outside = snapshot(pair.ours / "outside")
    pair.main.restore(then, "inside")
    assert plain(pair.ours / "inside") == expected
    assert snapshot(pair.ours / "outside") == outside
    assert pair.main.restore(then, "inside").version is None


@pytest.mark.parametrize("seed", SEEDS)
def test_loading_only_what_theirs_changed_gives_the_same_merge(pair, monkeypatch, seed):
    load, shortcuts, r = tree_merge._Merge._load_where_theirs_changed, [], random.Random(seed)

    async def noting(merge, views):
        shortcuts.append(base := await load(merge, views))
        return base

    def outcome(small_side, prefer):
        monkeypatch.setattr(tree_merge, "_SMALL_SIDE", small_side)
        return outcome_of_merge(pair, prefer=prefer)

    monkeypatch.setattr(tree_merge._Merge, "_load_where_theirs_changed", noting)
    scramble(seed, 80, pair.ours.path)
    pair.diverge()
    for turn in range(8):  # later turns meet the copies that earlier merges made
        scramble(f"{seed}ours{turn}", r.choice([1, 3, 8]) if turn else 0, pair.ours.path)
        scramble(f"{seed}theirs{turn}", r.choice([1, 2, 4]) if turn else 0, pair.theirs.path)
        pair.theirs.sh(f"touch turn{turn}")
        before = pair.main.version()
        for prefer in (None, r.choice(["ours", "theirs"])):
            outcomes = []
            for small_side in (0, 1 << 62):
                pair.main.rollback(before)
                outcomes.append(outcome(small_side, prefer))
            assert outcomes[0] == outcomes[1]
        if r.random() < 0.5:
            pair.side.rollback("main")
    assert any(shortcuts)


@pytest.mark.parametrize("seed", SEEDS)
def test_loading_only_the_named_files_gives_the_same_merge(pair, monkeypatch, seed):
    load, shortcuts, r = tree_merge._Merge._load_named_files, [], random.Random(seed)

    async def noting(merge, views):
        shortcuts.append(base := await load(merge, views))
        return base

    async def never(merge, views):
        return None

    scramble(seed, 30, pair.ours.path)
    pair.diverge("mkdir -p plain/inner; for name in {,plain/,plain/inner/}{1,2}; do echo $name > $name; done")
    for turn in range(8):  # later turns have a base for each path that was merged
        for side in (pair.ours, pair.theirs) if turn else ():
            scramble(f"{seed}{side.path.name}{turn}", r.choice([1, 4]), side.path)
        files = [path for path, entry in plain(pair.theirs).items() if "content" in entry] if turn else ["/plain/1"]
        named, prefer, before = r.choice(files or ["/"])[1:] or ".", r.choice([None, "theirs"]), pair.main.version()
        if files:
            (saving := pair.theirs / f"saving{turn}").write_text(f"{turn}\n")
            (os.rename if r.random() < 0.5 else shutil.copyfile)(saving, pair.theirs / named)
        outcomes = []
        for way in (noting, never):
            monkeypatch.setattr(tree_merge._Merge, "_load_named_files", way)
            pair.main.rollback(before)
            outcomes.append(outcome_of_merge(pair, named, prefer=prefer))
        assert outcomes[0] == outcomes[1]
    assert any(shortcuts)


@pytest.mark.parametrize("seed", SEEDS)
def test_files_that_only_theirs_changed_merge_the_same_without_items(pair, monkeypatch, seed):
    find, skipped, r = tree_merge.left_to_theirs, set(), random.Random(seed)

    def noting(*trees):
        skipped.update(found := find(*trees))
        return found

    monkeypatch.setattr(tree_merge, "_SMALL_SIDE", 0)  # so that ours counts as near its base
    scramble(seed, 80, pair.ours.path)
    pair.ours.sh("mkdir -p plain/inner; for name in {,plain/,plain/inner/}{1..8}; do echo $name > $name; done")
    pair.diverge()
    for turn in range(6):  # later turns meet the copies that earlier merges made
        files = sorted(path for path, entry in plain(pair.theirs).items() if "content" in entry)
        for file in r.sample(files, min(len(files), 6)):
            (saving := pair.theirs / f"saving{turn}").write_text(f"{turn}\n")
            r.choice([os.rename, shutil.copyfile, shutil.copymode])(saving, pair.theirs / file[1:])
        scramble(f"{seed}ours{turn}", r.choice([0, 3, 8]), pair.ours.path)
        scramble(f"{seed}theirs{turn}", r.choice([4, 20]), pair.theirs.path)
        before, prefer, outcomes = pair.main.version(), r.choice([None, "ours", "theirs"]), []
        for way in (lambda *_: set(), noting):
            monkeypatch.setattr(tree_merge, "left_to_theirs", way)
            pair.main.rollback(before)
            outcomes.append(outcome_of_merge(pair, prefer=prefer))
        assert outcomes[0] == outcomes[1]
        pair.main.merge("side", prefer="theirs")
    assert skipped
