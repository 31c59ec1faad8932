"""The writers of a branch on this machine. Each has a spool, which stays after its death until it is committed."""

import asyncio
import contextlib
import errno
import logging
import os
import shutil
import socket
import time
import uuid
from pathlib import Path

import msgspec

from pgfs import config
from pgfs.errors import LockedError, PgfsError, UnavailableError
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.store import workspaces
from pgfs.store.locks import is_locked, locked, try_lock
from pgfs.store.log import leases
from pgfs.store.log.leases import Membership
from pgfs.store.log.spool import LABEL, cut, require_known
from pgfs.store.log.spool_label import SpoolLabel
from pgfs.store.pg.database import Database
from pgfs.store.private_server.disk_space import HomeDisk
from pgfs.util.decoding import UNREADABLE

log = logging.getLogger(__name__)

_STRANDED = ".stranded"
_LOCK, _OWNER = "lock", "owner"
"""Lock files. Whoever commits the spool holds the first. The second is held while the writer or its mount lives."""
_LOCK_SECONDS = 30  # a dead mount's committer may still be draining


class Writer:
    """A member of a branch that has a spool.

    The spool is made before the lease is taken. If this process dies, the next one finds the writer's id in the spool's
    name, and frees the lease.
    """

    def __init__(self, membership: Membership, branch: Branch, head: int) -> None:
        self.membership, self.id = membership, membership.id
        self.label = SpoolLabel(branch, self.id, head)
        config.private_directory("spool")
        _directory(branch).mkdir(mode=0o700, exist_ok=True)
        self.spool = _directory(branch) / self.id.hex
        draft = self.spool.with_suffix(".new")
        with contextlib.ExitStack() as undoing:
            draft.mkdir(mode=0o700)
            undoing.callback(shutil.rmtree, draft, ignore_errors=True)
            (draft / LABEL).write_bytes(msgspec.json.encode(self.label))
            lock, owner = try_lock(draft / _LOCK), try_lock(draft / _OWNER)
            assert lock is not None
            assert owner is not None
            self.lock, self.owner = lock, owner
            undoing.callback(self.let_go)
            draft.rename(self.spool)
            undoing.pop_all()

    def let_go(self) -> None:
        """Releases the spool's locks, so that any process on this machine may commit the rest of it."""
        os.close(self.lock)
        os.close(self.owner)


async def join(
    database: Database, branch: Branch, place: str, mount: str | None = None, settled: int | None = None
) -> Writer:
    """Makes a writer, which does not hold the lease yet. First commits the spools of dead writers on this machine."""
    await free(database, branch)
    membership = Membership(database, branch, uuid.uuid4(), on_this_machine(place), mount, writes=True)
    membership.settled = settled
    head, disk = await workspaces.head(database, branch), HomeDisk()
    while True:
        try:
            writer = Writer(membership, branch, head.version)
            break
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            if not disk.make_room():
                raise disk.full_error("there is no room for a queue") from None
    try:
        await membership.join()
    except BaseException:
        writer.let_go()
        raise
    return writer


async def leave(database: Database, writer: Writer) -> None:
    """Commits what is left in the spool. If that fails, the next writer will."""
    try:
        await _replay(database, writer.label.branch, writer.spool)
    finally:
        writer.let_go()


def is_owned(spool: Path) -> bool:
    return is_locked(spool / _OWNER)


def withdraw(branch: Branch, writer: uuid.UUID, last: int) -> None:
    """For a mount's next daemon: removes the operations after a version, which the dead one never acknowledged."""
    spool = _directory(branch) / writer.hex
    with contextlib.suppress(FileNotFoundError), locked(spool / _LOCK):
        cut(spool, last)


def on_this_machine(place: str) -> str:
    return paths.storable(f"{place} on {socket.gethostname()}")


async def recover(database: Database, branch: Branch) -> None:
    """Commits what dead mounts left behind, so that a reader sees all that was acknowledged."""
    for spool in filter(_holds_operations, _spools(branch)):
        await _replay_if_dead(database, branch, spool)


async def recover_all(database: Database) -> None:
    """As recover(), for each branch of the database. What cannot be committed yet stays, and `doctor` names it."""
    if left := {branch.key for _, branch in waiting()}:
        for branch in await workspaces.branches(database):
            if branch.key in left:
                with contextlib.suppress(PgfsError):
                    await recover(database, branch)


async def free(database: Database, branch: Branch) -> None:
    """As recover(), but also frees the lease of a dead mount that had nothing queued."""
    for spool in _spools(branch):
        await _replay_if_dead(database, branch, spool)


