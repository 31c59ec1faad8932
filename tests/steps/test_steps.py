"""Steps from runs and from the API, their refs, and their supervisors."""

import getpass
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import pgfs
import pgfs.aio
from pgfs import RefusedError
from tests.support.harness import wait_until
from tests.support.pairs import files


def steps_of_files(workspace, since):
    return {entry.path[1:]: entry.step for entry in workspace.log(since=since, kinds=["create"])}


def test_a_run_is_a_step_with_refs_and_a_row_in_sql(mount):
    mount.sh("echo 0 > f; pgfs run --actor one -- env -i sh -c 'echo 1 > f'; echo 2 > f; pgfs run -- cat f")
    mount.run("run", "--", "sh", "-c", "pgfs run --actor inner -- sh -c 'echo 3 > f'; exit 7", status=7)
    me, columns = getpass.getuser(), "step, parent, actor, tool, status, exit_status"
    steps = mount.sql(f"select {columns} from pgfs.steps where workspace = :ws order by 1")
    assert [tuple(row.values()) for row in steps] == [
        (1, None, "one", "run", "done", 0), (2, None, me, "run", "done", 0),
        (3, None, me, "run", "failed", 7), (4, 3, "inner", "run", "done", 0),
    ]  # fmt: skip
    history = mount.sql("select text, actor, step from pgfs.file_history where workspace = :ws order by version")
    assert [tuple(row.values()) for row in history] == [
        ("0\n", me, None),
        ("1\n", "one", 1),
        ("2\n", me, None),
        ("3\n", "inner", 4),
    ]
    refs = {"step:1^": 0, "step:1": 1, "step:2^": 2, "step:2": 2, "step:3^": 2, "step:3": 3, "main@step:1": 1}
    assert {ref: int((mount / ".pgfs/at" / ref / "f").read_text()) for ref in refs} == refs
    assert mount.sql("select pgfs.read(:ws, '/f', 'step:1') = '1\n' as same") == [{"same": True}]
    assert "no step 9" in mount.refused("cat", "step:9", "f")
    assert "not a step" in mount.refused("cat", "step:x", "f")
    assert [line.split()[0] for line in mount.run("steps", "-n", "2").stdout.splitlines()] == ["STEP", "3", "4"]
    assert "exit status     7" in mount.run("steps", "3").stdout
    assert [saved["message"] for saved in mount.json("savepoints")] == ["after step 1", "after step 2", "after step 3"]
    assert "no savepoint yet" in mount.refused("rollback")


def test_a_run_that_fails_loses_only_its_own_work(pair, tmp_path):
    pair.ours.sh("seq 5 > f")
    script = f"sed -i s/1/a/ f; touch made; until test -e {tmp_path}/go; do sleep 0.01; done; exit $0"
    with ThreadPoolExecutor() as pool:
        ran = pool.submit(pair.ours.run, "run", "--rollback-on-failure", "--", "sh", "-c", script, "4", status=4)
        wait_until((pair.ours / "made").exists)
        pair.ours.sh(f"sed -i s/5/p/ f; echo p > p; touch {tmp_path}/go")
    assert "was taken back" in ran.result().stderr
    assert files(pair.ours) == {"f": "1 2 3 4 p", "p": "p"}
    assert pair.main.run(["sh", "-c", script, "0"], rollback_on_failure=True).reverted is None
    assert "made" in files(pair.ours)

    pair.main.fork("unmounted")
    ran = pair.main.run(["sh", "-c", "rm f; false"], branch="unmounted", rollback_on_failure=True)
    assert (ran.exit_status, [change.path for change in ran.reverted.changes]) == (1, ["/f"])
    assert pair.main.diff("now", "unmounted") == []


def test_a_block_is_a_step_for_its_thread_and_the_processes_that_it_starts(pair):
    start, meeting = pair.main.version(), threading.Barrier(2, timeout=30)
    (pair.ours / "before").touch()

    def work(name):
        with pair.main.step("write", {"name": name}, actor=name, model="m", trace_id="t") as step:
            meeting.wait()
            (pair.ours / name).touch()
            subprocess.run(["touch", pair.ours / f"{name}-child"], check=True, timeout=30)
            with pair.main.step("inner") as inner:
                (pair.ours / f"{name}-inner").touch()
            meeting.wait()
            step.result = {"wrote": 3}
        return {name: step.number, f"{name}-child": step.number, f"{name}-inner": inner.number}

    with ThreadPoolExecutor() as pool:
        one, other = pool.map(work, ["a", "b"])
    (pair.ours / "after").touch()
    assert steps_of_files(pair.main, start) == one | other | {"before": None, "after": None}
    outer, inner = pair.main.steps(one["a"], one["a-inner"])
    assert (outer.arguments, outer.result, outer.model, outer.trace_id) == ({"name": "a"}, '{"wrote": 3}', "m", "t")
    assert (inner.parent, inner.actor) == (outer.step, "a")
    pair.main.revert(outer.step)
    assert set(files(pair.ours)) == {"before", "after", *other}


def test_a_supervisor_sees_each_step_and_can_veto_it(pair):
    def judge(step):
        assert step.status == "waiting"
        if "crash" in step.command:
            raise ValueError("bad judge")
        return "not that file" if "secret" in step.command else None

    feed = pair.main.follow_steps(all_branches=True)
    with pair.main.supervise(judge, all_branches=True):
        assert pair.main.run(["touch", "fine"]).exit_status == 0
        assert "vetoed this: not that file" in pair.theirs.refused("run", "--", "touch", "secret", status=125)
        with pytest.raises(RefusedError, match="bad judge"):
            pair.main.run(["touch", "crash"])
    pair.main.run(["touch", "secret"])
    assert (set(files(pair.ours)), files(pair.theirs)) == ({"fine", "secret"}, {})
    assert [(step.branch, step.status) for step in (next(feed) for _ in range(4))] == [
        ("main", "done"), ("side", "refused"), ("main", "refused"), ("main", "done"),
    ]  # fmt: skip


async def test_the_async_api_has_steps_and_supervisors(mount, api):
    async def judge(step):
        await trio.sleep(0)
        return "no" if step.tool == "send" else None

    async with pgfs.aio.open(mount) as workspace, workspace.supervise(judge):
        with pytest.raises(RefusedError):
            async with workspace.step("send"):
                (mount / "sent").touch()
        feed, seen = workspace.follow_steps(after=1), []
        with trio.CancelScope() as scope:
            async with workspace.step("write"):
                seen.append(await anext(feed))
                (mount / "f").touch()
                scope.cancel()
                await trio.sleep_forever()
        seen.append(await anext(feed))
        await feed.aclose()
    assert [(step.step, step.status, step.files) for step in seen] == [(2, "running", 0), (2, "interrupted", 1)]
    assert files(mount) == {"f": ""}
