"""A branch's events, and whether there is news."""

from datetime import datetime
from typing import NamedTuple

from pgfs.api.connection import Connection
from pgfs.api.history import History
from pgfs.errors import PgfsError
from pgfs.history import branches, decisions
from pgfs.history.timeline import pages
from pgfs.model import paths
from pgfs.model.reports import Branch
from pgfs.model.steps import Step
from pgfs.model.timeline import Event, Merged, Timeline

_MERGES = 200


class Pulse(NamedTuple):
    head: int
    stamp: str
    """It changes with anything that happens in the workspace."""
    approvals: int


def timeline(history: History, before: datetime | None = None, actor: str | None = None, size: int = 50) -> Timeline:
    connection = history.connection
    return connection.call(
        pages.page(connection.database, history.branch, before, actor and paths.storable(actor), size)
    )


def of_step(history: History, step: Step) -> Event:
    """On this branch, and without its work. One that ran on another has no versions, and counts as standing."""
    return history.connection.call(pages.of_step(history.connection.database, history.branch, step))


def reach(history: History, step: int) -> int | None:
    """The last version on its own branch that a step wrote, or one within it, or what they left running."""
    query = """
        select max(o.version + coalesce(o.span, 0))
        from unnest(pgfs_data.step_family($1, array[$2::bigint])) member,
             lateral (select version, span from pgfs_data.operation
                      where step = member and workspace = $1 and version <@ (
                          select pgfs_data.timeline($1, branch) from pgfs_data.step where workspace = $1 and id = $2)
                      order by version desc limit 1) o
    """
    connection = history.connection
    last: int | None = connection.call(connection.database.value(query, history.branch.workspace_id, step))
    return last


def moments(history: History, versions: list[int]) -> dict[int, datetime]:
    query = "select version, at from pgfs_data.operation where workspace = $1 and version = any($2)"
    rows = history.connection.call(history.connection.database.fetch(query, history.branch.workspace_id, versions))
    return {row[0]: row[1] for row in rows}


def merges(history: History) -> list[Merged]:
    return history.connection.call(branches.merges(history.connection.database, history.branch.workspace_id, _MERGES))


def pulse(connection: Connection, branch: Branch) -> Pulse:
    """It makes no mount commit, so it may be asked often."""
    query = """
        select b.head, md5(concat_ws(' ', w.next_step, w.next_entry, w.collected_at,
            (select array_agg(head order by id) from pgfs_data.branch where workspace = $1 and deleted_at is null),
            (select array_agg(id || status order by id) from pgfs_data.step
             where branch = $2 and workspace = $1 and ended_at is null),
            (select (count(*), max(created_at)) from pgfs_data.savepoint where workspace = $1 and branch = $2),
            (select max(id) from pgfs_data.seal where workspace = $1)))
        from pgfs_data.workspace w join pgfs_data.branch b on b.workspace = $1 and b.id = $2 where w.id = $1
    """
    if not (row := connection.call(connection.database.row(query, branch.workspace_id, branch.id))):
        raise PgfsError(f"{branch} no longer exists.", "pgfs workspaces")
    waiting = [each.id for each in connection.call(decisions.waiting(connection.database, branch.workspace_id))]
    return Pulse(row[0], f"{row[1]}-{sum(waiting)}", len(waiting))
