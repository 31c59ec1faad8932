"""Finding the step that broke something."""

import json

import pytest

import pgfs
from tests.support.trees import snapshot


def test_the_first_bad_step_is_found_without_touching_the_tree(pair):
    pair.ours.sh("echo 0 > f")
    good, numbers = pair.main.version(), []
    for value in (1, 2, "skip", 4, "bad", "bad", "bad"):
        with pair.main.step("edit", actor="agent") as step:
            pair.ours.sh(f"rm f; echo {value} >> log; echo {value} > f")
        numbers.append(step.number)
        pair.ours.sh("echo x >> notes")
    before, branches = snapshot(pair.ours), pair.main.branches()
    test = f"test ! -e litter && touch litter; grep -q skip f && exit 125; grep -qv bad {pair.ours.path}/f"
    found = json.loads(pair.ours.run("bisect", good, "--json", "--", "sh", "-c", test).stdout)
    assert (found["step"], [change["path"] for change in found["changes"]]) == (numbers[4], ["/f", "/log"])
    assert found["runs"] <= 7
    assert (snapshot(pair.ours), pair.main.branches()) == (before, branches)
    assert "does not fail at now" in pair.ours.run("bisect", good, "--", "true", status=1).stderr
    assert "is not an earlier tree" in pair.ours.refused("bisect", "now", good, "--", "false")


def test_work_outside_any_step_is_not_blamed_on_one(pair):
    pair.ours.sh("echo 0 > f")
    good = pair.main.version()
    pair.main.run(["touch", "a"])
    pair.ours.sh("touch b; PGFS_ACTOR=person sh -c 'echo bad > f'; touch c")
    pair.main.run(["touch", "d"])
    found = pair.main.bisect(good, command=["grep", "-qv", "bad", "f"])
    assert (found.step, found.steps, found.actors) == (None, [], ["person"])
    assert [change.path for change in found.changes] == ["/f"]


def test_a_flaky_command_is_not_blamed_on_anyone(pair, tmp_path):
    pair.ours.sh("echo 0 > f")
    pair.main.savepoint()
    (written,) = pair.main.log(kinds=["write"], limit=1)
    fails_once = ["sh", "-c", 'test -e "$0" || { touch "$0"; false; }', str(tmp_path / "ran")]
    with pytest.raises(pgfs.PgfsError, match="no file differs"):
        pair.main.bisect(f"v{written.version}", command=fails_once)
