"""Cursor, Copilot CLI and OpenCode. Cursor's events follow its manual, and the others' the real programs."""

import json
import shlex
from datetime import UTC, datetime

import pytest

from pgfs.agents import events
from pgfs.api.agents import hooks
from tests.support.agent import Agent

REFUSING = '[[rule]]\ncommand = "launch"\nrisk = "low"\nrefuse = true'
NOTE = "your earlier work in this project has changed"
CLAUDES_NAMES = {
    "beforeSubmitPrompt": "UserPromptSubmit", "preToolUse": "PreToolUse", "postToolUse": "PostToolUse", "stop": "Stop",
}  # fmt: skip


@pytest.fixture
def host(mount, api, monkeypatch):
    """A process that runs hooks and tools. Cursor's settings directory cannot be moved, so it has its own home."""
    monkeypatch.setenv("HOME", str(mount.machine.scratch))
    agent = Agent(mount, "claude", HOME=str(mount.machine.scratch))
    yield agent
    agent.close()


def commands(agent, event, mount, project=False):
    file = hooks.install(agent, mount, project=project).file
    with open(file) as settings:
        entries = json.load(settings)["hooks"].get(event, [])
    return [hook.get("bash") or hook["command"] for entry in entries for hook in entry.get("hooks", [entry])]


def answer(host, commands, event, **variables):
    """Runs the hooks one after the other, away from the project. They agree on a denial, and only one gives a note."""
    answers = []
    for command in commands:
        order = {"run": ["bash", "-c", f"{command}; exit"], "input": json.dumps(event), "env": variables, "cwd": "/"}
        status, printed, errors = host.order(**order).result(60)
        assert (status, errors) == (0, "")
        answers.append(json.loads(printed or "{}"))
    first, *others = answers or [{}]
    assert others == [{} if NOTE in str(first) else first] * len(others)
    return first


def run(host, command):
    assert host.order(run=["bash", "-c", command], input="", env={}, cwd=str(host.root)).result(60)[2] == ""


@pytest.mark.parametrize("installed", [["cursor"], ["claude"], ["cursor", "claude"]], ids="+".join)
def test_cursor(mount, public, host, installed):
    public.set_policy(REFUSING)

    def send(name, **fields):
        names = {"cursor": name, "claude": CLAUDES_NAMES.get(name)}
        common = {"conversation_id": host.session, "cursor_version": "3.0", "workspace_roots": [str(mount.path)]}
        found = [command for agent in installed for command in commands(agent, names[agent], mount)]
        return answer(host, found, common | {"hook_event_name": name} | fields)

    def call(number, tool, **arguments):
        return {"tool_name": tool, "tool_input": arguments, "tool_use_id": f"call-{number}", "cwd": ""}

    assert send("beforeSubmitPrompt", prompt="Do the work") == {}
    first = call(1, "Shell", command="touch a; exit 3")
    assert send("preToolUse", **first) == {}
    run(host, "touch a; exit 3")
    send("postToolUse", **first, tool_output=json.dumps({"exitCode": 3, "stdout": "no"}))
    denial = send("preToolUse", **call(2, "Shell", command="launch"))
    assert (denial["permission"], "forbids it" in denial["agent_message"]) == ("deny", True)
    send("preToolUse", **(third := call(3, "Delete", file_path=str(mount / "b"))))
    send("postToolUseFailure", **third, error_message="Declined", failure_type="permission_denied")
    send("stop", status="completed")
    steps = public.steps()
    assert [(s.status, s.exit_status, s.files) for s in steps] == [
        ("failed", 3, 1),
        ("refused", None, 0),
        ("refused" if "cursor" in installed else "interrupted", None, 0),
    ]
    assert {(s.agent, s.actor, s.prompt) for s in steps} == {("cursor", f"cursor-{host.session[-8:]}", "Do the work")}
    assert [savepoint.message for savepoint in public.savepoints()] == ["after a task: Do the work"]

    mount.run("revert", "--step", "1")
    assert send("beforeSubmitPrompt", prompt="Go on") == {}
    fourth = call(4, "Read", file_path="a")
    assert send("preToolUse", **fourth) == {}
    assert NOTE in send("postToolUse", **fourth, tool_output="text")["additional_context"]


