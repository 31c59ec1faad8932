"""Taking back one step or one actor, and replaying steps."""

import contextlib
import os
import subprocess
import uuid

import pytest

from pgfs import EditConflictError, PgfsError
from tests.support.pairs import files
from tests.support.trees import snapshot

LINES = "seq 9 > f"


def step(pair, script, actor="agent", on=None):
    ran = (on or pair.main).run(["bash", "-euc", script], actor=actor, environment=pair.ours.machine.environment)
    assert ran.exit_status == 0
    return ran.step


# Before, the step, what a person does afterwards, and the tree once the step is reverted.
CLEAN = {
    "far lines": (LINES, "sed -i s/2/two/ f", "sed -i s/8/eight/ f", {"f": "1 2 3 4 5 6 7 eight 9"}),
    "next lines": (LINES, "sed -i s/2/two/ f", "sed -i s/3/three/ f", {"f": "1 2 three 4 5 6 7 8 9"}),
    "appends": ("echo 1 > f", "echo a >> f", "echo p >> f", {"f": "1 p"}),
    "saved as vim does": (
        LINES, "sed -i 1d f", "mv f f~; sed s/9/nine/ f~ > f; rm f~", {"f": "1 2 3 4 5 6 7 8 nine"},
    ),
    "removed and written again": (
        LINES, "echo 10 >> f", "t=$(sed s/1$/one/ f); rm f; echo \"$t\" > f", {"f": "one 2 3 4 5 6 7 8 9"},
    ),
    "renamed since": ("echo 1 > f", "echo a >> f", "mkdir d; mv f d/g", {"d/g": "1"}),
    "its rename": ("echo 1 > f", "mv f g", "echo p >> g", {"f": "1 p"}),
    "its directory's rename": ("mkdir d; echo 1 > d/f", "mv d e", "echo p > e/p", {"d/f": "1", "d/p": "p"}),
    "a swap": ("echo 1 > a; echo 2 > b", "mv a t; mv b a; mv t b", "echo p >> a", {"a": "1", "b": "2 p"}),
    "moved over": ("echo 1 > a; echo 2 > b", "mv a b", "echo p >> b", {"a": "1 p", "b": "2"}),
    "rm -r": ("mkdir -p d/e; echo 1 > d/e/f; ln -s e d/l", "rm -r d", ":", {"d/e/f": "1", "d/l": "-> e"}),
    "its directory is in use": (":", "mkdir d; echo a > d/a", "echo p > d/p", {"d/p": "p"}),
    "the directory went": ("mkdir d; echo 1 > d/f", "rm d/f", "rmdir d", {"d/f": "1"}),
    "the directory is another": ("mkdir d; echo 1 > d/f", "rm -r d", "mkdir d; echo p > d/p", {"d/f": "1", "d/p": "p"}),
    "its file went": (":", "echo a > a", "rm a", {}),
    "a file became a directory": ("echo 1 > f", "rm f; mkdir f; echo a > f/a", ":", {"f": "1"}),
    "a symlink": ("ln -s x l", "ln -sfn y l", "echo p > p", {"l": "-> x", "p": "p"}),
}  # fmt: skip
CONFLICTING = {
    "the same line": (LINES, "sed -i s/2/two/ f", "sed -i s/two/TWO/ f", ("/f", "content")),
    "two saves": ("echo 1 > f", "echo 2 > t; mv t f", "echo 3 > t; mv t f", ("/f", "content")),
    "among its lines": ("echo 1 > f", "printf 'a\\nb\\n' >> f", "sed -i 2ap f", ("/f", "content")),
    "lines would join": ("printf 1 > f", "printf '\\na\\n' >> f", "echo p >> f", ("/f", "content")),
    "binary": ("printf '\\0\\n1\\n' > f", "echo a >> f", "echo p >> f", ("/f", "content")),
    "its file was edited": (":", "echo a > f", "echo p >> f", ("/f", "deletion")),
    "its edit was deleted": ("echo 1 > f", "echo a >> f", "rm f", ("/f", "deletion")),
    "made again": ("echo 1 > f", "rm f", "echo p > f", ("/f", "content")),
    "the old name is taken": ("echo 1 > f", "mv f g", "echo p > f", ("/f", "collision")),
    "moved on": ("echo 1 > f", "mv f g", "mv g h", ("/h", "rename")),
    "a cycle": ("mkdir -p a/b; echo 1 > a/f", "mv a/b b", "mv a b/a", ("/b", "cycle")),
}


