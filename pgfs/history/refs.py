"""Resolves refs, in the time zone and by the clock of whoever asks."""

from datetime import datetime
from typing import Any

from pgfs.model.refs import Ref
from pgfs.model.reports import Branch
from pgfs.store.database import Database


async def resolve(database: Database, branch: Branch, ref: Ref) -> int:
    version: int = await _ask(database, ref, "pgfs_data.resolve($3, $4, $1, $2)", branch.workspace_id, branch.id)
    return version


async def moment(database: Database, ref: Ref) -> datetime | None:
    """None if the ref is not a time."""
    found: datetime | None = await _ask(database, ref, "pgfs_data.parse_moment($1, $2)")
    return found


async def _ask(database: Database, ref: Ref, call: str, *arguments: object) -> Any:
    async with database.transaction() as connection:
        await connection.execute("select pgfs_data.use_zone($1, $2)", ref.zone, ref.offset)
        return await connection.fetchval(f"select {call}", ref.text, ref.present, *arguments)
