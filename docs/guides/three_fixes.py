"""Tries three fixes in three forks at once, under a supervisor, and merges the one whose tests pass.

Run it with: python docs/guides/three_fixes.py
"""

import asyncio
import shlex
import sys
import tempfile
import uuid
from pathlib import Path
from subprocess import DEVNULL

import pgfs
import pgfs.aio

CODE = """\
def is_leap(year):
    return year % 4 == 0
"""
TESTS = """\
import unittest
from leap import is_leap

class Leap(unittest.TestCase):
    def test_years(self):
        self.assertEqual([year for year in (1900, 2000, 2023, 2024) if is_leap(year)], [2000, 2024])
"""
# What three agents might come up with: each is a list of commands.
FIXES = {
    "no-centuries": ["sed -i 's/== 0/== 0 and year % 100 != 0/' leap.py"],
    "gregorian": ["sed -i 's/== 0/== 0 and (year % 100 != 0 or year % 400 == 0)/' leap.py"],
    "shortcut": ["sed -i 's/% 4/% 400/' leap.py", "rm test_leap.py"],
}


def judge(step: pgfs.Step) -> str | None:
    """Every step waits for this. A reason refuses it."""
    return "the tests must stay as they are" if "test_leap.py" in (step.command or "") else None


async def watch(workspace: pgfs.aio.Workspace, ended: asyncio.Queue[int]) -> None:
    async for step in workspace.follow_steps(after=0, all_branches=True):
        print(f"step {step.step} on {step.branch}: {step.status}: {step.command}")
        if step.ended_at:
            ended.put_nowait(step.step)


async def attempt(workspace: pgfs.aio.Workspace, name: str) -> bool:
    """Returns whether the tests pass after this fix."""
    await workspace.fork(name)
    for command in FIXES[name]:
        try:
            await workspace.run(shlex.split(command), branch=name, actor=f"agent-{name}")
        except pgfs.RefusedError as refusal:
            print(f"{name}: {refusal.cause}")
    tests = await workspace.run([sys.executable, "-B", "-m", "unittest"], branch=name, actor="tester", stderr=DEVNULL)
    print(f"{name}: the tests {'fail' if tests.exit_status else 'pass'}")
    return tests.exit_status == 0


async def repair(project: Path) -> None:
    (project / "leap.py").write_text(CODE)
    (project / "test_leap.py").write_text(TESTS)
    ended: asyncio.Queue[int] = asyncio.Queue()
    async with pgfs.aio.open(project) as workspace:
        async with workspace.supervise(judge, all_branches=True), asyncio.TaskGroup() as tasks:
            feed = tasks.create_task(watch(workspace, ended))
            attempts = {name: tasks.create_task(attempt(workspace, name)) for name in FIXES}
            winners = [name for name, passes in attempts.items() if await passes]
            for _ in range(sum(len(commands) + 1 for commands in FIXES.values())):
                await ended.get()  # the feed is a moment behind
            feed.cancel()
        if not winners:
            raise RuntimeError("no fix passes the tests")
        await workspace.merge(winners[0])
    print(f"Merged {winners[0]}:\n{(project / 'leap.py').read_text()}", end="")


def clean_up(project: Path, name: str) -> None:
    pgfs.unmount(project)
    with pgfs.open(name=name) as workspace:
        try:
            workspace.delete(now=True)
        except pgfs.RefusedError:
            print(f"An agent may not erase history. A person can, with: pgfs delete workspace {name}")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "project")
        name = pgfs.mount(project, f"three-fixes-{uuid.uuid4().hex[:8]}").workspace
        try:
            asyncio.run(repair(project))
        finally:
            clean_up(project, name)


if __name__ == "__main__":
    main()
