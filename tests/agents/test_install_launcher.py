"""The command in the settings, run as an agent runs it, with a stand-in for hook.py."""

import json
import os
import subprocess

import pytest

from pgfs import config
from pgfs.agents import launcher, sessions, vendors
from pgfs.daemon import registry


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PGFS_HOME", str(tmp_path / "it's $HOME *"))
    monkeypatch.setattr(launcher, "SCRIPT", tmp_path / "a hook.py")
    launcher.write()
    return launcher.SCRIPT


def fire(agent, event, cwd="/", shell="/bin/sh", **environment):
    entry = vendors.named(agent).entries(False)[event]
    command = entry.get("hooks", [entry])[0][vendors.named(agent).command_key]
    # Nothing but the shell is on the path.
    (programs := config.home() / "bin").mkdir(exist_ok=True)
    (programs / "sh").unlink(missing_ok=True)
    (programs / "sh").symlink_to(shell)
    environment |= {"HOME": os.environ["HOME"], "PATH": str(programs)}
    done = subprocess.run(
        [shell, "-c", command], input='{"a": 1}', cwd=cwd, env=environment, capture_output=True, text=True, timeout=20
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout) if done.stdout else None


def is_denial(answer):
    inner = answer["hookSpecificOutput"]
    return inner["permissionDecision"] == "deny" and "fails closed" in inner["permissionDecisionReason"]


def test_the_event_and_the_answer_pass_through(script):
    script.write_text("import json, sys; print(json.dumps([json.load(sys.stdin), *sys.argv[1:], sys.flags.no_site]))")
    assert fire("gemini", "BeforeTool") == [{"a": 1}, "gemini", "before", str(config.home()), 1]


def test_a_broken_or_absent_pgfs_lets_the_agent_go_on(script):
    script.write_text("raise SystemExit(2)")
    assert [fire("claude", "PreToolUse"), fire("codex", "Stop"), fire("gemini", "BeforeTool")] == [None, {}, {}]
    launcher.path().unlink()
    assert fire("claude", "PreToolUse") is None


def test_exit_status_3_denies_a_tool_and_nothing_else(script):
    script.write_text("raise SystemExit(3)")
    assert is_denial(fire("codex", "PreToolUse"))
    assert fire("gemini", "BeforeTool")["decision"] == "deny"
    assert fire("gemini", "AfterAgent") == {}
    assert fire("cursor", "preToolUse")["permission"] == "deny"
    assert fire("claude", "PreToolUse", CURSOR_VERSION="3.0")["permission"] == "deny"
    assert fire("claude", "Stop", CURSOR_VERSION="3.0") == {}
    assert fire("copilot", "PreToolUse")["permissionDecision"] == "deny"


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_it_fails_closed_only_in_a_mount_that_asks_for_it(tmp_path, monkeypatch, shell):
    monkeypatch.setattr("sys.executable", "/nowhere/python")
    launcher.write()
    top, beside, link = tmp_path / "my [work]\\\n1", tmp_path / "my [work]\\\n12", tmp_path / "link"
    (top / "src").mkdir(parents=True)
    beside.mkdir()
    link.symlink_to(top)
    for key, content in (("a", ""), ("b", f"{top}\n")):
        (config.home() / "mounts" / key).mkdir()
        (config.home() / "mounts" / key / "fail-closed").write_text(content)
    assert is_denial(fire("claude", "PreToolUse", top, shell))
    assert is_denial(fire("codex", "PreToolUse", link / "src", shell, PWD=str(link / "src")))
    assert is_denial(fire("claude", "PreToolUse", "/", shell, CLAUDE_PROJECT_DIR=str(link)))
    assert fire("gemini", "BeforeTool", "/", shell, GEMINI_PROJECT_DIR=str(top))["decision"] == "deny"
    assert fire("cursor", "preToolUse", "/", shell, CURSOR_PROJECT_DIR=str(top))["permission"] == "deny"
    assert fire("claude", "PreToolUse", beside, shell) is None
    assert fire("claude", "Stop", top, shell) is None


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_python_starts_only_for_what_may_concern_a_mount(script, machine, shell):
    mount = machine.mount("café shop")
    (config.home() / "mounts" / registry.key_of(mount.path)).mkdir()  # as if this home had mounted it
    script.write_text("import sys; print(len(sys.stdin.buffer.read()))")
    sessions.note_mount("went-in", "key")

    def starts(phase, cwd="/", environment=None, **fields):
        event = json.dumps({"session_id": "stayed-out", "cwd": "/cafeteria"} | fields).encode()
        command = [shell, launcher.path(), "claude", phase]
        done = subprocess.run(command, input=event, cwd=cwd, env=environment, capture_output=True, timeout=20)
        assert (done.returncode, done.stderr, done.stdout) in [(0, b"", b""), (0, b"", b"%d\n" % len(event))]
        return bool(done.stdout)

    assert [starts("before"), starts("other"), starts("before", session_id="went-in")] == [False] * 3
    assert starts("before", cwd=mount.path)
    assert starts("before", environment={"PATH": os.defpath, "CLAUDE_PROJECT_DIR": str(mount.path)})
    assert starts("before", tool_input={"command": "rm -r 'café shop'/%s\\n"})
    assert starts("other", session_id="went-in")
    assert starts("other", session_id="not plain")
