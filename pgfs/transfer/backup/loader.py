"""Builds a new workspace from a full backup and its increments, inside one transaction."""

import uuid
from collections.abc import Sequence

from pgfs.errors import PgfsError, RefusedError
from pgfs.model import names
from pgfs.model.branches import Branch
from pgfs.store import workspaces
from pgfs.store.pg import migrations
from pgfs.store.pg.snapshots import Snapshot
from pgfs.transfer.backup import tables
from pgfs.transfer.backup.frames import FrameReader
from pgfs.transfer.backup.records import Header, Rows

_KEYS = {"branch": "id", "segment": "number"}
"""History rests on these, so a row that gc erased between two backups stays."""


async def require_known(snapshot: Snapshot, readers: Sequence[FrameReader]) -> None:
    """After this, a header's names and types are the catalog's own, and can stand in SQL."""
    known, catalog = {path.stem for path in migrations.available()}, await tables.catalog(snapshot)
    for reader in readers:
        unknown = [f"migration {name}" for name in reader.header.migrations if name not in known]
        for table, columns in reader.header.tables.items():
            unknown += [f"table {table}"] * (table not in catalog)
            unknown += [f"column {table}.{each[0]}" for each in columns if each not in catalog.get(table, ())]
        if unknown:
            raise PgfsError(f"{reader.name} has {unknown[0]}, so a newer pgfs wrote it.", "upgrade pgfs")


class BackupLoader:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._workspace = 0
        # A mount finds its last batch by the writer alone, and must not find the copy's.
        self._writer = uuid.uuid4()
        self._thinned: list[tuple[Header, Rows]] = []

    async def create(self, header: Header, name: str, is_scratch: bool) -> None:
        """Spools and mount points go by the UUID, so only a workspace that moves to another database keeps it."""
        if not await self._snapshot.value("select has_table_privilege('pgfs_data.workspace', 'insert')"):
            raise RefusedError(
                "This role may not make a workspace, as a restore does.", "connect as the database's owner"
            )
        has_moved = await self._snapshot.value(
            "select pgfs_data.database_identity() <> $1"
            " and not exists (select from pgfs_data.workspace where uuid = $2)",
            header.database, header.uuid,
        )  # fmt: skip
        await self._snapshot.fetch("select set_config('pgfs.restoring', 'on', true)")  # its old times are no mistake
        identity = header.uuid if has_moved and not is_scratch else uuid.uuid4()
        columns = header.tables["workspace"]
        self._workspace = await self._snapshot.value(
            f"{tables.inserting('workspace', columns, ['uuid', 'name'])} on conflict (name) do nothing returning id",
            identity, name, *([header.workspace.get(column)] for column, _ in columns),
        )  # fmt: skip
        if self._workspace is None:
            raise PgfsError(
                f'There is a workspace named "{name}" already, so nothing was restored.',
                f"restore beside it, with --as {names.derive(name)}-restored",
            )

    async def make_room(self, increment: Header) -> None:
        """It has the small tables whole. A branch that it lacks was deleted, and another may have its name."""
        for table in reversed(tables.CARRIED):
            if table in increment.tables and table not in (*tables.HISTORY, *_KEYS, "chunk"):
                await self._snapshot.fetch(f"delete from pgfs_data.{table} where workspace = $1", self._workspace)
        await self._snapshot.fetch(
            "update pgfs_data.branch set name = name || '@deleted-' || id, deleted_at = $2"
            " where workspace = $1 and deleted_at is null",
            self._workspace, increment.taken_at,
        )  # fmt: skip

    async def add(self, header: Header, page: Rows) -> None:
        if page.table == "thinned":
            self._thinned.append((header, page))  # or the triggers would refuse segments that start from those
        else:
            await self._insert(header, page)

    async def finish(self, name: str) -> Branch:
        for header, page in self._thinned:
            await self._insert(header, page)
        await self._snapshot.fetch(
            """
            select pgfs_data.checkpoint_if_wasteful($1, busy.directory, b.head)
            from (select directory from pgfs_data.entry_version where workspace = $1 and inode is null
                  group by directory having count(*) > 100) busy, pgfs_data.branch b
            where b.workspace = $1 and b.deleted_at is null
            """,
            self._workspace,
        )
        await self._snapshot.fetch(
            "select pgfs_data.fill_tally($1, min(first_version), max(last_version)) from pgfs_data.batch"
            " where workspace = $1 group by pgfs_data.segment_of(last_version)",
            self._workspace,
        )
        return await workspaces.find(self._snapshot, name, names.MAIN)

    async def _insert(self, header: Header, page: Rows) -> None:
        columns = header.tables[page.table]
        constants = {"workspace": self._workspace} | ({"writer": self._writer} if page.table == "batch" else {})
        query = tables.inserting(page.table, columns, list(constants))
        if page.table == "chunk":
            query += " on conflict do nothing"
        elif key := _KEYS.get(page.table):
            changes = ", ".join(f'"{name}" = excluded."{name}"' for name, _ in columns)
            query += f" on conflict (workspace, {key}) do update set {changes}"
        await self._snapshot.fetch(query, *constants.values(), *zip(*page.rows, strict=True))
