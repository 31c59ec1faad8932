"""What a daemon does about the one that served the mount before it. docs/internals/architecture.md gives the order."""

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
"""Names of descriptors that the holder keeps. A spool's is its owner's lock, with its writer's id in the name."""


class Facts(msgspec.Struct):
    """Of the mount as a whole, for its next daemon."""

    device: int = 0
    drops_absences: bool = False
    daemon: Birth | None = None
    notifier: Birth | None = None
    writer: UUID | None = None
    is_spool_too_long: bool = False
    """What follows the recovery log's head in that writer's spool was never acknowledged."""
    last_purge: int | None = None
    last_rescue: str | None = None
    settled: int | None = None


class MountFacts:
    def __init__(self, recovery: RecoveryLog) -> None:
        self._recovery = recovery
        self._table: RecoveryTable[Facts] = recovery.table("mount", Facts)
        self.now = self._table.setdefault(0, Facts())

    def note(self, **facts: object) -> None:
        """They are saved with the next change, or by save()."""
        if (changed := msgspec.structs.replace(self.now, **facts)) != self.now:
            self.now = changed
            self._table.put(0, changed)

    def save(self, **facts: object) -> None:
        self.note(**facts)
        self._recovery.save()


def recovered(holder: HolderClient) -> Recovered:
    """Empty for a mount's first daemon."""
    if CONNECTION not in holder.inherited:
        return Recovered(0, 0, {}, False)
    is_unanswered = partial(raw_requests.is_unanswered, holder.inherited[CONNECTION])
    return recovery_log.recover(holder.inherited[RECOVERY_LOG], is_unanswered)


def connection(holder: HolderClient, facts: MountFacts) -> int | None:
    """A descriptor on which the requests that the last daemon left open come again, or have failed."""
    inherited, last = holder.inherited.get(CONNECTION), facts.now.daemon
    if inherited is not None and last and procfs.has_threads(last):  # until they end, it keeps its spool locked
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
    """Makes them a dead writer's, which anyone may commit."""
    if (writer := facts.now.writer) and facts.now.is_spool_too_long:
        await trio.to_thread.run_sync(writers.withdraw, branch, writer, head, abandon_on_cancel=True)
        facts.save(is_spool_too_long=False)
    for name, lock in list(holder.inherited.items()):
        if name.startswith(SPOOL):
            fcntl.flock(lock, fcntl.LOCK_UN)
            holder.drop(name)


async def end_notifier(birth: Birth, notifier: Notifier, task_status: trio.TaskStatus[None]) -> None:
    """Its calls are only pretended, so they must be known as its own until it is gone. Start this before serving."""
    async with notifier.turn:
        if processes.is_alive(birth):
            notifier.on_pid(birth[1])
        task_status.started()
        procfs.send_signal(birth[1], birth[0], signal.SIGKILL)
        while procfs.has_threads(birth):  # it is not this process's child
            await trio.sleep(0.01)
        notifier.on_pid(None)