@pytest.mark.parametrize("case", CLEAN)
def test_a_revert_keeps_later_work(pair, case):
    before, script, afterwards, expected = CLEAN[case]
    pair.ours.sh(before)
    number = step(pair, script)
    pair.ours.sh(afterwards)
    unreverted = files(pair.ours)
    edit = pair.main.revert(number)
    assert files(pair.ours) == expected
    assert pair.main.revert(number).changes == []
    if edit.version:
        pair.main.undo()
        assert files(pair.ours) == unreverted


@pytest.mark.parametrize("case", CONFLICTING)
def test_a_conflict_changes_nothing(pair, case):
    before, script, afterwards, expected = CONFLICTING[case]
    pair.ours.sh(before)
    number = step(pair, script)
    pair.ours.sh(afterwards)
    unreverted = snapshot(pair.ours)
    with pytest.raises(EditConflictError) as raised:
        pair.main.revert(number)
    assert [(c.path, c.kind) for c in raised.value.edit.conflicts] == [expected]
    assert snapshot(pair.ours) == unreverted
    pair.main.revert(number, prefer="ours")
    assert snapshot(pair.ours) == unreverted


def test_the_command_lists_conflicts_and_lets_a_side_win(pair):
    pair.ours.sh(LINES)
    number = step(pair, "sed -i 's/2/two/; s/8/eight/' f; echo a > a")
    pair.ours.sh("sed -i s/two/TWO/ f")
    refused = pair.ours.run("revert", "--step", number, status=3)
    assert refused.stdout.split()[:2] == ["content", "f"]
    assert pair.ours.run("revert", "--step", number, "--ours", "--dry-run").stdout == "D\ta\nM\tf\n"
    assert pair.ours.json("revert", "--step", number, "--ours")["steps"] == [number]
    assert files(pair.ours) == {"f": "1 TWO 3 4 5 6 7 8 9"}


def test_modes_and_hard_links_come_back_and_times_are_fresh(pair):
    pair.ours.sh("echo 1 > f; ln f g; ln f h; echo 2 > x; chmod 755 x; touch -d 2001-01-01 x f")
    before = snapshot(pair.ours, exact=False)
    number = step(pair, "echo a >> f; rm g; chmod 600 x; chmod 700 .; echo a > x")
    pair.main.revert(number)
    assert snapshot(pair.ours, exact=False) == before
    assert (pair.ours / "x").stat().st_mtime > 1.7e9


def test_an_actor_is_reverted_between_refs_and_but_for_globs(pair):
    actor, environment = (name := uuid.uuid4().hex), {"PGFS_ACTOR": name}
    pair.ours.sh(LINES)
    pair.ours.sh("sed -i s/1/early/ f", env=environment)
    since = pair.main.version()
    pair.ours.sh("sed -i s/3/a/ f; mkdir logs; echo a > logs/a; echo a > a.keep; echo a > a", env=environment)
    pair.ours.sh("sed -i s/4/p/ f")
    pair.ours.sh("sed -i s/5/a/ f", env=environment)
    until = pair.main.version()
    pair.ours.sh("sed -i s/9/late/ f", env=environment)
    options = ["--since", since, "--until", until, "--exclude", "logs/", "--exclude", "*.keep"]
    pair.ours.run("revert", "--actor", actor, *options)
    assert files(pair.ours) == {"f": "early 2 3 p 5 6 7 8 late", "logs/a": "a", "a.keep": "a"}
    pair.main.revert(actor=actor)
    assert files(pair.ours) == {"f": "1 2 3 p 5 6 7 8 9"}
    assert "no actor named" in pair.ours.refused("revert", "--actor", "nobody-at-all")


