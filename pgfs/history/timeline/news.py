"""Whether anything has happened since a page was made."""

from pgfs.errors import PgfsError
from pgfs.history import decisions
from pgfs.model.reports import Branch
from pgfs.model.timeline import Pulse
from pgfs.store.database import Database


async def pulse(database: Database, branch: Branch) -> Pulse:
    query = """
        select b.head, md5(concat_ws(' ', w.next_step, w.next_entry, w.collected_at,
            (select array_agg(head order by id) from pgfs_data.branch where workspace = $1 and deleted_at is null),
            (select array_agg(id || status order by id) from pgfs_data.step
             where branch = $2 and workspace = $1 and ended_at is null),
            (select (count(*), max(created_at)) from pgfs_data.savepoint where workspace = $1 and branch = $2),
            (select max(id) from pgfs_data.seal where workspace = $1)))
        from pgfs_data.workspace w join pgfs_data.branch b on b.workspace = $1 and b.id = $2 where w.id = $1
    """
    if not (row := await database.row(query, branch.workspace_id, branch.id)):
        raise PgfsError(f"{branch} no longer exists.", "pgfs workspaces")
    waiting = [each.id for each in await decisions.waiting(database, branch.workspace_id)]
    return Pulse(row[0], f"{row[1]}-{sum(waiting)}", len(waiting))
