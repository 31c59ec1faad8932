"""The API that programs import."""

import asyncio
import contextlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import pgfs
import pgfs.aio
from tests.support.pairs import files

DOCS = Path(__file__).parents[2] / "docs"


def public(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


def test_all_is_documented_and_has_an_async_twin():
    functions = {name for name in pgfs.__all__ if inspect.isfunction(getattr(pgfs, name))}
    assert set(pgfs.aio.__all__) == functions | {"TreeEditor", "Workspace"}
    assert public(pgfs.aio.Workspace) == public(pgfs.Workspace) - {"close"}
    documented = set(re.findall(r"`(\w+)[(`]", (DOCS / "reference/python.md").read_text()))
    assert (functions | public(pgfs.Workspace)) - documented == set()
    methods = [getattr(pgfs.Workspace, name) for name in public(pgfs.Workspace)]
    assert [f for f in [*methods, *(getattr(pgfs, name) for name in functions)] if not f.__doc__] == []


TYPED_PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

import pgfs
import pgfs.aio

def blocking(workspace: pgfs.Workspace) -> None:
    assert_type(workspace.savepoint("a", processes=True), pgfs.Savepoint)
    assert_type(pgfs.Workspace.read(workspace, "now", "a"), bytes)
    assert_type(workspace.log(limit=1), Iterator[pgfs.LogEntry])
    workspace.savepoint(no_such_option=1)  # type: ignore[call-arg]

async def asynchronous(workspace: pgfs.aio.Workspace) -> None:
    assert_type(await workspace.savepoint("a", processes=True), pgfs.Savepoint)
    assert_type(await pgfs.aio.Workspace.read(workspace, "now", "a"), bytes)
    assert_type(workspace.log(limit=1), AsyncIterator[pgfs.LogEntry])
    await workspace.rollback(1)  # type: ignore[arg-type]
"""


def test_a_type_checker_sees_the_signatures_of_both_classes(tmp_path):
    """With --strict, an ignore comment that is not needed is an error too."""
    (program := tmp_path / "program.py").write_text(TYPED_PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", program]
    done = subprocess.run(command, cwd=DOCS.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_workspace_outlasts_its_mounts(mount, api):
    with pgfs.open(name=mount.workspace) as workspace:
        (mount / "f").write_text("one")
        workspace.savepoint("mounted")
        mount.unmount()
        assert [change.path for change in workspace.restore("68719476736", "f").changes] == ["/f"]
        mount.mount()
        assert not (mount / "f").exists()
        workspace.rollback("mounted")
        assert (mount / "f").read_text() == "one"


async def test_a_cancelled_block_is_taken_back_and_the_feed_shows_it(mount, api):
    async with pgfs.aio.open(mount) as workspace:
        start = await workspace.version()
        with trio.CancelScope() as scope:
            async with workspace.atomic():
                (mount / "f").write_text("half done")
                scope.cancel()
                await trio.sleep_forever()
        assert not (mount / "f").exists()
        with pytest.raises(pgfs.PgfsError, match="nothing at /f"):
            await workspace.read("now", "f")

        kinds = []
        with trio.CancelScope() as scope:
            async with contextlib.aclosing(workspace.follow(since=start)) as feed:
                async for entry in feed:
                    kinds.append(entry.kind)
                    if entry.kind == "revert":
                        scope.cancel()
        assert (kinds[0], kinds[-1]) == ("create", "revert")


def test_a_call_that_asyncio_cancels_does_not_land_after_its_block(mount, api):
    async def attempt(workspace):
        async with workspace.atomic():
            await workspace.run(["sh", "-c", "touch begun; sleep 0.5; touch late"])

    async def main():
        async with pgfs.aio.open(mount) as workspace:
            task = asyncio.create_task(attempt(workspace))
            while not (mount / "begun").exists():
                await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            return [entry.path async for entry in workspace.log(kinds=["create"])]

    assert "/late" in asyncio.run(main())
    assert files(mount) == {}