def test_an_earlier_revert_is_not_in_the_way_of_a_wider_one(pair):
    pair.ours.sh("echo 0 > f")
    numbers = [step(pair, f"echo {n} > f", actor := "twice") for n in (1, 2, 3)]
    pair.main.revert(numbers[2])
    pair.main.revert(numbers[1])
    pair.main.undo()
    assert files(pair.ours) == {"f": "2"}
    pair.main.revert(actor=actor)
    assert files(pair.ours) == {"f": "0"}


def test_a_file_that_another_holds_open_is_not_replaced_under_it(pair):
    pair.ours.sh("echo 1 > log")
    number = step(pair, "echo a >> log")
    script = "exec 3<> log; cat <&3 > /dev/null; echo; read; echo server >&3"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": pair.ours.path}
    with subprocess.Popen(["bash", "-c", script], **options) as server:
        server.stdout.readline()
        with pytest.raises(EditConflictError) as raised:
            pair.main.revert(number)
        server.communicate(b"\n", timeout=30)
    assert [(c.kind, str(server.pid) in c.reason) for c in raised.value.edit.conflicts] == [("open", True)]
    pair.main.revert(number)
    assert files(pair.ours) == {"log": "1 server"}


COMMIT = "echo {0} > {0}; git add {0}; git commit -qm {0}"


def test_a_merge_that_was_reverted_can_be_made_again(pair):
    pair.diverge(theirs="echo n > n")
    number = step(pair, "pgfs merge side")
    assert [change.path for change in pair.main.revert(number).changes] == ["/n"]
    assert [change.path for change in pair.main.merge("side").changes] == ["/n"]


def test_undo_and_redo_walk_through_the_callers_own_steps(pair, monkeypatch):
    monkeypatch.setenv("PGFS_ACTOR", actor := uuid.uuid4().hex)
    for script, who in [("echo 1 > a", actor), ("echo o > o", "other"), ("echo 2 >> a", actor), ("cat a", actor)]:
        step(pair, script, who)
    seen = []
    for move in (pair.main.undo, pair.main.undo, pair.main.redo, pair.main.redo, pair.main.undo):
        move()
        seen.append(files(pair.ours).get("a"))
    assert seen == ["1", None, "1", "1 2", "1"]
    step(pair, "echo 3 >> a", actor)
    with pytest.raises(PgfsError, match="nothing to redo"):
        pair.main.redo()
    step(pair, "pgfs undo", actor)
    assert files(pair.ours) == {"a": "1", "o": "o"}


def test_chosen_steps_are_replayed_by_line_on_another_branch(pair):
    pair.diverge(f"{LINES}; mkdir old; echo 1 > old/f; echo 1 > gone", ours="sed -i s/9/ours/ f; echo p >> old/f")
    scripts = [
        "sed -i s/1/one/ f; mv old new",
        "sed -i s/2/skipped/ f; mkdir -p made/deep; echo s > made/s; echo s > new/s",
        "sed -i s/3/three/ f; rm gone; echo t > made/deep/t",
    ]
    first, skipped, last = [step(pair, script, on=pair.side) for script in scripts]
    theirs = snapshot(pair.theirs)
    pair.theirs.run("replay", "--step", f"{first},{last}", "--onto", "main")
    assert files(pair.ours) == {"f": "one 2 three 4 5 6 7 8 ours", "new/f": "1 p", "made/deep/t": "t"}
    assert snapshot(pair.theirs) == theirs
    assert pair.main.replay(first).version is None
    pair.ours.sh("sed -i s/2/mine/ f")
    with pytest.raises(EditConflictError):
        pair.main.replay(skipped)


