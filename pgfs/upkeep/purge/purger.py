"""Purges in one transaction, and then clears what PostgreSQL keeps of the old rows."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from pgfs.errors import ConflictError, PgfsError
from pgfs.model.branches import Branch
from pgfs.model.edits import Loan
from pgfs.model.operations import Caller
from pgfs.model.progress import Show
from pgfs.model.purges import Purge, Remnant
from pgfs.store import upkeep_locks, vacuum
from pgfs.store.content import keyring
from pgfs.store.log import seals
from pgfs.store.objects import buckets
from pgfs.store.pg.database import Connection, Database
from pgfs.upkeep.objects import object_gc
from pgfs.upkeep.purge import contents, databases, file_removal, git_objects, journal, names, reads
from pgfs.upkeep.purge.file_removal import InodesAtPath
from pgfs.upkeep.purge.secret import Secret
from pgfs.upkeep.purge.transaction import PurgeTransaction

_PRESENT_PATHS = """
    select pgfs_data.path_text(path) from unnest($2::bigint[]) ino, pgfs_data.paths_at($1, ino, (
        select pgfs_data.view_of($1, head) from pgfs_data.branch where workspace = $1 and id = $3)) path
"""
_OLDER_SNAPSHOTS = """
    select exists (select from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()
                                                  and age(backend_xmin) >= age($1::text::xid))