@pytest.mark.parametrize("installed", [["claude"], ["copilot", "claude"]], ids="+".join)
def test_copilot(mount, public, host, installed):
    public.set_policy(REFUSING)

    def send(name, **fields):
        common = {"session_id": host.session, "timestamp": datetime.now(UTC).isoformat(), "cwd": str(mount.path)}
        found = [command for agent in installed for command in commands(agent, name, mount, project=True)]
        return answer(host, found, common | {"hook_event_name": name} | fields)

    for command, status in (("touch a", 0), ("touch b; exit 3", 3), ("touch b; exit 3", 3)):
        call = {"tool_name": "Bash", "tool_input": {"command": command}}
        assert send("PreToolUse", **call) == {}
        run(host, command)
        text = f"\n<shellId: 0 completed with exit code {status}>"
        send("PostToolUse", **call, tool_result={"result_type": "success", "text_result_for_llm": text})
    assert send("PreToolUse", tool_name="Bash", tool_input={"command": "launch"})["permissionDecision"] == "deny"
    steps = public.steps()
    assert [(s.status, s.exit_status) for s in steps] == [("done", 0), ("failed", 3), ("failed", 3), ("refused", None)]
    assert {(step.agent, step.actor) for step in steps} == {("copilot", f"copilot-{host.session[-8:]}")}
    for parent, own in ((host.session, "helper"), ("helper", "its-helper")):
        subagent = {"session_id": own, "agent_id": own, "parent_agent_id": parent}
        send("UserPromptSubmit", **subagent, prompt="Help")
        send("PreToolUse", **subagent, tool_name="Read", tool_input={"path": own})
        step = public.steps()[-1]
        assert (step.delegate, step.actor, step.task) == (own, steps[0].actor, steps[0].task)
    mount.run("revert", "--step", "1")
    assert NOTE in send("UserPromptSubmit", prompt="Go on")["additionalContext"]


def test_opencodes_plugin(mount, public, host):
    public.set_policy(REFUSING)
    hooks.install("opencode", mount, project=True)
    (plugin := mount.machine.scratch / "plugin.mjs").write_bytes((mount / ".opencode/plugins/pgfs.js").read_bytes())
    script = f"""
        import {{ execSync }} from "node:child_process";
        const hooks = await (await import("{plugin}")).Pgfs({{ directory: process.cwd() }});
        const call = (callID) => ({{ tool: "bash", sessionID: "ses_1", callID }});
        await hooks["chat.message"](call(), {{ message: {{}}, parts: [{{ type: "text", text: "Do the work" }}] }});
        await hooks["tool.execute.before"](call("1"), {{ args: {{ command: "touch a" }} }});
        execSync("touch a");
        await hooks["tool.execute.after"](call("1"), {{ output: "", metadata: {{ exit: 3 }} }});
        await hooks["tool.execute.before"](call("2"), {{ args: {{ command: "launch" }} }}).catch(console.log);
        hooks.event({{ event: {{ type: "session.idle", properties: call() }} }});
        await hooks.dispose();
    """
    assert "forbids it" in mount.sh(f"node --input-type=module -e {shlex.quote(script)}")
    assert [(step.actor, step.status, step.exit_status, step.files) for step in public.steps()] == [
        ("opencode-ses_1", "failed", 3, 1),
        ("opencode-ses_1", "refused", None, 0),
    ]
    assert [savepoint.message for savepoint in public.savepoints()] == ["after a task: Do the work"]


def test_a_task_that_is_cut_short_and_a_bare_shell_get_savepoints(agents, public):
    for name, event in (("claude", "StopFailure"), ("codex", "Interrupt"), ("codex", "SessionEnd")):
        agent = agents(name)
        agent.event("UserPromptSubmit", prompt=event)
        agent.shell(f"touch {event}")
        agent.event("PreToolUse", **agent.shell_call("bash"))
        agent.save(f"typed-{event}", "text").result(60)
        agent.event(event)
        step = public.steps()[-1]
        assert (step.status, step.rule) == ("interrupted", "open an interactive session")
        assert [change.path for change in public.diff(step.savepoint)] == [f"/typed-{event}"]
        assert f"after a task: {event}" in [savepoint.message for savepoint in public.savepoints()]


@pytest.mark.parametrize(
    ("agent", "tool", "arguments", "parsed"),
    [
        ("cursor", "MCP:query", {}, ("mcp_query", ())),
        ("copilot", "postgres-query", {}, ("mcp_postgres-query", ())),
        ("opencode", "postgres_query", {}, ("mcp_postgres_query", ())),
        ("opencode", "edit", {"filePath": "a"}, ("edit", ("a",))),
        ("opencode", "apply_patch", {"patchText": "*** Delete File: a"}, ("apply_patch", ("a",))),
        ("copilot", "Edit", "*** Begin Patch\n*** Add File: a\n", ("apply_patch", ("a",))),
    ],
)
def test_tools_get_the_names_and_paths_that_rules_match(agent, tool, arguments, parsed):
    event = events.parse(json.dumps({"tool_name": tool, "tool_input": arguments}).encode(), agent)
    assert (event.tool, event.files) == parsed


def test_only_claude_codes_hooks_have_guests():
    def sender(agent, **fields):
        return events.parse(json.dumps({"hook_event_name": "PreToolUse"} | fields).encode(), agent).agent

    assert [sender("claude"), sender("claude", hook_event_name="preToolUse")] == ["claude", "cursor"]
    assert [sender(agent, timestamp="now") for agent in ("claude", "gemini")] == ["copilot", "gemini"]
