import os

import pytest

from pgfs.agents import launcher
from pgfs.api.agents import hooks
from pgfs.api.monitoring.status import status
from tests.support import crashes
from tests.support.harness import is_running, wait_until


@pytest.fixture(autouse=True)
def home(machine, tmp_path, monkeypatch):
    (script := tmp_path / "hook.py").touch()
    monkeypatch.setattr(launcher, "SCRIPT", script)
    for name in ("HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
        machine.environment[name] = str(tmp_path)


def test_status_follows_the_hooks_through_what_can_happen_to_a_tree(mount, workspace):
    def states():
        return [(each.agent, each.state) for each in status(workspace).hooks]

    mount.sh("git init -q; mkdir src")
    workspace.savepoint("bare")
    assert states() == []
    assert f"Created {mount.path}/.claude/settings.json" in mount.run("hooks", "install", "CLAUDE", "--project").stdout
    launcher.write()
    assert states() == [("claude", "installed")]

    workspace.rollback("bare")
    shown = mount.run("status").stdout
    assert "claude: gone" in shown
    assert f"pgfs -C {mount.path} hooks install claude --project" in shown
    hooks.install("claude", mount / "src", project=True)
    mount.sh("git clean -fdxq")
    assert [each["state"] for each in mount.json("hooks", "status")] == ["gone", *["absent"] * 6]

    hooks.install("claude", mount, project=True)
    (mount / ".claude/settings.local.json").write_text('{"disableAllHooks": true}')
    assert states() == [("claude", "stale")]
    (mount / ".claude/settings.local.json").unlink()
    good = (mount / ".claude/settings.json").read_text()
    (mount / ".claude/settings.json").write_text("{\n,")
    assert "line 2" in status(workspace).hooks[0].cause
    (mount / ".claude/settings.json").write_text(good)

    crashes.end_mount(mount.pid)
    wait_until(lambda: not is_running(mount.pid))
    assert [each["state"] for each in mount.json("status")["hooks"]] == ["unknown"]
    assert hooks.status("claude", mount)[0].hint == f"pgfs mount {mount.path}"
    mount.mount()
    assert [each["change"] for each in mount.json("hooks", "uninstall", "claude")["changes"]] == ["deleted", "deleted"]
    assert (os.listdir(mount), hooks.status("claude", mount)[0].state) == ([".git"], "absent")
