"""Builds a new workspace from a full backup and its increments, inside one transaction."""

import uuid
from collections.abc import Sequence

from pgfs.errors import PgfsError, RefusedError
from pgfs.model import names
from pgfs.model.branches import Branch
from pgfs.store import workspaces
from pgfs.store.log import backup_tables
from pgfs.store.pg import migrations
from pgfs.store.pg.snapshots import Snapshot
from pgfs.transfer.backup.frames import FrameReader
from pgfs.transfer.backup.records import Header, Rows

_KEYS = {"branch": "id", "segment": "number"}
"""An increment updates the rows of these tables by key. It deletes none, since the restored history refers to them."""


async def require_known(snapshot: Snapshot, readers: Sequence[FrameReader]) -> None:
    """Raises unless this database has every migration, table and column that the backups name.

    Call it before loading anything. It also makes those names and types safe to put into SQL.
    """
    known, catalog = {path.stem for path in migrations.available()}, await backup_tables.catalog(snapshot)
    for reader in readers:
        unknown = [f"migration {name}" for name in reader.header.migrations if name not in known]
        for table, columns in reader.header.tables.items():
            unknown += [f"table {table}"] * (table not in catalog)
            unknown += [f"column {table}.{each[0]}" for each in columns if each not in catalog.get(table, ())]
        if unknown:
            raise PgfsError(f"{reader.name} has {unknown[0]}, so a newer pgfs wrote it.", "upgrade pgfs")


class BackupLoader:
    """Restores into one transaction, which the caller commits.

    Call create(), then add() for each page, with start_increment() before each increment, and finally finish().
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._workspace = 0
        # A mount looks its last batch up by its writer's UUID alone, so the restored batches must have another UUID.
        self._writer = uuid.uuid4()
        self._thinned: list[tuple[Header, Rows]] = []

    async def create(self, header: Header, name: str, is_scratch: bool) -> None:
        """Creates the workspace's row. It keeps the original's UUID only when it moves to another database.

        Spools and mount points identify a workspace by its UUID, and must not mistake a copy for the original.
        """
        if not await self._snapshot.value("select has_table_privilege('pgfs_data.workspace', 'insert')"):
            raise RefusedError(
                "This role may not make a workspace, as a restore does.", "connect as the database's owner"
            )
        has_moved = await self._snapshot.value(
            "select pgfs_data.database_identity() <> $1"
            " and not exists (select from pgfs_data.workspace where uuid = $2)",
            header.database, header.uuid,
        )  # fmt: skip
        # Otherwise the backup's old times would be taken for a wrong clock.
        await self._snapshot.fetch("select set_config('pgfs.restoring', 'on', true)")
        identity = header.uuid if has_moved and not is_scratch else uuid.uuid4()
        columns = header.tables["workspace"]
        insert = backup_tables.inserting("workspace", columns, ["uuid", "name"])
        self._workspace = await self._snapshot.value(
            f"{insert} on conflict (name) do nothing returning id",
            identity, name, *([header.workspace.get(column)] for column, _ in columns),
        )  # fmt: skip
        if self._workspace is None:
            raise PgfsError(
                f'There is a workspace named "{name}" already, so nothing was restored.',
                f"restore it under another name, with --as {names.derive(name)}-restored",
            )

    async def start_increment(self, increment: Header) -> None:
        """Empties the tables that an increment contains in full, and marks all branches as deleted.

        The increment's rows then bring back the branches that still exist. A branch that it lacks was deleted, and
        another branch may have taken its name.
        """
        for table in reversed(backup_tables.CARRIED):
            if table in increment.tables and table not in (*backup_tables.HISTORY, *_KEYS, "chunk"):
                await self._snapshot.fetch(backup_tables.deleting(table), self._workspace)
        await self._snapshot.fetch(
            "update pgfs_data.branch set name = name || '@deleted-' || id, deleted_at = $2"
            " where workspace = $1 and deleted_at is null",
            self._workspace, increment.taken_at,
        )  # fmt: skip

    async def add(self, header: Header, page: Rows) -> None:
        if page.table == "thinned":
            # Inserted last, because the triggers refuse a segment whose base is already marked as thinned.
            self._thinned.append((header, page))
        else:
            await self._insert(header, page)

    async def finish(self, name: str) -> Branch:
        """Inserts the postponed rows, and rebuilds the checkpoints and tallies, which a backup leaves out."""
        for header, page in self._thinned:
            await self._insert(header, page)
        await backup_tables.rebuild_derived(self._snapshot, self._workspace)
        return await workspaces.find(self._snapshot, name, names.MAIN)

    async def _insert(self, header: Header, page: Rows) -> None:
        columns = header.tables[page.table]
        constants = {"workspace": self._workspace} | ({"writer": self._writer} if page.table == "batch" else {})
        query = backup_tables.inserting(page.table, columns, list(constants))
        if page.table == "chunk":
            query += " on conflict do nothing"
        elif key := _KEYS.get(page.table):
            changes = ", ".join(f'"{name}" = excluded."{name}"' for name, _ in columns)
            query += f" on conflict (workspace, {key}) do update set {changes}"
        await self._snapshot.fetch(query, *constants.values(), *zip(*page.rows, strict=True))
