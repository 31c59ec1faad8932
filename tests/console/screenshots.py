"""Takes a picture of each view, to be looked at: python -m tests.console.screenshots DIR"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pgfs
from tests.support.apps import STORES, running
from tests.support.consoles import Console, appending, chromium, visit
from tests.support.harness import PGFS, Machine, wait_until
from tests.support.story import Story

LAPTOP, _PHONE = {"width": 1366, "height": 680}, {"width": 420, "height": 860}
_COMMIT = "git add -A && git commit -qm"
_PROMPTS = {
    "gemini": "Explain the tax in the README.", "cursor": "Add a page for the cart.",
    "copilot": "Write a test for codes.", "opencode": "Log each order.", "aider": "Add a licence.",
}  # fmt: skip


@contextlib.contextmanager
def crowded(mount, workspace, pause=0.0):
    """Eight actors and seven branches, a database in use, and a step that waits. Yields the address of each view."""
    bad = Story(mount.path, pause).tell(workspace, mount.machine.scratch / "docs")
    mount.sh(f"echo data/ >>.gitignore; git init -qb main; {_COMMIT} Start")
    for name in ("cart", "logging", "licence-check"):
        workspace.fork(name)
    with workspace.step("Bash", command="git commit -m Cart", actor="claude", prompt="Commit a cart.") as commit:
        mount.sh(f"echo 'CART = []' >shop/cart.py; echo 1 >node_modules/new.js; {_COMMIT} Cart")
    for turn in range(2):
        for actor, prompt in _PROMPTS.items():
            with workspace.step("Write", {"file_path": f"{actor}-{turn}.md"}, actor=actor, prompt=prompt) as last:
                (mount / f"{actor}-{turn}.md").write_text(f"# {prompt}\n")
    workspace.undo(workspace.revert(last.number).version)
    script = "rm -r tests; echo '# Old shop' >README.md; echo 'TAX = 1' >shop/prices.py"
    mount.run("run", "--branch", "cleanup", "--actor", "codex", "--", "sh", "-c", script)
    mount.run("run", "--branch", "cart", "--", "sh", "-c", f"echo 1 >basket.py; {_COMMIT} Basket")
    mount.sh("echo 'CART = {}' >shop/cart.py")
    mount.sh("echo '# By hand.' >>README.md; rm -r tests; mkdir -p data; touch .README.md.swp; rm .README.md.swp")
    workspace.fork("fresh")
    asking = [*PGFS, "-C", mount.path, "run", "--actor", "claude", "--", "git", "push", "--force"]
    prices, (first, committed) = "path=/shop/prices.py", workspace.steps(bad, commit.number)
    with running(STORES["sqlite-wal"], mount.path), subprocess.Popen(asking, env=mount.machine.environment) as waiting:
        try:
            wait_until(workspace.approvals)
            yield {
                "timeline": "/", "actor": "/?actor=claude", "task": f"/task?number={committed.task}",
                "step": f"/step?number={bad}", "revert": f"/revert?task={first.task}",
                "diff": "/diff?from=before-discounts", "diff-split": "/diff?from=before-discounts&layout=split",
                "files": "/files?at=discounts", "file": f"/files?{prices}", "image": "/files?path=/static/logo.png",
                "versions": f"/versions?{prices}", "blame": f"/blame?{prices}", "deleted": "/deleted",
                "search": "/search?q=s", "branches": "/branches", "review-choice": "/review",
                "review": "/review?source=cleanup", "approvals": "/approvals", "storage": "/storage",
                "storage-steps": "/storage?by=step", "savepoint": "/savepoint", "fork": "/fork",
                "rollback": "/rollback?to=discounts&programs=stop", "in-the-way": "/rollback?to=discounts",
                "conflict": "/merge?source=cleanup&ours=/README.md", "merge": "/merge?source=cart",
                "revert-conflict": f"/revert?step={commit.number}",
                "error": "/step?number=999", "empty": "/?branch=fresh", "undo": "/undo",
            }  # fmt: skip
        finally:
            waiting.terminate()


def photograph(console, views, directory):
    with chromium() as browser:
        for look, size, suffix in (("light", LAPTOP, ""), ("dark", LAPTOP, "-dark"), ("light", _PHONE, "-narrow")):
            page = browser.new_page(viewport=size, color_scheme=look)
            page.goto(console.url)
            for name, target in views.items():
                if not suffix or name in ("timeline", "diff-split", "conflict", "review"):
                    visit(page, console, target)
                    page.wait_for_selector("#connection:not(:empty)")
                    page.screenshot(path=directory / f"{name}{suffix}.png")
            page.close()


def main(directory, scratch):
    machine = Machine(scratch / "home", scratch)
    os.environ["PGFS_HOME"] = str(machine.home)
    os.environ.pop("PGFS_DSN", None)
    try:
        mount = machine.mount("shop")
        with (
            pgfs.open(mount) as workspace,
            crowded(mount, workspace, pause=0.2) as views,
            appending(mount / "dev.log"),
            Console(machine, "-C", mount.path) as console,
        ):
            photograph(console, views, directory)
    finally:
        machine.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        os.chmod(made, 0o755)
        main(Path(sys.argv[1]), Path(made).resolve())