"""
_BEYOND_REACH = (
    Remnant(
        "wal",
        "PostgreSQL's write-ahead log keeps the old rows until it is reused, as do its archives and replicas.",
        "revoke the secret; to be rid of the log, restore a new backup into a new cluster",
    ),
    Remnant(
        "backups",
        "Earlier backups, dumps, exports, disk snapshots and freed disk blocks keep it.",
        "take a full backup, and delete the earlier ones",
    ),
    Remnant(
        "machines",
        "Mounts and spools on other machines, or of other users, may keep it; so may agents' own transcripts.",
        "unmount it there, and mount again",
    ),
)
_QUOTED = Remnant(
    "journal",
    "Prompts, attachments, other steps and edited copies may quote it.",
    "give each secret that it held to pgfs purge --matching -",
)


@dataclass
class PurgeRequest:
    target: str | Secret
    """A path from the root, or a secret."""
    actor: str | None
    progress: Show
    loans: Mapping[int, Loan] | None = None
    """The borrowed lease of each branch that is not deleted. None means a dry run."""
    writers: list[tuple[int, Caller]] = field(default_factory=list)
    """The inodes that are open for writing."""


async def purge(database: Database, branch: Branch, request: PurgeRequest) -> tuple[Purge, str | None]:
    """Returns the report, and the id of the transaction unless this is a dry run."""
    workspace, target, actor = branch.workspace_id, request.target, request.actor
    cipher = await keyring.unlocked(database, workspace)
    async with _transaction(database, workspace, request.loans is None) as connection:
        txn = PurgeTransaction(connection, workspace, cipher, request.loans is None, request.progress)
        transaction_id = None
        await databases.spare(txn, None if isinstance(target, Secret) else target)
        if isinstance(target, Secret):
            await _purge_secret(txn, branch, target, request)
            actor = actor and target.masked_text(actor)
        else:
            await _purge_path(txn, branch, target, request)
        if request.loans is not None:
            await _require_loans(txn, request.loans)
            await object_gc.note_purge(connection, workspace)
            await seals.append(connection, workspace, "purge", actor, txn.change)
            transaction_id = await connection.fetchval("select pg_current_xact_id()::xid::text")
    txn.report.paths = sorted(txn.paths)
    txn.report.remnants += _BEYOND_REACH
    return txn.report, transaction_id


async def clear_objects(database: Database, workspace: int, progress: Show) -> list[Remnant]:
    """The purge has happened, so a failure here is only reported. The next gc finishes it."""
    collector = object_gc.ObjectCollector(database, workspace, progress)
    try:
        await collector.run(gathers=False)
    except PgfsError as error:
        return [Remnant("objects", f"Object storage keeps it until a later gc succeeds. {error.cause}", error.hint)]
    return [Remnant("objects", note.cause, note.hint) for note in collector.notes]


async def clear_dead_rows(database: Database, transaction_id: str | None) -> list[Remnant]:
    """The purge has happened, so a failure here is only reported."""
    hint = "when the database is quiet, have its owner run: vacuumdb --full"
    try:
        is_seen = await database.value(_OLDER_SNAPSHOTS, transaction_id)
        left = await vacuum.reclaim(database, is_forced=False, is_secret=True)
    except PgfsError as error:
        return [Remnant("database", f"The tables' files keep the old rows. {error.cause}", hint)]
    if left:
        return [Remnant("database", f"The files of these tables may keep old rows: {', '.join(sorted(left))}.", hint)]
    detail = "A transaction from before the purge was still running, so the tables' files may keep old rows."
    return [Remnant("database", detail, hint)] * is_seen


@asynccontextmanager
async def _transaction(database: Database, workspace: int, dry_run: bool) -> AsyncIterator[Connection]:
    if dry_run:
        async with (
            buckets.keeping_objects(database, workspace),
            database.connection() as connection,
            connection.transaction(isolation="repeatable_read", readonly=True),
        ):
            yield connection
        return
    async with upkeep_locks.transaction(database, workspace) as connection:
        await upkeep_locks.take(connection, upkeep_locks.CHUNKS, workspace)
        await upkeep_locks.take(connection, upkeep_locks.VERSIONS, workspace)  # no fork, and no savepoint
        yield connection


async def _purge_secret(txn: PurgeTransaction, branch: Branch, secret: Secret, request: PurgeRequest) -> None:
    await journal.require_policy_unharmed(txn, secret)
    remnants = txn.report.remnants
    remnants += await git_objects.holding_secret(txn, secret)
    await contents.mask(txn, secret)
    txn.paths |= {secret.masked_text(path) for path in await _present_paths(txn, branch, txn.inodes)}
    for inode, who in request.writers:
        for path in await _present_paths(txn, branch, {inode} & txn.inodes):
            detail = f"{who.process} (pid {who.pid}) has this file open, and may write it again."
            remnants.append(Remnant("open", detail, "restart that program, and purge again", path))
    await names.mask(txn, secret)
    await journal.mask(txn, secret)
    await reads.mask(txn, secret)
    remnants += databases.remnants(txn)
    remnants[:] = [
        Remnant(each.kind, secret.masked_text(each.detail), each.hint, each.path and secret.masked_text(each.path))
        for each in dict.fromkeys(remnants)
    ]


async def _purge_path(txn: PurgeTransaction, branch: Branch, path: str, request: PurgeRequest) -> None:
    found = InodesAtPath(txn, path)
    await found.find()
    if not found.files:
        raise PgfsError(
            f"No file was ever {'below' if found.directories else 'at'} {path}, so nothing was purged.",
            "pgfs log --deleted lists files that are gone; pgfs purge --matching - overwrites a name",
        )
    txn.inodes = found.files
    for inode, who in request.writers:
        if inode in txn.inodes:
            raise ConflictError(
                f"{who.process} (pid {who.pid}) has a file of {path} open for writing, so nothing was purged.",
                "stop that program, and try again",
            )
    txn.paths |= await _present_paths(txn, branch, txn.inodes)
    txn.report.remnants += dict.fromkeys(await git_objects.holding_files(txn))
    await reads.remove(txn, path)
    await journal.blank_steps(txn, await file_removal.remove(txn), path)
    txn.report.remnants += [_QUOTED, *databases.remnants(txn)]


async def _present_paths(txn: PurgeTransaction, branch: Branch, inodes: set[int]) -> set[str]:
    return {row[0] for row in await txn.fetch(_PRESENT_PATHS, list(inodes), branch.id)}


async def _require_loans(txn: PurgeTransaction, loans: Mapping[int, Loan]) -> None:
    """Checks that every lease is still borrowed. Otherwise a writer could build on rows that are being removed."""
    rows = await txn.fetch(
        "select id, lease_holder, lease_epoch from pgfs_data.branch where workspace = $1 and deleted_at is null"
        " order by id for update"
    )
    if any(
        number not in loans or (loans[number].writer, loans[number].epoch) != tuple(lease) for number, *lease in rows
    ):
        raise ConflictError("A branch was forked or taken over meanwhile, so nothing was purged.", "try again")
