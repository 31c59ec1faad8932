"""Stores effects: what steps did outside the tree, such as a push, and whether each has been undone."""

from collections.abc import Collection
from datetime import UTC, datetime

from pgfs.model.branches import Branch
from pgfs.model.changes import Effect
from pgfs.model.versions import View
from pgfs.store.pg.database import Database

_LISTED = """
    select e.id, b.name, e.step, s.actor, e.at, e.description, e.inverse, e.directory, e.state, e.output
    from pgfs_data.effect e join pgfs_data.step s on s.workspace = $1 and s.id = e.step
    join pgfs_data.branch b on b.workspace = $1 and b.id = s.branch
    where e.workspace = $1
"""


async def add(
    database: Database, workspace: int, step: int, description: str, inverse: str | None, directory: str
) -> Effect:
    number = await database.value(
        "insert into pgfs_data.effect values ($1, pgfs_data.next_entry($1), $2, $3, $4, $5, $6, 'standing')"
        " returning id",
        workspace, step, datetime.now(UTC), description, inverse, directory,
    )  # fmt: skip
    return (await _where(database, workspace, "e.id = $2", number))[0]


async def exist(database: Database, workspace: int) -> bool:
    return bool(await database.value("select true from pgfs_data.effect where workspace = $1 limit 1", workspace))


async def of_steps(database: Database, workspace: int, steps: Collection[int]) -> list[Effect]:
    return await _where(database, workspace, "e.step = any($2)", list(steps))


async def of_branch(database: Database, branch: Branch) -> list[Effect]:
    return await _where(database, branch.workspace_id, "s.branch = $2", branch.id)


async def since(database: Database, branch: Branch, version: int, ref: str, undone: View) -> list[Effect]:
    """The effects that are not undone, of steps that began after a ref or that wrote one of the `undone` versions."""
    return await _where(
        database, branch.workspace_id,
        """
        e.state <> 'undone' and (
            s.branch = $2 and coalesce(pgfs_data.is_step_after($1, $2, s.id, $3), s.started_at > (select greatest(
                (select at from pgfs_data.log_at($1, $3)),
                (select created_at from pgfs_data.savepoints_of($1, $2) where name = $4 and version = $3))))
            or exists (select from pgfs_data.log_of_step($1, s.id) where version <@ $5::int8multirange))
        """,
        branch.id, version, ref, undone,
    )  # fmt: skip


async def move(database: Database, workspace: int, effect: Effect, state: str, output: str | None = None) -> bool:
    """Changes an effect's state. False if someone else changed it first.

    Only the caller that moves an effect to `undoing` may run its inverse.
    """
    return bool(
        await database.value(
            "update pgfs_data.effect set state = $4, output = $5 where workspace = $1 and id = $2 and state = $3"
            " returning true",
            workspace, effect.id, effect.state, state, output,
        )
    )  # fmt: skip


async def _where(database: Database, workspace: int, condition: str, *arguments: object) -> list[Effect]:
    """Oldest first."""
    return [
        Effect(*row) for row in await database.fetch(f"{_LISTED} and {condition} order by e.id", workspace, *arguments)
    ]
