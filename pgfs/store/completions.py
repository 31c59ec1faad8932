"""Names for shell completion: those that start with some text, each with a short description."""

from typing import Literal

from pgfs.store.log import operations
from pgfs.store.pg.database import Database

Kind = Literal["savepoint", "branch", "step", "task", "actor", "token"]

_MOST = 1000
_QUERIES: dict[Kind, str] = {
    "savepoint": """
        select s.name, s.message from pgfs_data.find_branch($1) b, pgfs_data.savepoints_of(b.workspace, b.id) s
        where s.name ^@ $2 and not (s.automatic and $2 = '') order by s.created_at desc
    """,
    "branch": """
        select o.name, null from pgfs_data.find_branch($1) b join pgfs_data.branch o using (workspace)
        where o.name ^@ $2 and o.deleted_at is null order by o.id
    """,
    "step": """
        select id::text, left(coalesce(command, tool), 60) from pgfs_data.step
        where workspace = (select workspace from pgfs_data.find_branch($1)) and id::text ^@ $2 order by id desc
    """,
    "task": """
        select t.task::text, left(coalesce(t.prompt, t.command, t.tool), 60)
        from pgfs_data.find_branch($1) b, pgfs_data.latest_tasks(b.workspace, b.id) t where t.task::text ^@ $2
    """,
    "actor": """
        select distinct actor, null from (
            select actor from pgfs_data.step where workspace = (select workspace from pgfs_data.find_branch($1))
            order by id desc limit 10000
        ) latest where actor ^@ $2 order by 1
    """,
    "token": """
        select t.name, t.access::text from pgfs_data.find_branch($1) b join pgfs_data.token t using (workspace)
        where t.name ^@ $2 order by 1
    """,
}


async def in_branch(database: Database, branch: str, kind: Kind, start: str) -> dict[str, str | None]:
    return {row[0]: row[1] for row in await database.fetch(f"{_QUERIES[kind]} limit {_MOST}", branch, start)}


async def workspaces(database: Database, start: str) -> dict[str, str | None]:
    query = f"select name from pgfs_data.workspace where name ^@ $1 and deleted_at is null order by 1 limit {_MOST}"
    return {row[0]: None for row in await database.fetch(query, start)}


async def paths(database: Database, branch: str, start: str) -> list[str]:
    """What follows `start`, up to the next slash, in the paths that any branch has had."""
    return await operations.complete_path(database, branch, start, _MOST)
