"""Finds the command that frees the most space on the private server's disk for the least loss of history.

It tries dry runs of gc. The advice is the mildest command that frees at least half of what the harshest would.
"""

import contextlib
import re
import shlex
import time
from bisect import bisect_left
from collections import Counter
from pathlib import PurePosixPath

import msgspec
from msgspec.structs import replace

from pgfs.api.admin import garbage_collection
from pgfs.api.branches import deletion
from pgfs.api.connection import ServerConnection
from pgfs.api.handle import WorkspaceHandle, find
from pgfs.config import MIB
from pgfs.errors import PgfsError, UsageError
from pgfs.history import usage
from pgfs.model.disk_usage import Advice
from pgfs.model.retention import DAY
from pgfs.store import local_files, vacuum
from pgfs.store.log import operations
from pgfs.store.private_server.disk_space import HomeDisk
from pgfs.store.private_server.server import PrivateServer
from pgfs.util import durations
from pgfs.util.sizes import spell

_KEEPS = ("30d", "7d", "1d", "1h")
_NO_LOSS = "losing nothing that the retention keeps"
_SPECIAL = re.compile(r"([*?\[\\{]| $)")
_WORKSPACES, _DEPTH, _PATHS = 3, 6, 2000
_BYTES_PER_ROW = 300
_WORTH_BYTES = 8 * MIB


def advise(connection: ServerConnection, database_bytes: int) -> Advice:
    call, database = connection.call, connection.database
    packed, unused = call(vacuum.in_buckets(database)), call(vacuum.unused_bytes(database))
    rows = call(usage.of_workspaces(database, None)).rows
    sizes = {row.name: row.frees - packed.get(row.name, 0) for row in rows if row.name}
    names = sorted(sizes, key=sizes.__getitem__, reverse=True)
    deleted = {each.full_name for each in deletion.deleted_workspaces(connection)}
    living = [name for name in names if name not in deleted][:_WORKSPACES]
    options = [
        Advice(command=_gc(name, "0s"), frees=sizes[name] + unused, loss="erasing a workspace that you have deleted")
        for name in names
        if name in deleted
    ]
    largest = f"The largest workspace is {names[0]}, with {spell(sizes[names[0]])}." if names else None
    for name in living:
        if all(option.frees < sizes[name] + unused for option in options):
            with contextlib.suppress(PgfsError):
                history = _WorkspaceAdviser(WorkspaceHandle(connection, find(connection, name)), sizes[name], unused)
                options.append(history.advice())
                largest = history.describe() if name == names[0] else largest
    most = max([0, *(option.frees for option in options)])
    if most > max(_WORTH_BYTES, database_bytes // 50):
        options.sort(key=lambda option: option.loss != _NO_LOSS)
        return replace(next(option for option in options if 2 * option.frees >= most), largest=largest)
    if not living or sizes[living[0]] < _WORTH_BYTES:
        return Advice()
    hint = "delete other files on that disk; or delete files, savepoints or branches, and erase the history: "
    return Advice(largest=largest, hint=hint + _gc(living[0], "0s"))


class _WorkspaceAdviser:
    def __init__(self, workspace: WorkspaceHandle, stored: int, unused: int) -> None:
        """`unused` is the free space inside the tables, which any gc returns to the disk."""
        self._workspace, self._name, self._stored, self._unused = workspace, workspace.branch.workspace, stored, unused
        call, database = workspace.connection.call, workspace.connection.database
        report = call(usage.within(database, workspace.branch, "path", "/", _DEPTH, _PATHS))
        self._below, self._unnamed = Counter[str](), report.unused
        for row in report.rows:
            place = PurePosixPath(row.name or "/")
            size = (row.history or 0) + (row.metadata or 0) if row.history else 0
            self._below.update(dict.fromkeys(map(str, (place, *place.parents)), size))
        self._size = self._below["/"] + report.omitted
        most = [path for path, size in self._below.items() if size and 3 * size >= 2 * self._size]
        self._path = max(most, key=len, default="/")
        self._age = call(operations.age_of_log(database, workspace.branch.workspace_id))
        self._tried: dict[tuple[str | None, ...], int] = {}

    def describe(self) -> str:
        history = min(self._size, self._stored)
        detail = "" if self._path == "/" else f", mostly of {self._path}"
        return f"Workspace {self._name} has {spell(self._stored)}, and {spell(history)} of that is history{detail}."

    def advice(self) -> Advice:
        """Aims to free half of the history or, if savepoints and branches keep too much, half of what gc can free."""
        goal = (self._size + self._unnamed + self._unused) // 2
        return self._mildest(goal) or self._mildest(self._frees("0s") // 2) or self._option("0s")

    def _mildest(self, goal: int) -> Advice | None:
        plain = self._frees(None) if self._age > DAY else self._unused + self._unnamed
        if plain >= goal:
            return Advice(command=_gc(self._name), frees=plain, loss=_NO_LOSS)
        keeps = [keep for keep in _KEEPS if durations.seconds(keep) < self._age]
        keep = [*keeps, "0s"][bisect_left(keeps, True, key=lambda keep: self._frees(keep) >= goal)]
        with contextlib.suppress(UsageError):  # not every name can be a glob
            if self._path != "/" and self._frees(keep, glob := _SPECIAL.sub(r"\\\1", self._path)) >= goal:
                return self._option(keep, glob)
        return self._option(keep) if self._frees(keep) >= goal else None

    def _option(self, keep: str, *globs: str) -> Advice:
        what = f"the old versions of {self._path}" if globs else f"the history of {self._name}"
        loss = f"erasing {what}" + ("" if keep == "0s" else f" from over {keep} ago")
        return Advice(command=_gc(self._name, keep, *globs), frees=self._frees(keep, *globs), loss=loss)

    def _frees(self, keep: str | None, *globs: str) -> int:
        if (keep, *globs) not in self._tried:
            report = garbage_collection.gc(self._workspace, keep=keep, paths=globs, dry_run=True)
            self._tried[keep, *globs] = self._unused + min(report.bytes + report.rows * _BYTES_PER_ROW, self._stored)
        return self._tried[keep, *globs]


def _gc(workspace: str, keep: str | None = None, *globs: str) -> str:
    options = [*(["--keep", keep] if keep else []), *(word for glob in globs for word in ("--path", glob))]
    return shlex.join(["pgfs", "-w", workspace, "gc", *options])


def _main() -> None:
    disk, began, advice = HomeDisk(), time.monotonic(), Advice(hint="pgfs doctor")
    size = disk.database_bytes()
    try:
        with ServerConnection(PrivateServer().dsn()) as connection:  # by DSN, so a stopped server stays stopped
            advice = advise(connection, size)
    finally:
        advice = replace(advice, database=size, seconds=time.monotonic() - began)
        local_files.replace(disk.advice, msgspec.json.encode(advice))


if __name__ == "__main__":
    _main()
