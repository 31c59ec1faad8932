"""Completes a name or a ref for the shell. It only reads, so it neither starts nor migrates a server."""

import asyncio
from typing import get_args

from pgfs.api import discovery
from pgfs.api.connection import chosen_dsn
from pgfs.daemon.control.client import Daemon
from pgfs.model.limits import LAYER
from pgfs.store import completions
from pgfs.store.pg.database import Database
from pgfs.store.private_server.server import PrivateServer

Names = dict[str, str | None]
"""Each completion, with a short description."""

_NUMBERED: dict[str, completions.Kind] = {"step:": "step", "task:": "task"}


def names(kind: str, start: str, directory: str = ".", workspace: str | None = None, dsn: str | None = None) -> Names:
    """`kind` is ref, workspace, former (a path in history), or a completions.Kind. The caller must set a time limit."""
    location = None if dsn and workspace else discovery.locate(discovery.absolute(directory))
    if location and not dsn:
        record = location.record
        daemon = Daemon.reach(record) if record.server else None  # only if a password is needed: it may be stuck
        server = discovery.dsn_of(record, daemon, None)
    else:
        server = chosen_dsn(dsn)
    branch = workspace or (str(location.record.branch) if location else None)
    if (server is None and not PrivateServer().exists()) or (branch is None and kind != "workspace"):
        return {}

    async def look() -> Names:
        database = Database(server or PrivateServer().dsn())
        try:
            if kind == "former":
                return await _paths(database, branch or "", start, None if workspace else location)
            return await _names(database, branch or "", kind, start)
        finally:
            await database.close()

    return asyncio.run(look())


async def _names(database: Database, branch: str, kind: str, start: str) -> Names:
    if kind == "workspace":
        workspace, slash, rest = start.partition("/")
        if not slash:
            return await completions.workspaces(database, start)
        return _after(f"{workspace}/", await completions.in_branch(database, workspace, "branch", rest))
    if kind == "ref":
        other, at, rest = start.partition("@")
        if at:
            return _after(f"{other}@", await _points(database, f"{branch.partition('/')[0]}/{other}", rest))
        return await _points(database, branch, start) | await completions.in_branch(database, branch, "branch", start)
    (listed,) = (each for each in get_args(completions.Kind) if each == kind)
    return await completions.in_branch(database, branch, listed, start)


async def _paths(database: Database, branch: str, start: str, location: discovery.Location | None) -> Names:
    """Completes up to the next slash, as a shell does. It skips names with escaped bytes, which cannot be typed."""
    folder, slash, begun = start.rpartition("/")
    above = (location.inside if location else discovery.tree_path)(folder + slash).rstrip("/")
    found = await completions.paths(database, branch, f"{above}/{begun}")
    rests = (rest for rest in found if "\\" not in rest and (begun or not rest.startswith(".")))
    return {start + rest: None for rest in rests if not f"{above}/{begun}{rest}".startswith(LAYER)}


async def _points(database: Database, branch: str, start: str) -> Names:
    """Savepoints, "now", steps and tasks. Steps and tasks are many, so they are offered after two letters."""
    found = await completions.in_branch(database, branch, "savepoint", start)
    if "now".startswith(start):
        found["now"] = None
    for prefix, kind in _NUMBERED.items():
        if len(start) > 1 and prefix.startswith(start[: len(prefix)]):
            found |= _after(prefix, await completions.in_branch(database, branch, kind, start[len(prefix) :]))
    return found


def _after(prefix: str, found: Names) -> Names:
    return {prefix + name: about for name, about in found.items()}
