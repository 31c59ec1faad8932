"""The files that are open in this mount: which are databases, locks or logs, and which processes have them."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

import trio

from pgfs import processes
from pgfs.daemon.live import procfs
from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.model.limits import DATABASES, LAYER
from pgfs.model.programs import OpenFile, Program, Reason
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.gate import patiently
from pgfs.vfs.handles import Handle

T = TypeVar("T")

LIBRARY_NAME = re.compile(rb"\.(so(\.\d+)*|node|jar)$")
_HEADER_BYTES = 20
_DATABASE_HEADER = re.compile(rb"SQLite format 3\0|.{8}DUCK|.{16}\xde\xc0\xef\xbe", re.DOTALL)  # the last is LMDB's
_DATABASE_NAME = re.compile(rb"\.(db3?|sqlite3?|duckdb)$")
"""Recognises a database that has no header, since it is still empty or has been overwritten."""
_SIDE_FILE = re.compile(rb"(-wal|-shm|-journal|-lock|\.wal)$")
_DIRECTORY_LOCKS = (b"/LOCK", b"/lock.mdb", b"/WiredTiger.lock")  # LevelDB and RocksDB, LMDB, MongoDB
_POSTGRESQL = (b"PG_VERSION", b"postmaster.pid")
_SCAN_SECONDS = 5

Unit = dict[int, bytes]
"""The open files of one database, or else a single file: each inode with its path."""


class Watches(NamedTuple):
    inodes: set[int]
    """Those that a file watcher watches. If /proc may hide a watcher, all that the kernel knows."""
    by_watcher: list[set[int]]
    """Empty if /proc may hide one."""

    def have_found(self, directory: int, file: int) -> list[bool]:
        """For each known watcher of the directory, whether it watches that file too."""
        return [file in each for each in self.by_watcher if directory in each]


class OpenFiles:
    """Its methods also work while the gate is closed. They wait for the database without a timeout."""

    def __init__(self, filesystem: Filesystem, device: Callable[[], int]) -> None:
        """`device` gives the mount's device number, which is known only once it is mounted."""
        self._state, self._directories, self._device = filesystem.state, filesystem.directories, device

    @property
    def device(self) -> int:
        return self._device()

    def by_inode(self) -> dict[int, list[Handle]]:
        found: dict[int, list[Handle]] = {}
        for handle in self._state.handles.values():
            found.setdefault(handle.inode, []).append(handle)
        return found

    async def listing(self) -> list[OpenFile]:
        """Leaves out running programs and their libraries, which are many and never block a change.

        It also leaves out the development databases, whose servers are stopped for a change.
        """
        found = []
        for handle in [each for each in self._state.handles.values() if not (each.is_cut_off or each.is_executing)]:
            path = await patiently(self._state.known.path, handle.inode)
            if (handle.can_write or not LIBRARY_NAME.search(path)) and not path.startswith(DATABASES.encode()):
                found.append(OpenFile(handle.inode, path, handle.caller, handle.can_write, _is_log(handle, path)))
        return found

    async def guarded(self, files: list[OpenFile], affected: Collection[int]) -> list[tuple[bytes, Unit, Reason]]:
        """The databases and locked files that the affected inodes belong to, each with its path."""
        if not any(file.inode in affected for file in files):
            return []
        locked, handles = await self.locked(), self.by_inode()
        tops = {paths.split(f.path)[0] for f in files if f.inode in locked and f.path.endswith(_DIRECTORY_LOCKS)}
        clusters = {await self._cluster(file) for file in files if file.inode in affected and file.writes}
        units: defaultdict[bytes, Unit] = defaultdict(dict)
        for file in files:
            parent = paths.split(file.path)[0]
            own = parent if parent in tops and (parent or not file.is_log) else _SIDE_FILE.sub(b"", file.path)
            units[next((top for top in paths.upwards(parent) if top in clusters), own)][file.inode] = file.path
        found: list[tuple[bytes, Unit, Reason]] = []
        for key, unit in units.items():
            if not (changing := {inode: path for inode, path in unit.items() if inode in affected}):
                continue
            headers = [await self._is_database(inode, path, handles.get(inode, [])) for inode, path in unit.items()]
            if key in tops or key in clusters or any(headers):
                found.append((key, unit, "database"))
            else:
                held = {
                    i: path
                    for i, path in changing.items()
                    if i in locked and not _is_used_log(handles.get(i, []), path)
                }
                found += [(key, held, "lock")] if held else []
        return found

    async def users(self, affected: Collection[int], with_writers: bool) -> list[tuple[int, Program]]:
        """The programs that use a database or a lock among these inodes.

        `with_writers` adds the programs that write any of the other inodes, except logs.
        """
        files = await self.listing()
        wanted = {
            inode: (min(unit.values(), key=len), reason)
            for _, unit, reason in await self.guarded(files, affected)
            for inode in unit
        }
        for file in files if with_writers else ():
            if file.inode in affected and file.writes and not file.is_log:
                wanted.setdefault(file.inode, (file.path, "writing"))
        return await self.programs_with(wanted)

    async def programs_with(self, wanted: dict[int, tuple[bytes, Reason]]) -> list[tuple[int, Program]]:
        """The programs that have these inodes open. `wanted` has the path and the reason to report for each inode.

        For the reason "writing", readers are left out.
        """
        if not wanted:
            return []
        by_node = {self._state.nodes.node(inode): inode for inode in wanted}
        uses = await scan(lambda: procfs.uses(self.device, by_node))
        holders: list[tuple[int, int | None, bool]] = [(by_node[use.node], use.pid, use.writes) for use in uses or ()]
        for handle in (each for each in self._state.handles.values() if each.inode in wanted):
            # A handle outlives its close for a moment, so its opener counts only if /proc cannot be asked.
            pid = processes.pid_of(handle.thread) if handle.thread else None
            is_hidden = uses is None or wanted[handle.inode][0].startswith(LAYER.encode() + b"/")
            if not handle.thread or (pid and (is_hidden or not procfs.may_inspect(pid))):
                holders.append((handle.inode, pid, handle.can_write))
        counted = {(inode, pid) for inode, pid, writes in holders if writes or wanted[inode][1] != "writing"}

        def described(with_commands: bool) -> list[tuple[int, Program]]:
            return [(inode, _program(pid, *wanted[inode], with_commands)) for inode, pid in counted]

        return await scan(lambda: described(True)) or described(False)

    async def locked(self) -> set[int]:
        return {self._state.nodes.inode(node) for node in await scan(lambda: procfs.locked(self.device)) or ()}

    async def watches(self) -> Watches:
        listers = list(self._directories.listers)

        def look() -> list[set[int]] | None:
            is_blind = 0 in listers or (os.geteuid() and not all(map(procfs.may_inspect, listers)))
            return None if is_blind else procfs.watches(self.device)

        if (found := await scan(look)) is None:
            return Watches(set(self._state.known.by_inode), [])
        by_watcher = [set(map(self._state.nodes.inode, nodes)) for nodes in found]
        return Watches(set().union(*by_watcher), by_watcher)

    def read(self, inode: int, most: int | None = None) -> bytes:
        attributes = self._state.tree.attributes(inode)
        end = min(most or attributes.size, attributes.size)
        return bytes(self._state.content.read(inode, attributes, 0, end)) if end else b""

    async def _cluster(self, file: OpenFile) -> bytes | None:
        """The data directory of the running PostgreSQL that the file belongs to. PostgreSQL takes no file locks."""
        directory = file.inode
        with contextlib.suppress(OSError, PgfsError):
            for path in list(paths.upwards(file.path))[1:-1]:
                directory = (await patiently(self._state.known.place, directory))[0]
                listing = await patiently(self._state.tree.listing, directory)
                if all(name in listing for name in _POSTGRESQL):
                    return path
        return None

    async def _is_database(self, inode: int, path: bytes, handles: list[Handle]) -> bool:
        if _DATABASE_NAME.search(path) and any(handle.can_dirty_pages for handle in handles):
            return True
        with contextlib.suppress(OSError, PgfsError):  # purged or damaged, which must not stop a rollback
            return bool(_DATABASE_HEADER.match(await patiently(self.read, inode, _HEADER_BYTES)))
        return False


