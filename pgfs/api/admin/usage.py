"""`pgfs du`: what takes up the stored space."""

import math
from typing import get_args

from msgspec.structs import replace

from pgfs.api import disk
from pgfs.api.connection import ServerConnection
from pgfs.api.history import History, catch_up
from pgfs.errors import PgfsError, UsageError
from pgfs.history import usage
from pgfs.model.disk_usage import Grouping, Usage
from pgfs.model.paths import PathLike

DEFAULT_LIMIT = 100
_DEEPEST, _MOST_ROWS = 1 << 16, 1 << 62


def du(
    history: History,
    path: PathLike | None = None,
    *,
    by: Grouping = "path",
    depth: int | None = None,
    limit: int | None = DEFAULT_LIMIT,
    totals: bool = True,
) -> Usage:
    """The stored bytes of all branches, in rows. Each row says how much it shares, and how much deleting it would free.

    By path, the rows are `depth` levels below `path`: by default one level below the current directory. With another
    grouping, `path` limits the count to the files below it. Only the `limit` largest rows are listed; None lists all.
    Without `totals`, nothing outside the path is added up, so the time does not grow with the workspace.
    """
    check(path, by, depth, limit)
    connection = history.connection
    if by == "workspace":
        return of_workspaces(connection, limit)
    top = "/" if path is None and by != "path" else history.tree_path("." if path is None else path)
    levels, most = 1 if depth is None else min(depth, _DEEPEST), limit and min(limit, _MOST_ROWS)
    report = connection.call(usage.within(connection.database, history.branch, by, top, levels, most, totals))
    if not report.rows:
        raise PgfsError(f"Nothing is stored for {top}, now or in history.", "pgfs du lists the paths that take space")
    return report


def of_workspaces(connection: ServerConnection, limit: int | None = DEFAULT_LIMIT) -> Usage:
    if connection.is_uncreated:
        return Usage("workspace", None, [], 0)
    catch_up(connection)
    return connection.call(usage.of_workspaces(connection.database, limit))


def with_home(report: Usage) -> Usage:
    return replace(report, disk=disk.warning(math.inf), home=disk.home_usage())


def check(path: PathLike | None, by: Grouping, depth: int | None, limit: int | None) -> None:
    if by not in get_args(Grouping):
        raise UsageError(f"Space cannot be grouped by {by!r}.", f"choose from {', '.join(get_args(Grouping))}")
    if by == "workspace" and path is not None:
        raise UsageError(
            "A path cannot be combined with grouping by workspace.", "leave it out, or group by something else"
        )
    if depth is not None and (by != "path" or depth < 0):
        raise UsageError("A depth must be 0 or more, and needs grouping by path.", "pgfs du --by path --depth 2")
    if limit is not None and limit < 1:
        raise UsageError("The limit is at least 1.", "--all lists every row")
