"""Resolves refs to versions, using the caller's time zone and clock."""

from datetime import datetime
from typing import Any, NamedTuple

from pgfs.errors import DamageError
from pgfs.model.blocks import Block
from pgfs.model.branches import Branch
from pgfs.model.operations import Attributes
from pgfs.model.refs import Ref
from pgfs.model.versions import View
from pgfs.store.log import operation_clock
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees


async def resolve(database: Database, branch: Branch, ref: Ref) -> int:
    version: int = await _ask(database, ref, "pgfs_data.resolve($3, $4, $1, $2)", branch.workspace_id, branch.id)
    return version


class Opened(NamedTuple):
    view: View
    inode: int
    attributes: Attributes
    content: Block | None
    """The whole content, if the file is small and one query could bring it."""
    has_policy: bool


async def open_path(database: Database, branch: Branch, ref: Ref, path: str, most: int) -> Opened | None:
    """What is at the path at a ref, in one query. `most` is the size up to which a file's content comes with it."""
    call = """(
        select (view, inode, written, slices, hashes, chunks,
                exists (select from pgfs_data.policy where workspace = $3), (state).*)
        from pgfs_data.open_path($3, pgfs_data.resolve($3, $4, $1, $2), $5, $6)
    )"""
    row = await _ask(database, ref, call, branch.workspace_id, branch.id, path, most)
    view, inode, written, packed, hashes, chunks, has_policy, *state = row
    if inode is None:
        return None
    if state[0] is None:
        raise DamageError(f"{path} names an inode that is not stored.", "pgfs check")
    trees, stored = Trees(database, branch.workspace_id), dict(zip(hashes or (), chunks or (), strict=True))
    content = await trees.first_block(view, written, packed, stored) if written else None
    return Opened(view, inode, Attributes(*state), content, has_policy)


async def locate(database: Database, branch: Branch, ref: Ref) -> int:
    """Like resolve(), but the version's tree may be thinned. Use it for the bound of a range."""
    version: int = await _ask(database, ref, "pgfs_data.locate($3, $4, $1, $2)", branch.workspace_id, branch.id)
    return version


async def moment(database: Database, ref: Ref) -> datetime | None:
    """None if the ref is not a time."""
    found: datetime | None = await _ask(database, ref, "pgfs_data.parse_moment($1, $2)")
    return found


async def instant(database: Database, branch: Branch, ref: Ref, version: int) -> datetime:
    """The time that the ref stands for, which may be well after the last operation before it."""
    found: datetime = await moment(database, ref) or await database.value(
        """
        select coalesce(
            case when $3 = 'now' then clock_timestamp() end,
            (select created_at from pgfs_data.savepoints_of($1, $2) where name = $3),
            (select case when $3 like '%^' then started_at - interval '1 microsecond' else started_at end
             from pgfs_data.step where workspace = $1 and id = substring($3 from '^step:([0-9]{1,18})')::bigint),
            (select at from pgfs_data.log_at($1, $4)))
        """,
        branch.workspace_id, branch.id, ref.text.strip(), version,
    )  # fmt: skip
    return found


async def branch_named(database: Database, branch: Branch, ref: Ref) -> int | None:
    """The id of the branch that the ref is, or begins with."""
    found: int | None = await database.value(
        "select id from pgfs_data.branch where workspace = $1 and name = btrim(split_part($2, '@', 1))",
        branch.workspace_id, ref.text,
    )  # fmt: skip
    return found


async def _ask(database: Database, ref: Ref, call: str, *arguments: object) -> Any:
    if ref.text == "now":  # the most common ref needs no time zone and no history of the clock
        return await database.value(f"select {call}", ref.text, ref.present, *arguments)
    zone, offset, jumps = (f"${len(arguments) + number}" for number in (3, 4, 5))
    return await database.value(
        f"select {call} from pgfs_data.use_zone({zone}, {offset}), set_config('pgfs.clock_jumps', {jumps}, true)",
        ref.text, ref.present, *arguments, ref.zone, ref.offset, operation_clock.jumps(),
    )  # fmt: skip
