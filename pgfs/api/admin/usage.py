"""`pgfs du`: what takes up the stored space."""

import math
from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from pgfs.api import disk
from pgfs.api.connection import ServerConnection
from pgfs.api.history import History, catch_up
from pgfs.api.reading import overview
from pgfs.errors import PgfsError, UsageError
from pgfs.history import usage
from pgfs.history.databases.timeline import DatabaseTimeline
from pgfs.history.generated import valuable
from pgfs.history.generated.classifier import Generated
from pgfs.model import databases, paths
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
    expand: bool = True,
) -> Usage:
    """The stored bytes of all branches, in rows. Each row says how much it shares, and how much deleting it would free.

    By path, the rows are `depth` levels below `path`: by default one level below the current directory. With another
    grouping, `path` limits the count to the files below it. Only the `limit` largest rows are listed; None lists all.
    Without `totals`, nothing outside the path is added up, so the time does not grow with the workspace.
    Without `expand`, a generated directory below `path` is one row, whatever the depth.
    """
    check(path, by, depth, limit)
    connection = history.connection
    if by == "workspace":
        return of_workspaces(connection, limit)
    top = "/" if path is None and by != "path" else history.tree_path("." if path is None else path)
    levels, most = 1 if depth is None else min(depth, _DEEPEST), limit and min(limit, _MOST_ROWS)

    def measured(most: int | None, totals: bool, whole: Sequence[str] = ()) -> Usage:
        return connection.call(usage.within(connection.database, history.branch, by, top, levels, most, totals, whole))

    whole = set[str]()
    if by == "path" and levels > 1 and not expand:
        found = _generated(history, measured(None, False), top)
        whole = {spelled for name, each in found.items() if (spelled := paths.spelled(each.top)) != name}
    if by == "path" and levels and top == "/":
        timeline = connection.call(DatabaseTimeline.load(connection.database, history.branch.workspace_id))
        whole |= set(map(databases.directory_of, timeline.names))
    report = measured(most, totals, sorted(whole))
    if not report.rows:
        raise PgfsError(f"Nothing is stored for {top}, now or in history.", "pgfs du lists the paths that take space")
    found = _generated(history, report, top) if by == "path" else {}
    return replace(report, rows=[replace(row, generated=row.name in found) for row in report.rows])


def _generated(history: History, report: Usage, top: str) -> dict[str, Generated]:
    """Inside a generated directory that was asked for, nothing counts. A row does not say if it is a directory."""
    classify, names = overview.generated(history, history.version("now")), [row.name for row in report.rows if row.name]
    found = classify((name, False) for name in names if name != "/") | classify((name, True) for name in names)
    return {
        name: each
        for name, each in found.items()
        if not (paths.contains(paths.spelled(each.top), top) or valuable.stands_out(paths.in_tree(name), each))
    }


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
