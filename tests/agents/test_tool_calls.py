"""The installed hooks, driven with each agent's events."""

import getpass
import hashlib
import json
import os
import signal
import subprocess
import sys

import pytest

from pgfs.agents import launcher
from pgfs.agents.step_hosts import Call, StepHost
from pgfs.processes import ProcessInfo
from tests.support.harness import wait_until

each_agent = pytest.mark.parametrize("name", ["claude", "codex", "gemini"])


def writers(workspace, since):
    """For each path, who wrote it in which step."""
    found = {}
    for entry in workspace.log(since=since, expand=True):
        if ".tmp" not in entry.path:
            found.setdefault(entry.path[1:], set()).add((entry.actor, entry.step))
    return found


@each_agent
def test_each_call_is_a_step_that_can_be_reverted(mount, agents, public, name):
    agent, start = agents(name), public.version()
    agent.event("UserPromptSubmit", prompt="tidy up")
    assert agent.write("src/new/a.py", "one\n") is None
    assert agent.shell("echo 'b' > b && env -i sh -c 'echo c > c'") == (0, "")
    assert agent.shell("rm b; echo oops; exit 3") == (3, "oops\n")
    agent.event("Stop")

    steps = public.steps()
    assert [(s.status, s.exit_status or None, s.files) for s in steps] == [
        ("done", None, 1),
        ("done", None, 2),
        ("failed", 3, 1),
    ]
    assert {(s.actor, s.agent, s.session, s.prompt) for s in steps} == {(agent.actor, name, agent.session, "tidy up")}
    assert "oops" in steps[2].result
    assert steps[0].model == (None if name == "gemini" else "m-1")
    me = agent.actor
    assert writers(public, start) == {
        "src": {(me, 1)}, "src/new": {(me, 1)}, "src/new/a.py": {(me, 1)}, "b": {(me, 2), (me, 3)}, "c": {(me, 2)},
    }  # fmt: skip
    assert public.read("step:3^", "b") == b"b\n"
    mount.run("revert", "--step", "3")
    assert (mount / "b").read_text() == "b\n"
    assert [(s.message, s.automatic) for s in public.savepoints()] == [("after a task: tidy up", True)]


def test_parallel_calls_each_get_their_own_reads(mount, agents, public):
    agent = agents()
    mount.sh("touch a b c")
    calls = [*map(agent.read_call, "aba"), agent.shell_call("cat b c")]
    for call in calls:
        agent.event("PreToolUse", **call)
    for name in "ab":
        agent.order(read=str(mount / name)).result(60)
    agent.start(calls[-1]).result(60)
    for call in calls:
        agent.finish(call)
    found = [(read.step, read.path) for read in public.reads(1, 2, 3, 4)]
    assert found == [(1, "/a"), (2, "/b"), (3, "/a"), (4, "/b"), (4, "/c")]


@each_agent
def test_parallel_calls_each_get_their_own_writes(mount, agents, public, name, tmp_path):
    agent, start = agents(name), public.version()
    wait = f"until test -e {tmp_path}/go; do sleep 0.01; done"
    commands = [f'{wait}; echo "it\'s" > a', f'{wait}; echo "it\'s" > ab', f"{wait}; cp /etc/passwd 'c d'", "touch e"]
    calls = [*map(agent.shell_call, commands), agent.write_call("w", "1\n"), agent.write_call("w2", "2\n")]
    assert [agent.reason(fired) for fired in [agent.fire("PreToolUse", **call) for call in calls]] == [None] * 6
    running = [*map(agent.start, calls[:4]), agent.save("w", "1\n"), agent.save("w2", "2\n")]
    (tmp_path / "go").touch()
    for future in running:
        future.result(30)
    for call in reversed(calls):
        agent.finish(call)

    numbers = {
        json.dumps(step.arguments, sort_keys=True): step.step for step in public.steps() if step.status == "done"
    }
    expected = [{(agent.actor, numbers[json.dumps(call["tool_input"], sort_keys=True)])} for call in calls]
    assert writers(public, start) == dict(zip(["a", "ab", "c d", "e", "w", "w2"], expected, strict=True))


def test_where_two_calls_fit_the_step_is_unknown(agents, public):
    agent, start = agents(), public.version()
    calls = [agent.shell_call("echo x >> same") for _ in range(2)]
    for call in calls:
        agent.event("PreToolUse", **call)
    for call in calls:
        agent.start(call).result(30)
    agent.save("unasked", "x").result(30)
    assert writers(public, start) == {"same": {(agent.actor, None)}, "unasked": {(agent.actor, None)}}


