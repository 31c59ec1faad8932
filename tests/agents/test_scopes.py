"""Hooks in the user's settings, in the project's, and in both."""

import contextlib
import json
import os
import pwd
from pathlib import Path

import pytest

from pgfs.agents import vendors
from pgfs.api.agents import hooks
from tests.support.agent import SETTINGS, Agent
from tests.support.harness import wait_until

each_agent = pytest.mark.parametrize("name", ["claude", "codex", "gemini"])
FORCE = "git push --force"
REFUSING = '[[rule]]\ncommand = "launch"\nrisk = "low"\nrefuse = true'


def states(place, directory, *options):
    """Of the project's hooks and the user's."""
    reports = place.machine.json("-C", directory, "hooks", "status", *options)
    return {"project" if each["mount"] else "user": each["state"] for each in reports}


def verdicts(mount, kind):
    return [each["verdict"] for each in mount.json("decisions") if each["kind"] == kind]


def test_no_test_can_reach_the_settings_of_whoever_runs_it(machine):
    real = Path(pwd.getpwuid(os.getuid()).pw_dir)
    for vendor in vendors.VENDORS:
        planned = machine.json("hooks", "install", vendor.name, "--dry-run")["changes"]
        for path in [vendor.file(None), vendor.skill(None), *(Path(each["path"]) for each in planned)]:
            assert not any(path.resolve().is_relative_to(real / name) for name in (vendor.user_directory, ".agents"))


@each_agent
def test_they_outlast_a_rollback_and_run_in_a_subdirectory(mount, public, name):
    mount.sh("mkdir -p packages/api; git init -q packages/api; pgfs savepoint adopted")
    mount.run("hooks", "install", name)
    mount.run("rollback", "adopted")
    assert (os.listdir(mount), states(mount, mount / "packages/api", name)) == (["packages"], {"user": "installed"})
    with contextlib.closing(Agent(mount, name, mount / "packages/api")) as agent:
        agent.shell("touch made")
    assert [(step.command, step.status, step.files) for step in public.steps()] == [("touch made", "done", 1)]


def test_status_judges_the_directory(mount):
    mount.sh("git init -q; mkdir -p packages/api/.claude vendored; git init -q vendored")
    api = mount / "packages/api"
    for name in SETTINGS:
        assert "A rollback can remove" in mount.run("hooks", "install", name, "--project").stderr

    def shared(directory):
        reports = mount.machine.json("-C", directory, "hooks", "status", "--project")
        return [each["state"] for each in reports if each["agent"] in SETTINGS]

    assert shared(mount.path) == ["installed"] * 3
    assert shared(api) == ["stale", "installed", "stale"]
    assert shared(mount / "vendored") == ["stale"] * 3
    report = mount.machine.json("status", cwd=api)["hooks"][0]
    assert (report["state"], report["hint"]) == ("stale", "pgfs hooks install claude")
    assert report["cause"].endswith(f"when it starts in {api}.")

    assert "uninstall claude --project" in mount.run("hooks", "install", "claude").stderr
    assert states(mount, api, "claude") == {"project": "installed", "user": "installed"}
    (api / ".claude/settings.json").write_text('{"disableAllHooks": true}')
    assert states(mount, api, "claude") == {"project": "stale", "user": "stale"}
    assert states(mount, mount.path, "claude", "--user") == {"user": "installed"}
    (api / ".claude/settings.json").rename(mount / ".claude/settings.local.json")
    assert states(mount, api, "claude", "--user") == {"user": "stale"}
    (mount / ".claude/settings.local.json").unlink()
    mount.run("hooks", "install", "claude", "--worktrees")
    assert states(mount, api, "claude") == {"project": "stale", "user": "installed"}
    assert "not in a pgfs mount" in mount.machine.run("hooks", "status").stderr


def test_uninstall_takes_out_both_unless_one_is_chosen(mount):
    for options, left in (["--user"], ["project"]), (["--project"], ["user"]), ([], []):
        mount.run("hooks", "install", "claude", "--user")
        mount.run("hooks", "install", "claude", "--project")
        mount.run("hooks", "uninstall", "claude", *options)
        assert [scope for scope, state in states(mount, mount.path, "claude").items() if state != "absent"] == left
    assert os.listdir(mount) == []


@each_agent
def test_with_both_a_call_is_one_step_and_one_decision(mount, agents, public, name):
    public.set_policy(REFUSING)
    hooks.install(name, mount, project=True)
    agent = agents(name)

    def in_turn(event, **fields):
        return [agent.reason(agent.order(**order)) for order in agent.orders(event, **fields)]

    assert in_turn("UserPromptSubmit", prompt="go") == [None, None]
    for command in ("echo 1 >> f", "echo 1 >> f"):
        assert agent.shell(command) == (0, "")
    call = agent.shell_call("echo 2 >> f")
    assert in_turn("PreToolUse", **call) == [None, None]
    agent.start(call).result(30)
    agent.finish(call)
    assert "forbids it" in agent.shell("launch")
    assert ["forbids it" in each for each in in_turn("PreToolUse", **agent.shell_call("launch"))] == [True, True]
    call = agent.shell_call(FORCE)
    waiting = [agent.order(**order) for order in agent.orders("PreToolUse", **call)]
    mount.run("approve", wait_until(lambda: mount.json("approvals"))[0]["id"])
    assert list(map(agent.reason, waiting)) == [None, None]
    agent.finish(call)
    agent.event("Stop")

    expected = [("done", 1)] * 3 + [("refused", 0)] * 2 + [("done", 0)]
    assert [(step.status, step.files) for step in public.steps()] == expected
    assert verdicts(mount, "step") == ["allowed"] * 3 + ["refused"] * 2 + ["allowed"]
    assert verdicts(mount, "approval") == ["approved"]
    assert len(public.effects()) == 1


