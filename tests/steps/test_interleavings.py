"""Reverts on random interleavings of several actors."""

import contextlib
import itertools
import os
import random
import shutil
import uuid
from pathlib import Path

from pgfs import EditConflictError
from tests.support.effort import LONG, SEED
from tests.support.random_operations import Generator
from tests.support.trees import snapshot


def lines_in(root):
    return sorted(line for path in Path(root).rglob("*") if path.is_file() for line in path.read_text().splitlines())


class Editors:
    """Each line that is ever written is unique, and begins with its author's name."""

    def __init__(self, root, seed):
        self.root, self.random, self._count = Path(root), random.Random(seed), itertools.count()
        self.removed_by = {}

    def line(self, actor):
        return f"{actor} {next(self._count)}\n"

    def act(self, actor):
        before = set(lines_in(self.root))
        with contextlib.suppress(OSError):
            self._act(actor)
        self.removed_by |= dict.fromkeys(before - set(lines_in(self.root)), actor)

    def _act(self, actor):
        r, everything = self.random, sorted(self.root.rglob("*"))
        files, directories = [p for p in everything if p.is_file()], [self.root, *(p for p in everything if p.is_dir())]
        fresh = r.choice(directories) / r.choice("abcdefghijkl")
        file = r.choice(files or [fresh])
        match r.choices(["edit", "append", "create", "mkdir", "move", "delete", "wipe"], [24, 5, 3, 2, 4, 1, 0.3])[0]:
            case "edit":
                lines = file.read_text().splitlines(keepends=True)
                at = r.randrange(len(lines) + 1)
                lines[at : at + r.randrange(3)] = [self.line(actor) for _ in range(r.randrange(3))]
                self._save(file, "".join(lines))
            case "append":
                with file.open("a") as opened:
                    opened.write(self.line(actor))
            case "create":
                fresh.write_text(self.line(actor))
            case "mkdir":
                fresh.mkdir()
            case "move":
                r.choice(everything or [fresh]).rename(fresh)
            case "delete":
                file.unlink()
            case "wipe":
                shutil.rmtree(r.choice(directories[1:] or [fresh]))

    def _save(self, file, text):
        match self.random.choice(["in place", "renamed over", "with a backup", "removed first"]):
            case "renamed over":
                (file.parent / "tmp").write_text(text)
                (file.parent / "tmp").rename(file)
            case "with a backup":
                backup = file.rename(f"{file}~")
                file.write_text(text)
                backup.unlink()
            case how:
                if how == "removed first":
                    file.unlink()
                file.write_text(text)


def test_reverting_one_actor_never_loses_anothers_lines(pair):
    outcomes = []
    for seed in range(SEED, SEED + 16 * LONG):
        pair.empty()
        editors, actors = Editors(pair.ours, seed), [f"{name}-{uuid.uuid4().hex[:8]}" for name in "abc"]
        for name in ("a", "b", "d/a", "d/e/a"):
            (pair.ours / name).parent.mkdir(exist_ok=True)
            (pair.ours / name).write_text("".join(editors.line("base") for _ in range(30)))
        for actor in [actors[0], *editors.random.choices(actors, k=editors.random.randrange(3, 14))]:
            with pair.main.step("edit", actor=actor):
                for _ in range(editors.random.randrange(1, 4)):
                    editors.act(actor)
        tree, lines = snapshot(pair.ours, exact=False), set(lines_in(pair.ours))
        others = {line for line in lines if not line.startswith(actors[0])}
        try:
            edit = pair.main.revert(actor=actors[0])
            back = {line for line, by in editors.removed_by.items() if by == actors[0] and not line.startswith(by)}
            assert lines_in(pair.ours) == sorted(others | back), seed
            outcomes.append(True)
        except EditConflictError:
            assert snapshot(pair.ours, exact=False) == tree, seed
            edit = pair.main.revert(actor=actors[0], prefer="ours")
            assert others <= set(lines_in(pair.ours)), seed
            outcomes.append(False)
        if edit.version:
            pair.main.undo()
            assert snapshot(pair.ours, exact=False) == tree, seed
    assert 0.3 < sum(outcomes) / len(outcomes) < 1


def test_any_operations_are_taken_back_exactly_while_another_works_beside_them(pair, tmp_path):
    for seed in range(SEED, SEED + 4 * LONG):
        pair.empty()
        generator, actors = Generator(seed), [uuid.uuid4().hex for _ in range(2)]
        for actor in actors:
            os.mkdir(pair.ours / actor)
            for _ in range(25):
                generator.next(pair.ours / actor)(pair.ours / actor)
        start = snapshot(pair.ours / actors[0], exact=False)
        for actor in actors * 5:
            with pair.main.step("anything", actor=actor):
                for _ in range(6):
                    generator.next(pair.ours / actor)(pair.ours / actor)
        other = snapshot(pair.ours / actors[1])
        pair.main.revert(actor=actors[0])
        assert snapshot(pair.ours / actors[0], exact=False) == start, seed
        assert snapshot(pair.ours / actors[1]) == other, seed


def test_any_operations_on_the_same_files_leave_a_tree_that_the_revert_can_be_undone_from(pair):
    for seed in range(SEED, SEED + 5 * LONG):
        pair.empty()
        generator, actors = Generator(seed), [uuid.uuid4().hex for _ in range(2)]
        for _ in range(25):
            generator.next(pair.ours.path)(pair.ours.path)
        for actor in actors * 4:
            with pair.main.step("anything", actor=actor):
                for _ in range(5):
                    generator.next(pair.ours.path)(pair.ours.path)
        tree = snapshot(pair.ours, exact=False)
        if pair.main.revert(actor=actors[0], prefer="ours").version:
            pair.main.undo()
        assert snapshot(pair.ours, exact=False) == tree, seed


def test_steps_go_back_one_by_one_and_forward_on_another_branch(pair):
    for seed in range(SEED, SEED + 4 * LONG):
        pair.empty()
        generator, trees, numbers = Generator(seed), [], []
        for _ in range(25):
            generator.next(pair.ours.path)(pair.ours.path)
        pair.side.rollback("main")
        for _ in range(4):
            trees.append(snapshot(pair.ours, exact=False))
            with pair.main.step("anything") as step:
                for _ in range(5):
                    generator.next(pair.ours.path)(pair.ours.path)
            numbers.append(step.number)
        for number in numbers:
            pair.side.replay(number)
        assert snapshot(pair.theirs, exact=False) == snapshot(pair.ours, exact=False), seed
        for number, tree in zip(reversed(numbers), reversed(trees), strict=True):
            pair.main.revert(number)
            assert snapshot(pair.ours, exact=False) == tree, seed