def erase_spools(branch: Branch) -> None:
    shutil.rmtree(_directory(branch), ignore_errors=True)


def erase_kept_spools(branch: Branch) -> None:
    """Deletes the torn and the stranded spools of all branches of the workspace."""
    for name in ("torn", f"*{_STRANDED}"):
        for kept in config.home().glob(f"spool/{branch.workspace_key}-*/{name}"):
            shutil.rmtree(kept, ignore_errors=True)


def stranded() -> list[tuple[Path, Branch]]:
    """The spools that were set aside, because their database had lost the version that they continue from."""
    spools = sorted(config.home().glob(f"spool/*/*{_STRANDED}"))
    return [(spool, label.branch) for spool in spools if (label := read_label(spool))]


def waiting() -> list[tuple[Path, Branch]]:
    """The spools of all databases that hold operations and that no process is committing."""
    found = []
    for label in config.home().glob(f"spool/*/*/{LABEL}"):
        spool = label.parent
        if len(spool.name) == 32 and _holds_operations(spool) and not is_locked(spool / _LOCK):
            found += [(spool, owner.branch)] if (owner := read_label(spool)) else []
    return found


def with_queues() -> set[str]:
    """The keys of the branches, in any database, that have operations in a spool."""
    places = (place for place in _contents(config.home() / "spool") if place.name.rpartition("-")[2].isdecimal())
    return {place.name for place in places if any(map(_holds_operations, _spools_in(place)))}


def read_label(spool: Path) -> SpoolLabel | None:
    """None if the label never reached the disk."""
    try:
        return msgspec.json.decode((spool / LABEL).read_bytes(), type=SpoolLabel)
    except (FileNotFoundError, *UNREADABLE):
        return None


async def retire(database: Database, workspace: int, spool: Path, unread_bytes: int) -> None:
    """Frees the lease and deletes a spool that has been read to its end."""
    await leases.leave(database, workspace, uuid.UUID(spool.name))
    if unread_bytes:
        # Usually one torn record that was never acknowledged. In case it is more, keep the latest such spool.
        kept = spool.with_name("torn")
        log.warning("the last %d bytes of a spool were torn; it is kept as %s", unread_bytes, kept)
        shutil.rmtree(kept, ignore_errors=True)
        spool.rename(kept)
    else:
        shutil.rmtree(spool.rename(spool.with_suffix(".done")))  # renamed, or a waiter would recreate its lock


async def _replay_if_dead(database: Database, branch: Branch, spool: Path) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    try:
        if is_owned(spool):
            return
        while (lock := try_lock(spool / _LOCK)) is None:
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"An earlier mount of {branch} is still committing its queue.", "try again shortly"
                )
            await asyncio.sleep(0.02)
    except FileNotFoundError:  # its own committer has finished it
        return
    try:
        if spool.exists():
            await _replay(database, branch, spool)
    finally:
        os.close(lock)


async def _replay(database: Database, branch: Branch, spool: Path) -> None:
    unread_bytes = 0
    if _holds_operations(spool):
        require_known(spool)
    if not (label := read_label(spool)):
        unread_bytes = sum(file.stat().st_size for file in _contents(spool) if file.name.isdigit())
    elif _holds_operations(spool):
        # Imported late, since every command looks for dead spools, and few find one.
        from pgfs.store.log.batches import BatchWriter, StrandedError

        batches = BatchWriter(database, spool, label)
        try:
            while await batches.commit_next():
                await leases.renew(database, branch.workspace_id, label.writer)
        except LockedError as error:
            raise LockedError(error.cause, f"{error.hint}; a dead mount's writes wait for it in {spool}") from None
        except StrandedError as error:
            await leases.leave(database, branch.workspace_id, label.writer)  # a standby that only lags refuses this
            kept = spool.rename(spool.with_suffix(_STRANDED))
            log.warning("%s The writes that followed it are set aside in %s.", error.cause, kept)
            return
        unread_bytes = batches.unread_bytes()
    await retire(database, branch.workspace_id, spool, unread_bytes)


def _directory(branch: Branch) -> Path:
    return config.home() / "spool" / branch.key


def _spools(branch: Branch) -> list[Path]:
    return _spools_in(_directory(branch))


def _spools_in(directory: Path) -> list[Path]:
    return [path for path in _contents(directory) if len(path.name) == 32]


def _holds_operations(spool: Path) -> bool:
    return any(file.name.isdigit() for file in _contents(spool))


def _contents(directory: Path) -> list[Path]:
    try:
        return list(directory.iterdir())
    except FileNotFoundError:
        return []