def test_a_step_that_was_rolled_back_can_be_replayed(pair):
    pair.ours.sh("git init -q")
    start = pair.main.version()
    step(pair, "echo bad > bad")
    good = step(pair, COMMIT.format("good"))
    pair.main.rollback(start)
    assert pair.main.revert(good).version is None
    assert pair.main.replay(good).repositories_left == ["/.git"]
    assert files(pair.ours) == {"good": "good"}
    assert not os.path.exists(pair.ours / ".git/index")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "either steps, a task or an actor"),
        (["--step", "1", "--actor", "a"], 2, "either steps, a task or an actor"),
        (["--step", "1", "--since", "now"], 2, "go with --actor"),
        (["--step", "9-4"], 2, "not a step"),
        (["--step", "999999"], 1, "no step 999999"),
    ],
)
def test_bad_choices_are_refused(pair, arguments, status, cause):
    assert cause in pair.ours.refused("revert", *arguments, status=status)


def test_no_append_is_lost_to_reverts_that_run_beside_it(pair):
    pair.ours.sh("mkdir d; seq 3 > d/log")
    appending = ["bash", "-c", "for i in $(seq 150); do echo line$i >> d/log; sleep 0.01; done"]
    reverts = 0
    with subprocess.Popen(appending, cwd=pair.ours.path) as person:
        while person.poll() is None or not reverts:
            number = step(pair, "printf A | dd of=d/log conv=notrunc status=none")
            while True:
                with contextlib.suppress(EditConflictError):
                    reverts += bool(pair.main.revert(number).version)
                    break
    assert (pair.ours / "d/log").read_text().split() == ["1", "2", "3", *(f"line{n}" for n in range(1, 151))]


def sqlite(statement, end="c.close()"):
    return f"""python -c 'import os, sqlite3; c = sqlite3.connect("db"); c.executescript("{statement}"); {end}'"""


def test_a_database_is_not_replaced_under_anothers_log(pair):
    pair.ours.sh(sqlite("pragma journal_mode = wal; create table t (v)"))
    number = step(pair, sqlite("insert into t values (1)"))
    pair.ours.sh(sqlite("insert into t values (2)", "os._exit(0)"))
    with pytest.raises(EditConflictError) as raised:
        pair.main.revert(number)
    assert [conflict.path for conflict in raised.value.edit.conflicts] == ["/db"]
    assert pair.main.revert(number, prefer="ours").changes == []


def test_what_an_inverse_writes_is_not_reverted_in_turn(pair):
    pair.ours.sh(sqlite("create table t (v)"))
    number = pair.main.run(["sh", "-c", sqlite("create table m (v)")], inverse=sqlite("drop table m")).step
    pair.ours.sh(sqlite("insert into t values (1)"))
    pair.main.revert(number, prefer="ours")
    assert (
        pair.ours.sh(sqlite("", 'print(c.execute("select name, v from sqlite_master, t").fetchall())'))
        == "[('t', 1)]\n"
    )


def test_work_that_a_merge_brought_in_is_found(pair):
    pair.diverge(LINES)
    number = step(pair, "sed -i s/1/one/ f", on=pair.side)
    pair.main.merge("side")
    pair.ours.sh("sed -i s/9/nine/ f")
    pair.main.revert(number)
    assert files(pair.ours) == {"f": "1 2 3 4 5 6 7 8 nine"}
    pair.theirs.sh("echo p > p")
    pair.main.merge("side")
    assert "Revert it on side" in pair.main.revert(number).warnings[0]


def test_a_step_that_was_reverted_with_others_is_not_reverted_again(pair):
    pair.ours.sh(LINES)
    numbers = [step(pair, f"sed -i /{n}/d f") for n in (1, 5)]
    pair.main.revert(*numbers)
    pair.ours.sh("sed -i /1/d f")
    assert pair.main.revert(numbers[0]).version is None


def test_a_glob_with_a_slash_is_relative_to_the_current_directory(pair):
    number = step(pair, "mkdir -p d/keep; touch d/keep/a d/b")
    pair.ours.machine.run("-C", pair.ours / "d", "revert", "--step", number, "--exclude", "keep/a")
    assert files(pair.ours) == {"d/keep/a": ""}