@each_agent
def test_an_interrupted_call_keeps_its_writes_and_no_later_ones(mount, agents, public, name):
    agent, start = agents(name), public.version()
    agent.event("UserPromptSubmit", prompt="first")
    agent.event("PreToolUse", **(call := agent.shell_call("echo half > half")))
    agent.start(call).result(30)
    (mount / "person").write_text("p")
    assert [step.status for step in public.steps()] == ["running"]
    agent.event("UserPromptSubmit", prompt="never mind")
    agent.shell("echo next > next")
    agent.event("PreToolUse", **agent.shell_call("sleep 1"))
    agent.close()

    wait_until(lambda: [step.status for step in public.steps()] == ["interrupted", "done", "interrupted"])
    expected = {"half": {(agent.actor, 1)}, "person": {(getpass.getuser(), None)}, "next": {(agent.actor, 2)}}
    assert writers(public, start) == expected
    assert [savepoint.message for savepoint in public.savepoints()] == ["after a task: first"]


@each_agent
def test_what_a_call_leaves_running_stays_its_work(agents, public, name, tmp_path):
    agent, start = agents(name), public.version()
    agent.shell(f"(until test -e {tmp_path}/go; do sleep 0.01; done; echo late > late) > /dev/null 2>&1 &")
    agent.shell(f"touch {tmp_path}/go; until test -s late; do sleep 0.01; done; echo own > own")
    assert writers(public, start) == {"late": {(agent.actor, 1)}, "own": {(agent.actor, 2)}}


@pytest.mark.parametrize(("shell", "step"), [(32650, 1), (32760, 2), (305, 2), (400, None)])
def test_an_orphan_keeps_its_step_when_pids_wrap_around(shell, step):
    host = StepHost((1, 32000), frozenset(), None, "claude")
    host.calls += [Call(1, "a", (10, 32600), (20, 32700)), Call(2, "a", (30, 32750), (40, 310))]
    call, _ = host.call_of_descendant([ProcessInfo(500, 1, 500, shell, (50, 500), b"sh", False)], [], is_orphan=True)
    assert (call and call.step) == step


@pytest.mark.parametrize("launch", ["", "setsid"])
def test_a_revert_of_an_agent_leaves_what_its_server_wrote_later(mount, agents, public, tmp_path, launch):
    agent = agents("claude", PGFS_ACTOR="builder")
    server = f"until test -e {tmp_path}/go; do sleep 0.01; done; echo order > data; touch {tmp_path}/done"
    agent.shell(f"touch app; {launch} sh -c '{server}' > /dev/null 2>&1 &")
    (tmp_path / "go").touch()
    wait_until((tmp_path / "done").exists)
    assert [change.path for change in public.revert(actor="builder").changes] == ["/app"]
    assert [change.path for change in public.revert(actor="builder", include_late=True).changes] == ["/data"]


def test_two_agents_a_person_and_a_server_write_at_once(mount, agents, public):
    one, other, start = agents("claude"), agents("gemini", PGFS_ACTOR="reviewer"), public.version()
    loop = "for i in $(seq 40); do echo $i > {0}.$((i % 3)); sleep 0.002; done"
    options = {"cwd": mount.path, "env": mount.machine.environment | {"PGFS_ACTOR": "dev-server"}}
    calls = {agent: agent.shell_call(loop.format(agent.name)) for agent in (one, other)}
    for agent, call in calls.items():
        agent.event("PreToolUse", **call)
    with subprocess.Popen(["bash", "-c", loop.format("server")], **options):
        running = [agent.start(call) for agent, call in calls.items()]
        mount.sh(loop.format("person"))
        assert [future.result(30)[0] for future in running] == [0, 0]

    expected = {"claude": (one.actor, 1), "gemini": ("reviewer", 2), "server": ("dev-server", None)}
    expected["person"] = (getpass.getuser(), None)
    assert writers(public, start) == {f"{name}.{n}": {who} for name, who in expected.items() for n in range(3)}
    assert {entry.process for entry in public.log(since=start)} == {"bash"}
    public.revert(actor=one.actor)
    assert {path.stem for path in mount.path.glob("*.?")} == {"gemini", "server", "person"}


def test_a_subagents_calls_belong_to_the_call_that_started_it(mount, agents, public):
    agent = agents()
    outer = agent.shell_call("") | {"tool_name": "Agent", "tool_input": {"prompt": "go"}}
    inner, denied = agent.shell_call("echo x > x") | {"agent_id": "a1"}, agent.shell_call("git push")
    for call in (outer, inner, denied):
        agent.event("PreToolUse", **call)
    agent.start(inner).result(30)
    agent.event("UserPromptSubmit", prompt="<task-notification>done</task-notification>")
    agent.finish(inner)
    agent.event("PostToolUse", **outer, tool_response={"agentId": "a1"})
    agent.event("PostToolBatch", tool_calls=[outer, denied])

    found = [(step.parent, step.delegate, step.status) for step in public.steps()]
    assert found == [(None, None, "done"), (1, "a1", "done"), (None, None, "refused")]
    assert public.effects() == []
    assert [change.path for change in public.revert(1).changes] == ["/x"]


