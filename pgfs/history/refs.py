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


async def branch_named(database: Database, branch: Branch, ref: Ref) -> int | None:
    """The id of the branch that the ref is, or begins with."""
    found: int | None = await database.value(
        "select id from pgfs_data.branch where workspace = $1 and name = btrim(split_part($2, '@', 1))",
        branch.workspace_id, ref.text,
    )  # fmt: skip
    return found


async def _ask(database: Database, ref: Ref, call: str, *arguments: object) -> Any:
    zone = f"pgfs_data.use_zone(${len(arguments) + 3}, ${len(arguments) + 4})"
    return await database.value(f"select {call} from {zone}", ref.text, ref.present, *arguments, ref.zone, ref.offset)
