"""Takes a picture of each view, to be looked at: python -m tests.console.screenshots DIR"""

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

_SIZE, _PHONE = {"width": 1280, "height": 860}, {"width": 420, "height": 860}


def views(bad):
    prices = "path=/shop/prices.py"
    return {
        "timeline": "/", "step": f"/step?number={bad}", "revert": f"/revert?step={bad}",
        "diff": "/diff?from=before-discounts", "diff-split": "/diff?from=before-discounts&layout=split",
        "files": "/files?at=discounts", "file": f"/files?{prices}", "image": "/files?path=/static/logo.png",
        "versions": f"/versions?{prices}", "blame": f"/blame?{prices}", "deleted": "/deleted", "branches": "/branches",
        "review-choice": "/review", "review": "/review?source=cleanup", "approvals": "/approvals",
        "storage": "/storage", "storage-actors": "/storage?by=actor", "savepoint": "/savepoint", "fork": "/fork",
        "rollback": "/rollback?to=discounts&programs=stop",
        "conflict": "/merge?source=cleanup", "error": "/step?number=999",
        "empty": "/?branch=fresh", "undo": "/undo", "in-the-way": "/rollback?to=discounts",
    }  # fmt: skip


def photograph(console, bad, directory):
    with chromium() as browser:
        for look, size, suffix in (("light", _SIZE, ""), ("dark", _SIZE, "-dark"), ("light", _PHONE, "-narrow")):
            page = browser.new_page(viewport=size, color_scheme=look)
            page.goto(console.url)
            for name, target in views(bad).items():
                if not suffix or name in ("timeline", "diff-split", "file", "review", "storage"):
                    visit(page, console, target)
                    page.wait_for_selector("#connection:not(:empty)")
                    page.screenshot(path=directory / f"{name}{suffix}.png")


def main(directory, scratch):
    machine = Machine(scratch / "home", scratch)
    os.environ["PGFS_HOME"] = str(machine.home)
    os.environ.pop("PGFS_DSN", None)
    try:
        mount = machine.mount("shop")
        with pgfs.open(mount) as workspace:
            bad = Story(mount.path, pause=0.6).tell(workspace, scratch / "docs")
            workspace.fork("fresh")
            script = "rm -r tests; echo '# Old shop' >README.md"
            mount.run("run", "--branch", "cleanup", "--actor", "codex", "--", "sh", "-c", script)
            asking = [*PGFS, "-C", mount.path, "run", "--actor", "claude", "--", "git", "push", "--force"]
            mount.sh("echo '# By hand.' >>README.md; rm -r tests; mkdir -p data")
            with (
                appending(mount / "dev.log"),
                running(STORES["sqlite-wal"], mount.path),
                subprocess.Popen(asking, env=machine.environment) as waiting,
                Console(machine, "-C", mount.path) as ui,
            ):
                try:
                    wait_until(workspace.approvals)
                    photograph(ui, bad, directory)
                finally:
                    waiting.terminate()
    finally:
        machine.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        os.chmod(made, 0o755)
        main(Path(sys.argv[1]), Path(made).resolve())
