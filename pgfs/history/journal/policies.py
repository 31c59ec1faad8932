"""Stores a workspace's policy. Every earlier policy is kept too."""

import functools
from typing import NamedTuple
from uuid import UUID

from pgfs.history.journal.decisions import IS_ATTENDING
from pgfs.model.branches import Branch
from pgfs.model.policy import Policy
from pgfs.model.steps import PolicyText
from pgfs.store.pg.database import Database


class InForce(NamedTuple):
    number: int = 0
    policy: Policy = Policy()


async def in_force(database: Database, workspace: int, after: int = 0) -> InForce:
    """Gives the default policy if none has a number above `after`."""
    row = await database.row(
        "select id, text from pgfs_data.policy where workspace = $1 and id > $2 order by id desc limit 1",
        workspace,
        after,
    )
    return InForce(row[0], parsed(row[1])) if row else InForce()


@functools.lru_cache(maxsize=4)
def parsed(text: str | None) -> Policy:
    """A stored policy, or without one the default."""
    if text is None:
        return Policy()
    from pgfs.policy.parser import parse

    return parse(text.encode(), "The stored policy")


async def workspaces_with_one(database: Database) -> list[int]:
    return [row[0] for row in await database.fetch("select distinct workspace from pgfs_data.policy")]


async def overseers(database: Database, branch: Branch) -> tuple[int, list[UUID]]:
    """The number of the policy in force, and the supervisors that are present."""
    row = await database.row(
        f"""
        select (select coalesce(max(id), 0) from pgfs_data.policy where workspace = $1),
               array(select id::text from pgfs_data.supervisor s
                     where workspace = $1 and coalesce(branch, $2) = $2 and {IS_ATTENDING})
        """,
        branch.workspace_id, branch.id,
    )  # fmt: skip
    assert row
    return row[0], list(map(UUID, row[1]))


async def text(database: Database, workspace: int) -> PolicyText | None:
    row = await database.row(
        "select text, set_at, actor from pgfs_data.policy where workspace = $1 order by id desc limit 1", workspace
    )
    return PolicyText(*row) if row else None


async def put(database: Database, workspace: int, text: str, actor: str | None) -> PolicyText:
    row = await database.row(
        "insert into pgfs_data.policy values ($1, pgfs_data.next_entry($1), $2, clock_timestamp(), $3)"
        " returning text, set_at, actor",
        workspace, text, actor,
    )  # fmt: skip
    assert row
    return PolicyText(*row)
