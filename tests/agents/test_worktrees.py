import json

import pytest

from pgfs.api.agents import hooks, worktrees
from pgfs.errors import PgfsError
from tests.support.harness import mounted_paths


def test_a_worktree_is_a_fork_whose_branch_outlives_it(machine, mount, workspace):
    def fire(event, directory, **fields):
        [group] = json.loads((mount / ".claude/settings.json").read_text())["hooks"][event]
        command, event = group["hooks"][0]["command"], json.dumps({"cwd": str(directory), **fields})
        return machine.execute(["sh", "-c", command], cwd=directory, input=event, env={"PGFS_HOME": ""}).stdout

    mount.sh("mkdir -p node_modules/a .claude; echo KEY=1 > .env; printf '.env\\nnode_modules' > .gitignore")
    (mount / ".claude/settings.json").write_text('{"hooks": {"WorktreeCreate": [{"hooks": [{"command": "own"}]}]}}')
    with pytest.raises(PgfsError, match="line 1: another hook makes the worktrees"):
        hooks.install("claude", mount, worktrees=True)
    (mount / ".claude/settings.json").unlink()
    hooks.install("claude", mount, worktrees=True)
    assert hooks.install("claude", mount).changes == hooks.install("claude", mount, project=True).changes == []
    assert [(each.state, each.worktrees) for each in hooks.status("claude", mount)] == [
        ("installed", True),
        ("installed", False),
    ]

    workspace.fork("fix-login")
    fork = machine.scratch / "work.forks/fix-login-2"
    assert fire("WorktreeCreate", mount / "node_modules", name="../fix/login") == f"{fork}\n"
    assert ((fork / ".env").read_text(), (fork / "node_modules/a").is_dir()) == ("KEY=1\n", True)
    assert worktrees.create("../fix/login", mount) == fork
    (fork / "fix").write_text("done")
    assert not (mount / "fix").exists()

    with pytest.raises(PgfsError, match="did not make"):
        worktrees.remove(mount)
    assert fire("WorktreeRemove", fork, worktree_path=str(fork)) == ""
    assert (fork in mounted_paths(), mount.path in mounted_paths(), fork.parent.exists()) == (False, True, False)
    assert mount.run("cat", "fix-login-2", "fix").stdout == "done"

    assert worktrees.create("now", mount).name == "try-now"
    hooks.install("claude", mount, worktrees=False)
    assert "Worktree" not in (mount / ".claude/settings.json").read_text()


def test_bad_events_are_refused(machine):
    assert "not a JSON object" in machine.refused("hooks", "worktree-remove", input="[")
    assert "not in a pgfs mount" in machine.refused("hooks", "worktree-create", input='{"name": "a", "cwd": "/"}')
