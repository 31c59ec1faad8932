"""The steps by which a daemon takes over from the last one. mount/lifecycle.py calls them in order."""

import fcntl
import os
import signal
from functools import partial
from uuid import UUID

import msgspec
import trio

from pgfs import processes
from pgfs.daemon.live import procfs
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.errors import PgfsError
from pgfs.fuse import raw_requests
from pgfs.fuse.notifier import Notifier
from pgfs.model.branches import Branch
from pgfs.processes import Birth
from pgfs.store.log import writers
from pgfs.vfs import recovery_log
from pgfs.vfs.recovery_log import Recovered, RecoveryLog, RecoveryTable

CONNECTION, RECOVERY_LOG, SPOOL = "connection", "recovery log", "spool "
"""Names of descriptors that the holder keeps.

For a spool it keeps the owner's lock, with the writer's id in the name.
"""


class Facts(msgspec.Struct):
    """What the next daemon must know about the mount as a whole. It is a row of the recovery log."""

    device: int = 0
    drops_absences: bool = False
    daemon: Birth | None = None
    notifier: Birth | None = None
    writer: UUID | None = None
    is_spool_too_long: bool = False
    """The writer's spool has operations after the recovery log's head, which were never acknowledged."""
    last_purge: int | None = None
    last_rescue: str | None = None
    settled: int | None = None


class MountFacts:
    def __init__(self, recovery: RecoveryLog) -> None:
        self._recovery = recovery
        self._table: RecoveryTable[Facts] = recovery.table("mount", Facts)
        self.now = self._table.setdefault(0, Facts())

    def note(self, **facts: object) -> None:
        """Changes facts in memory. The recovery log gets them with its next record, or at save()."""
        if (changed := msgspec.structs.replace(self.now, **facts)) != self.now:
            self.now = changed
            self._table.put(0, changed)

    def save(self, **facts: object) -> None:
        self.note(**facts)
        self._recovery.save()


def recovered(holder: HolderClient) -> Recovered:
    """Reads the last daemon's recovery log. For a mount's first daemon the result is empty."""
    if CONNECTION not in holder.inherited:
        return Recovered(0, 0, {}, False)
    is_unanswered = partial(raw_requests.is_unanswered, holder.inherited[CONNECTION])
    return recovery_log.recover(holder.inherited[RECOVERY_LOG], is_unanswered)


def connection(holder: HolderClient, facts: MountFacts) -> int | None:
    """The inherited connection to the kernel, or None for a first daemon.

    The kernel resends the requests that the last daemon left unanswered. If it is too old for that, they fail.
    """
    inherited, last = holder.inherited.get(CONNECTION), facts.now.daemon
    # While a thread hangs in the mount, the dead daemon keeps its spool locked.
    if inherited is not None and last and procfs.has_threads(last):
        raw_requests.fail_requests_of(inherited, last[1])
    facts.save(daemon=processes.birth_of(os.getpid()))
    if inherited is None:
        return None
    if raw_requests.is_unmounted(inherited) or raw_requests.resend(inherited):
        return os.dup(inherited)
    try:
        clone = raw_requests.clone(inherited)
    except OSError as error:
        raise PgfsError(f"Cannot open /dev/fuse: {error.strerror}.", "pgfs doctor") from None
    holder.keep(CONNECTION, clone)
    return clone


async def release_spools(holder: HolderClient, branch: Branch, facts: MountFacts, head: int) -> None:
    """Unlocks the last daemon's spools, so that they count as a dead writer's, which anyone may commit."""
    if (writer := facts.now.writer) and facts.now.is_spool_too_long:
        await trio.to_thread.run_sync(writers.withdraw, branch, writer, head, abandon_on_cancel=True)
        facts.save(is_spool_too_long=False)
    for name, lock in list(holder.inherited.items()):
        if name.startswith(SPOOL):
            fcntl.flock(lock, fcntl.LOCK_UN)
            holder.drop(name)


async def end_notifier(birth: Birth, notifier: Notifier, task_status: trio.TaskStatus[None]) -> None:
    """Kills the last daemon's notifier. Start this before serving the kernel.

    A notifier makes calls such as `unlink` only to raise events. They must not be applied, so its pid stays registered
    until it is gone.
    """
    async with notifier.turn:
        if processes.is_alive(birth):
            notifier.on_pid(birth[1])
        task_status.started()
        processes.send_signal(birth, signal.SIGKILL)
        while procfs.has_threads(birth):  # it is not this process's child
            await trio.sleep(0.01)
        notifier.on_pid(None)
