"""Undo, redo, and atomic blocks."""

import sys
import uuid
from subprocess import PIPE, Popen

import pytest

from pgfs.errors import ConflictError, PgfsError
from pgfs.model.edits import EditConflictError
from tests.support.harness import wait_until
from tests.support.pairs import files
from tests.support.trees import returning, snapshot, timestamp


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
        with returning(pair.ours, states[index]):
            edit = getattr(pair.main, step)()
        assert (edit.reversed_kind, [change.path for change in edit.changes]) == (
            kind,
            ["/f" if kind == "restore" else "/s"],
        )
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


def agent_step(pair, script, actor="agent"):
    return pair.main.run(["sh", "-c", script], actor=actor, environment=pair.ours.machine.environment).step


def test_a_bare_undo_names_both_choices_when_anothers_step_is_newer(pair, actor):
    pair.ours.sh("echo good > f; echo kept > g")
    pair.main.revert(agent_step(pair, "echo bug > f"))
    number = agent_step(pair, "rm g")
    pair.main.undo(f"step:{agent_step(pair, 'touch h')}")
    pair.main.redo()
    pair.main.undo()
    cause, hint = pair.ours.refused("undo", status=3, env=actor).splitlines()
    assert f"Your last action is the revert, but step {number} of agent (sh -c 'rm g') is newer" in cause
    assert files(pair.ours) == {"f": "good"}
    theirs, mine = (choice.rpartition(": ")[2] for choice in hint.split(" ; "))
    pair.ours.machine.execute(["sh", "-c", theirs], env=actor)
    assert files(pair.ours) == {"f": "good", "g": "kept"}
    assert pair.main.undo(dry_run=True).reversed_kind == "revert"
    pair.main.redo()
    pair.ours.machine.execute(["sh", "-c", mine], env=actor)
    assert files(pair.ours) == {"f": "bug"}


@pytest.mark.parametrize("command", ["rollback {then}", "restore {then} g", "revert --step {number}"])
def test_a_step_that_an_undo_brought_back_is_newer_again(pair, actor, command):
    pair.ours.sh("echo good > f; echo kept > g")
    pair.main.revert(agent_step(pair, "echo bug > f"))
    then, number = pair.main.version(), agent_step(pair, "rm g")
    pair.ours.run(*command.format(then=then, number=number).split(), env=actor)
    pair.main.undo()
    with pytest.raises(ConflictError, match=f"last action is the revert, but step {number} of agent"):
        pair.main.undo()
    assert files(pair.ours) == {"f": "good"}


def test_a_person_without_any_action_is_given_the_command_for_the_latest_step(pair):
    pair.ours.sh("echo kept > g")
    agent_step(pair, "touch a")
    number = agent_step(pair, "rm g")
    agent_step(pair, "ls")
    with pytest.raises(ConflictError, match="nothing to undo") as raised:
        pair.main.undo()
    assert raised.value.hint.endswith(f"pgfs undo step:{number}")


def test_a_step_that_is_gone_or_only_left_a_server_running_is_not_newer(pair, tmp_path):
    pair.diverge(theirs="echo s > s")
    agent_step(pair, f"touch a; (until test -e {tmp_path}/go; do sleep 0.02; done; echo 1 > late) &")
    pair.main.merge("side")
    (tmp_path / "go").touch()
    wait_until((pair.ours / "late").exists)
    pair.ours.run("revert", "--step", agent_step(pair, "touch b"))
    then = pair.main.version()
    agent_step(pair, "touch c")
    pair.ours.run("rollback", then)
    assert pair.main.undo().reversed_kind == "merge"


@pytest.mark.parametrize("command", ["merge side", "restore side s", "import {source}", "rollback side"])
def test_a_hint_takes_back_its_own_change_after_later_ones(pair, tmp_path, command):
    pair.diverge(theirs="echo s > s")
    (tmp_path / "s").write_text("s")
    printed = pair.ours.run(*command.format(source=tmp_path).split()).stdout
    pair.ours.sh("pgfs run -- touch later")
    undone = pair.ours.sh(printed.rpartition(": ")[2])
    assert files(pair.ours) == {"later": ""}
    assert "is undone already" in pair.ours.refused(*printed.split()[-2:])
    pair.ours.sh("pgfs run -- touch last")
    assert "Redid" in pair.ours.sh(undone.rpartition(": ")[2])
    assert files(pair.ours) == {"s": "s", "later": "", "last": ""}


def test_an_undo_by_name_leaves_the_order_of_the_rest(pair):
    numbers = [pair.main.run(["touch", name]).step for name in "abc"]
    undone = pair.main.undo(f"step:{numbers[1]}")
    assert [pair.main.undo().reversed_step for _ in "ca"] == [numbers[2], numbers[0]]
    assert (pair.main.undo(undone.version).kind, files(pair.ours)) == ("redo", {"b": ""})
    assert pair.main.redo().reversed_step == numbers[0]