async def scan(work: Callable[[], T]) -> T | None:
    """Reads /proc in a thread. None if that takes too long: reading a process's memory can wait for this very mount."""
    with trio.move_on_after(_SCAN_SECONDS):
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True)
    return None


def _is_log(handle: Handle, path: bytes) -> bool:
    """`server > dev.log` appends too, though its flags do not say so."""
    appends = handle.flags & os.O_APPEND or (not handle.can_dirty_pages and paths.looks_like_log(paths.spelled(path)))
    return handle.can_write and bool(appends)


def _is_used_log(handles: list[Handle], path: bytes) -> bool:
    """A lock file is often opened for appending too, but nothing is appended to it."""
    writers = [handle for handle in handles if handle.can_write]
    is_used = paths.looks_like_log(paths.spelled(path)) or any(handle.has_appended for handle in writers)
    return bool(writers and is_used) and all(_is_log(handle, path) for handle in writers)


def _program(pid: int | None, path: bytes, reason: Reason, with_command: bool) -> Program:
    process = processes.find(pid) if pid else None
    # PostgreSQL's files are open in its workers, and it would start those again.
    while process and process.name == b"postgres" and (up := processes.find(process.parent)) and up.name == b"postgres":
        process = up
    if not process:
        return Program(pid, None, "", paths.spelled(path), reason)
    words = " ".join(processes.arguments(process.pid)).split() if with_command else []
    return Program(
        process.pid, paths.as_text(process.name), paths.storable(" ".join(words)), paths.spelled(path), reason
    )
