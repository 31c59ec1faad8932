"""Finds the versions that `pgfs bisect` should test."""

from pgfs.history.clauses import CHANGES_TREE
from pgfs.model.versions import View
from pgfs.store.pg.database import Database


async def between_steps(database: Database, workspace: int, versions: View) -> list[int]:
    """The versions just before and just after each step, except those in the middle of another step."""
    rows = await database.fetch(
        f"""
        with spans as (
            select o.step, min(o.version) as first, max(o.version) as last
            from pgfs_data.log_in($1, $2) o join pgfs_data.step s on s.workspace = $1 and s.id = o.step
            where {CHANGES_TREE} and o.at <= coalesce(s.ended_at, 'infinity')
              and not exists (select from pgfs_data.step where parent = s.id and workspace = $1)
            group by o.step
        )
        select distinct point from spans, unnest(array[first - 1, last]) point
        where not point <@ (select range_agg(int8range(first, last)) from spans) order by 1
        """,
        workspace, versions,
    )  # fmt: skip
    return [row[0] for row in rows]


async def between_writers(database: Database, workspace: int, versions: View) -> list[int]:
    """The versions that finish a change to a file, and whose next change comes from another step or process."""
    rows = await database.fetch(
        """
        select version from (
            select o.version, o.step, o.pid, lead(o.step) over w as next_step, lead(o.pid) over w as next_pid
            from pgfs_data.log_in($1, $2) o where o.change is not null window w as (order by o.version)) changes
        where coalesce(step, -pid) is distinct from coalesce(next_step, -next_pid) order by 1
        """,
        workspace, versions,
    )  # fmt: skip
    return [row[0] for row in rows]


async def writers(database: Database, workspace: int, versions: View) -> list[tuple[str | None, int | None]]:
    """Each pair of actor and step that changed the tree in these versions."""
    query = f"select distinct o.actor, o.step from pgfs_data.log_in($1, $2) o where {CHANGES_TREE} order by 2, 1"
    return [(row[0], row[1]) for row in await database.fetch(query, workspace, versions)]