def test_two_equal_calls_of_gemini_at_once_stay_two_steps(mount, agents, public):
    hooks.install("gemini", mount, project=True)
    agent = agents("gemini")
    call = agent.shell_call("true")
    orders = [order for _ in range(2) for order in agent.orders("PreToolUse", **call)]
    assert [agent.reason(fired) for fired in [agent.order(**order) for order in orders]] == [None] * 4
    agent.finish(call)
    assert (len(steps := public.steps()), [step.status for step in steps].count("done")) == (2, 1)


@each_agent
def test_an_agent_outside_makes_steps_only_of_what_reaches_into_the_mount(mount, agents, public, name):
    public.set_policy(REFUSING)
    (beside := mount.machine.scratch / "beside").mkdir()
    agent = agents(name, beside)
    assert agent.shell(f"echo work {mount.path}.old work/a > own; launch 2>/dev/null; true") == (0, "")
    assert agent.write("notes", f"see {mount.path}/a\n") is None
    assert public.steps() == []

    assert agent.write(str(mount / "a"), "1\n") is None
    for command in (f"touch '{mount.path}'/b", "cd ../work && touch c"):
        assert agent.shell(command) == (0, "")
    assert "forbids it" in agent.shell(f"cd {mount.path}; launch")
    agent.event("Stop")
    assert [(step.status, step.files) for step in public.steps()] == [("done", 1)] * 3 + [("refused", 0)]
    assert [savepoint.message for savepoint in public.savepoints()] == ["after a task"]


def test_an_event_that_is_not_understood_is_refused_only_under_fail_closed(mount, agents, public):
    hooks.install("claude", mount, project=True)
    agent = agents()
    push = {"tool_name": "Shell", "tool_input": {"command": FORCE}}
    events = {
        json.dumps({"hook_event_name": "toolCall"} | push): 'does not know "toolCall"',
        json.dumps(push): "has no name",
        json.dumps({"hook_event_name": "PreToolUse", "toolName": "bash"}): "names no tool",
        json.dumps({"hook_event_name": "PreToolUse", "tool_name": "Bash", "args": FORCE}): "no command for Bash",
        "[]": "not a JSON object",
        "{": "not JSON",
    }

    def answers(text, event="PreToolUse"):
        fired = [agent.order(**order | {"input": text}) for order in agent.orders(event)]
        return list(map(agent.reason, fired))

    assert [answers(text) for text in events] == [[None, None]] * len(events)
    public.set_policy("fail_closed = true")
    for text, reason in events.items():
        assert [reason in answer for answer in answers(text)] == [True, True]
        assert answers(text, "Stop") == [None, None]
    assert agent.shell("true") == (0, "")
    wait_until(lambda: verdicts(mount, "step").count("refused") >= len(events))
    assert verdicts(mount, "step").count("refused") == len(events)


def test_eject_takes_out_the_hooks_that_no_mount_needs(own_machine):
    one, other = own_machine.mount("one"), own_machine.mount("other")
    one.sh('mkdir .claude; echo \'{"model": "opus"}\' > .claude/settings.json')
    one.run("hooks", "install", "claude", "--worktrees")
    one.run("hooks", "install", "gemini", "--project")
    planned = own_machine.json("eject", one.path, "--dry-run")["hooks"]
    assert states(one, one.path, "claude") == {"project": "installed", "user": "installed"}
    other.unmount()
    assert f"stay, since {other.path} needs them" in planned[1]["notes"][0]
    assert own_machine.json("eject", one.path)["hooks"] == [each | {"dry_run": False} for each in planned]
    assert [path.name for path in one.path.rglob("*")] == [".claude", "settings.json"]
    assert (one / ".claude/settings.json").read_text() == '{"model": "opus"}\n'
    assert states(one, one.path, "claude") == {"user": "installed"}

    assert "For the next: pgfs hooks install claude" in own_machine.run("eject", other.path).stderr
    assert states(one, one.path, "claude") == {"user": "absent"}


def test_committed_hooks_outlast_an_eject_and_uninstall_finds_them(own_machine):
    mount = own_machine.mount()
    mount.run("hooks", "install", "claude", "--project")
    mount.sh("mkdir src; git init -q; git add -A; git commit -qm hooks")
    mount.run("hooks", "install", "claude", "--project", "--worktrees")
    assert "since they are committed" in own_machine.run("eject", mount.path).stderr
    assert mount.sh("git status --short") == ""

    own_machine.run("hooks", "uninstall", "claude", cwd=mount / "src")
    assert json.loads((mount / ".claude/settings.json").read_text()) == {}
    assert not (mount / ".claude/skills/pgfs").exists()


def test_a_project_of_which_nothing_is_remembered_is_reported_and_cleaned(mount):
    mount.run("hooks", "install", "claude", "--project", "--worktrees")
    mount.run("export", "now", copy := mount.machine.scratch / "copy")
    assert states(mount, copy, "claude") == {"project": "stale", "user": "absent"}
    mount.machine.run("hooks", "uninstall", "claude", cwd=copy)
    assert [path.read_text() for path in copy.rglob("*") if path.is_file()] == ["{}\n"]


def test_eject_leaves_what_it_cannot_or_may_not_clean_up(own_machine):
    mount = own_machine.mount()
    mount.run("hooks", "install", "claude", "--worktrees")
    (mount / ".claude/settings.json").write_text("{,")
    notes = own_machine.run("eject", mount.path, env={"PGFS_ACTOR": "claude-1"}).stderr
    assert ("line 1" in notes, "No mount needs the hooks" in notes) == (True, True)
    assert states(mount, mount.path, "claude") == {"user": "installed"}