def test_a_step_of_another_branch_is_undone_and_redone_by_name(pair):
    pair.diverge()
    number = pair.side.run(["touch", "a"]).step
    pair.main.merge("side")
    pair.main.undo(f"step:{number}")
    assert files(pair.ours) == {}
    pair.main.redo(f"step:{number}")
    assert files(pair.ours) == {"a": ""}


def test_a_step_whose_undo_was_rolled_back_can_be_undone_again(pair):
    ref, then = f"step:{agent_step(pair, 'touch a')}", pair.main.version()
    pair.main.undo(ref)
    pair.main.rollback(then)
    pair.main.undo(ref)
    assert files(pair.ours) == {}


def test_a_ref_that_is_no_change_is_refused(pair):
    number = agent_step(pair, "touch a")
    assert f"undo step:{number}" in pair.ours.refused("undo", pair.main.version())
    assert f"undo step:{number}" in pair.ours.refused("undo", number, status=2)
    assert "is not undone" in pair.ours.refused("redo", f"step:{number}")
    assert "There is no step" in pair.ours.refused("undo", "step:99999")
    for ref in ("empty", "now", f"step:{number}^", ""):
        assert "names no step" in pair.ours.refused("undo", ref, status=2)
    assert "either --stop-programs or --force" in pair.ours.refused("undo", "--force", "--stop-programs", status=2)
    assert files(pair.ours) == {"a": ""}


def test_an_agent_needs_the_right_to_undo_anothers_change(mount):
    mount.run("run", "--", "touch", "a")
    assert "may not take back step 1" in mount.refused("undo", "step:1", status=3, env={"PGFS_ACTOR": "bot"})
    assert files(mount) == {"a": ""}


@pytest.mark.parametrize("is_mounted", [True, False])
def test_a_bare_rollback_says_how_far_it_went(mount, is_mounted):
    mount.sh("seq 3 | tee a b same; pgfs run -- touch before; pgfs savepoint old")
    owner = f"(select id from pgfs_data.workspace where name = '{mount.workspace}')"
    mount.machine.psql(
        f"update pgfs_data.savepoint set created_at = now() - '3 days'::interval where workspace = {owner}"
    )
    mount.sh("pgfs run -- sed -i 1d a; pgfs run -- rm b; pgfs run -- ls; echo 1 > c; seq 3 > same")
    if not is_mounted:
        mount.unmount()
    said = mount.machine.run("-w", mount.workspace, "rollback").stdout
    assert "saved 3 days ago. That took back 2 steps, and the changes to 3 paths." in said
    if not is_mounted:
        mount.mount()


def test_a_large_rollback_counts_its_paths_from_the_log(pair):
    pair.main.savepoint()
    agent_step(pair, "seq 600 | xargs touch")
    summary = pair.main.rollback().summary
    assert (summary.steps, summary.paths, summary.exact) == (1, 600, False)


def fail_after(workspace, *steps):
    with workspace.atomic():
        for step in steps:
            step()
        raise KeyboardInterrupt


def test_an_atomic_block_is_taken_back_only_if_it_raises(pair, actor):
    with pair.main.atomic():
        pair.ours.sh("mkdir d; echo 1 > d/f", env=actor)
    before = snapshot(pair.ours)
    with returning(pair.ours, before, changed=["/", "/d", "/d/f"]), pytest.raises(KeyboardInterrupt):
        fail_after(pair.main, lambda: pair.ours.sh("rm -r d", env=actor), lambda: (pair.ours / "n").write_text("n"))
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


def test_an_atomic_block_leaves_what_the_same_user_does_elsewhere(pair):
    """Both run as the plain user. The editor is there before the block, and its `sed` comes and goes within it."""
    program = """
import pgfs, subprocess
with pgfs.open(".") as workspace, workspace.atomic():
    open("own", "w").close()
    subprocess.run("echo child > child; (sleep 0.2; echo orphan > orphan) &", shell=True, stdout=subprocess.PIPE)
    print(flush=True), input()
    raise SystemExit(7)
"""
    pair.ours.sh("echo draft > notes")
    options = {"cwd": pair.ours, "env": pair.ours.machine.environment, "stdin": PIPE, "stdout": PIPE, "text": True}
    with (
        open(pair.ours / "open", "wb", buffering=0) as early,
        Popen([sys.executable, "-c", program], process_group=0, **options) as block,
    ):
        block.stdout.readline()
        wait_until(lambda: files(pair.ours).get("orphan") == "orphan")
        early.write(b"kept")
        (pair.ours / "saved").write_text("saved")
        pair.ours.sh("sed -i s/draft/final/ notes")
        block.communicate("\n")
    assert block.returncode == 7
    assert files(pair.ours) == {"notes": "final", "saved": "saved", "open": "kept"}


def test_the_hint_of_a_conflict_leads_to_both_sides(mount):
    mount.sh("echo start > f; pgfs savepoint; echo work >> f")
    assert "That took back the changes to 1 path." in mount.run("rollback").stdout
    mount.sh("echo by hand >> f")
    assert "merge those files by hand and then add --ours" in mount.run("undo", status=3).stderr
    mount.sh("sed -i '1a work' f; pgfs undo --ours")
    assert (mount / "f").read_text() == "start\nwork\nby hand\n"
