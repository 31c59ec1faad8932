"""All that one mount holds in memory. Every change by a program goes through MountState.record()."""

import errno
import itertools
from collections.abc import Callable

from pgfs.config import MIB, Limits
from pgfs.model.limits import LAYER
from pgfs.model.operations import Change, Kind, Operation
from pgfs.model.progress import Progress
from pgfs.vfs.block_cache import BlockCache
from pgfs.vfs.callers import Callers
from pgfs.vfs.database_files import TOP as DATABASES
from pgfs.vfs.database_files import DatabaseFiles
from pgfs.vfs.fsync_errors import FsyncErrors
from pgfs.vfs.gate import Gate, refusal
from pgfs.vfs.guard import Guard
from pgfs.vfs.handles import Handle
from pgfs.vfs.inode_numbers import InodeNumbers
from pgfs.vfs.inode_table import InodeTable, NodeNumbers
from pgfs.vfs.loader import Loader
from pgfs.vfs.queue import Queue
from pgfs.vfs.quota import QuotaAllowance
from pgfs.vfs.read_guard import ReadGuard
from pgfs.vfs.reads import ReadLog
from pgfs.vfs.recovery_log import RecoveryLog, RecoveryTable
from pgfs.vfs.staleness import Staleness
from pgfs.vfs.tree_cache import TreeCache

_LAYER = LAYER.encode()
_ADDING_DATA = frozenset({"create", "mkdir", "mknod", "symlink", "link", "write", "setxattr"})
_OUTDATED_BY_KERNEL = frozenset({"write", "truncate", "chmod", "chown", "utimes"})


class MountState:
    """The caches, the queue and the open files. The caches always show the queue's head, committed or not."""

    def __init__(
        self,
        gate: Gate,
        queue: Queue,
        loader: Loader,
        numbers: InodeNumbers,
        callers: Callers,
        limits: Limits,
        recovery: RecoveryLog,
    ) -> None:
        self.gate = gate
        self.queue = queue
        self.loader = loader
        self.numbers = numbers
        self.recovery = recovery
        self.known = InodeTable(loader, 2 * limits.cache_inodes, recovery)
        self.nodes = NodeNumbers(recovery)
        self.tree = TreeCache(loader, self.known, limits.cache_inodes)
        self.content = BlockCache(loader, self.known, limits.cache_mib * MIB)
        self.callers = callers
        self.reads = ReadLog(callers, self.known, recovery)
        self.guard = Guard()
        self.read_guard = ReadGuard(self.guard, callers, self.known, self.tree, loader, queue)
        self.database_files = DatabaseFiles(callers, recovery)
        self.allowance: QuotaAllowance | None = None
        """Only under a quota."""
        self.handles: RecoveryTable[Handle] = recovery.table("files", Handle)
        self.directory_handles: RecoveryTable[tuple[int, int]] = recovery.table("directories", tuple[int, int])
        """The directory of each, and the thread that opened it."""
        self.stale = Staleness(self.known, queue.lease, recovery)
        self.fsync_errors = FsyncErrors(recovery)
        in_use = (0, *self.handles, *self.directory_handles, *self.stale.handles, *self.fsync_errors.handles)
        self.handle_numbers = itertools.count(max(in_use) + 1)
        self.swapped_databases: RecoveryTable[bytes] = recovery.table("swapped databases", bytes)
        """For each handle whose database was swapped under it, the path of that database."""
        self.fenced: set[int] = set()
        """The pids of services that were killed for a swap, and whose requests may still be waiting."""
        self.on_displaced: Callable[[int], None] = lambda _: None
        """Called when an append went to another offset than the kernel used, so its cached pages are wrong."""
        self.outdate: Callable[[int], None] = lambda _: None
        """Makes the kernel distrust an inode's attributes, also those in replies that it has yet to read.

        After some changes the kernel drops only the attributes that it has. An older reply could then stay cached.
        """

    def record(self, operation: Operation, is_owed: bool = False) -> None:
        """Queues the operation and then applies it. Nothing may fail after the first of the two.

        `is_owed` marks the second half of a request. It is never refused or made to wait, as the first half is done.
        """
        kind = operation.kind
        if self.guard.is_alert and not is_owed:
            self.guard.admit(operation)
        if operation.old_path or operation.path.startswith(_LAYER):
            self.database_files.admit(operation)
        if self.fenced and operation.caller.pid in self.fenced and not is_owed and kind not in ("close", "flush"):
            raise refusal(errno.EIO)
        if self.swapped_databases and kind not in ("close", "flush"):
            self._require_current_database(operation)
        if kind in ("unlink", "rename"):  # or an open file's writes would never become a version
            losing_name = operation.inode if kind == "unlink" else operation.replaced
            for handle in self.handles.values():
                if handle.inode == losing_name:
                    self.finish_version(handle, "flush")
        if self.allowance and kind in _ADDING_DATA and not (is_owed or self.database_files.is_vital(operation)):
            self.queue.require_writable()
            self.allowance.require()
        self.queue.append(operation, kind in _ADDING_DATA, is_owed)
        if self.allowance:
            self.allowance.spend(operation)
        self.tree.apply(operation)
        self.content.apply(operation)
        if kind == "unlink":
            if not operation.path.startswith(DATABASES):
                self.guard.count_deletion(operation)
        elif operation.entries:
            self.read_guard.note(operation)
            if operation.old_path:
                self.reads.forget_paths()
        if kind not in _OUTDATED_BY_KERNEL:
            for inode, _ in operation.states:
                if inode in self.known.by_inode:
                    self.outdate(inode)

    def _require_current_database(self, operation: Operation) -> None:
        """A program that still has the old database open would leave its journal beside the restored one."""
        for number, database in self.swapped_databases.items():
            handle = self.handles[number]
            is_part = operation.path == database or operation.path.startswith(
                (database + b"-", database + b".wal", (database or b"/") + b"/")
            )
            if is_part and handle.can_write and handle.caller.pid == operation.caller.pid:
                raise refusal(errno.EIO)

    def finish_version(self, handle: Handle, kind: Kind) -> None:
        """Logs that what was written through the handle is now a version of the file."""
        if handle.written and not self.queue.progress.rescue_branch:
            attributes, path = self.tree.attributes(handle.inode), self.known.path(handle.inode)
            change: Change | None = None if attributes.nlink == 0 else "created" if handle.created else "modified"
            self.record(Operation(kind, handle.caller, handle.inode, path, attributes, change=change))
            handle.written = handle.created = False
            self.handles.touch(handle.number)

    def note_progress(self, progress: Progress) -> None:
        if not progress.problem:
            self.gate.note_progress()
        self.queue.note(progress)
        self.tree.trim()
        self.content.trim()
