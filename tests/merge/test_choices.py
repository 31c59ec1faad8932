"""A side for each conflict, in one merge."""

import random

import pytest

from pgfs.model.edits import EditConflictError
from tests.merge.test_properties import SEEDS, plain, scramble
from tests.support.pairs import files

CASES = {
    "lines": (
        "seq 5 | tee a >b", "sed -i s/1/ours/ a b", "sed -i 's/1/theirs/; s/5/five/' a b",
        [{"/a": "ours", "/b": "theirs"}], {"a": "ours 2 3 4 five", "b": "theirs 2 3 4 five"},
    ),
    "changes in a deleted directory": (
        "mkdir d; echo 1 | tee d/a >d/b", "rm -r d", "echo 2 | tee d/a >d/b",
        [{"/d/a": "ours", "/d/b": "theirs"}], {"d/b": "2"},
    ),
    "a choice for one new file drops no other": (
        "mkdir d; echo 1 >d/old", "echo 2 | tee d/a >d/b", "rm -r d",
        [{"/d/a": "theirs"}, {"/d/b": "ours"}], {"d/b": "2"},
    ),
    "a chosen name that is taken": (
        "seq 9 >a", "mv a b; echo mine >c", "mv a c",
        [{"/a": "theirs"}, {"/c": "theirs"}], {"c": "1 2 3 4 5 6 7 8 9"},
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_each_conflict_goes_to_its_side(pair, case):
    *scripts, rounds, expected = CASES[case]
    pair.diverge(*scripts)
    before, chosen = files(pair.ours), {}
    for more in rounds:
        with pytest.raises(EditConflictError) as refused:
            pair.main.merge("side", choices=chosen)
        assert ({each.path for each in refused.value.edit.conflicts}, files(pair.ours)) == (set(more), before)
        chosen |= more
    pair.main.merge("side", choices=chosen)
    assert files(pair.ours) == expected
    pair.main.undo()
    assert files(pair.ours) == before


@pytest.mark.parametrize("seed", SEEDS)
def test_any_choices_end_in_a_tree(pair, seed):
    scramble(seed, 60, pair.ours.path)
    pair.diverge()
    scramble(f"{seed}ours", 40, pair.ours.path)
    scramble(f"{seed}theirs", 40, pair.theirs.path)
    before, chosen, r = plain(pair.ours), {}, random.Random(seed)
    while True:
        try:
            pair.main.merge("side", choices=chosen)
            break
        except EditConflictError as error:  # theirs may be unable to win against another choice, but ours always can
            open_ = [each.path for each in error.edit.conflicts if chosen.get(each.path) != "ours"]
        assert open_
        chosen |= {path: "ours" if path in chosen else r.choice(["ours", "theirs"]) for path in open_}
    pair.side.merge("main")
    assert plain(pair.theirs) == plain(pair.ours)
    pair.ours.sh("touch later; rm later")
    pair.main.undo()
    assert plain(pair.ours) == before