def test_the_journal_has_no_secret_but_the_hash_of_all(mount, agents, public):
    known, token = "correct-horse-battery", "ghp_" + "a1B2" * 9
    agent = agents(MY_API_KEY=known, TRACEPARENT=f"00-{'ab' * 16}-{'cd' * 8}-01")
    agent.event("UserPromptSubmit", prompt=f"use {token}")
    agent.shell(command := f"echo {known} > f; echo $MY_API_KEY postgres://u:hunter2@db/x {token}")
    agent.event("Stop")

    (step,) = public.steps()
    assert (
        step.arguments_hash
        == hashlib.sha256(json.dumps({"command": command}, separators=(",", ":")).encode()).hexdigest()
    )
    assert (step.trace_id, step.prompt) == ("ab" * 16, "use [redacted]")
    stored = str(
        [mount.sql(f"select * from pgfs.{view} where workspace = :ws") for view in ("steps", "decisions", "savepoints")]
    )
    assert "postgres://u:[redacted]@db/x" in stored
    assert [secret for secret in (known, token, "hunter2") if secret in stored] == []


def test_a_task_that_changed_nothing_takes_no_savepoint_and_one_that_did_has_the_transcript(agents, public):
    public.set_policy("savepoints.transcript = true")
    agent = agents()
    agent.transcript.write_bytes(transcript := os.urandom(200_000))
    for command in ("echo 1 > f", "cat f"):
        agent.event("UserPromptSubmit", prompt=command)
        agent.shell(command)
        agent.event("Stop")
    (saved,) = public.savepoints()
    assert public.attachment(saved.name, "transcript") == transcript


@pytest.mark.parametrize("event", ["", "[]", "{", '{"hook_event_name": "PreToolUse", "tool_input": "\\ud800\\u0000"}'])
def test_no_event_makes_a_hook_fail(mount, agents, event):
    agent = agents()
    command = agent.hooks["PreToolUse"][0]["hooks"][0]["command"]
    fired = agent.order(run=["sh", "-c", command], input=event, env={}, cwd=str(mount.path))
    assert agent.reason(fired) is None


@each_agent
def test_a_daemon_that_is_gone_blocks_only_under_a_policy_that_fails_closed(mount, agents, public, name):
    agent = agents(name)
    call = agent.shell_call("ls")
    mount.unmount()
    assert agent.event("PreToolUse", **call) is None
    public.set_policy("fail_closed = true")
    assert "fails closed" in agent.event("PreToolUse", **call)
    assert agent.finish(call) is None
    mount.mount()
    assert agent.event("PreToolUse", **call) is None


def test_a_daemon_that_is_stuck_does_not_hold_the_agent(mount, agents):
    agent = agents()
    command = agent.hooks["PreToolUse"][0]["hooks"][0]["command"]
    event = json.dumps({"hook_event_name": "PreToolUse", "cwd": str(mount.path), **agent.shell_call("ls")})
    os.kill(mount.pid, signal.SIGSTOP)
    try:
        assert agent.reason(agent.order(run=["sh", "-c", command], input=event, env={}, cwd="/")) is None
    finally:
        os.kill(mount.pid, signal.SIGCONT)


def test_a_hook_imports_nothing_that_is_slow_to_load(mount, agents):
    command = [sys.executable, "-I", "-S", "-X", "importtime", launcher.SCRIPT, "codex", "other", mount.machine.home]
    event = '{"hook_event_name": "SessionStart"}'
    _, printed, imports = (
        agents().order(run=list(map(str, command)), input=event, env={}, cwd=str(mount.path)).result(30)
    )
    assert printed == "{}"
    assert not {"re", "json", "socket", "os", "pgfs"} & {line.split()[-1] for line in imports.splitlines()}


def test_a_script_that_runs_another_calls_command_stays_its_own_step(mount, agents, public):
    (mount / "b.sh").write_text('sh -c "cat b.sh > out; true"')
    agent, start = agents(), public.version()
    calls = [agent.shell_call(command) for command in ("sh b.sh", "cat b.sh > out; true")]
    for call in calls:
        agent.event("PreToolUse", **call)
    agent.start(calls[0]).result(30)
    assert writers(public, start) == {"out": {(agent.actor, 1)}}


def test_the_projects_policy_follows_a_tool_into_another_mount(mount, agents, public):
    public.set_policy('[[rule]]\ncommand = "launch"\nrisk = "low"\nrefuse = true')
    agent, other = agents(), mount.machine.mount("other")

    def elsewhere(event, call):
        return agent.event(event, **call, cwd=str(other.path))

    assert "forbids it" in elsewhere("PreToolUse", agent.shell_call("launch"))
    call = agent.shell_call(f"touch {other.path}/there here")
    assert elsewhere("PreToolUse", call) is None
    agent.start(call).result(30)
    agent.finish(call)
    assert [(step.status, step.files) for step in public.steps()][-1] == ("done", 1)
    assert [(step["status"], step["files"]) for step in other.json("steps")][-1] == ("done", 1)
