from collections.abc import Iterator
from typing import get_args

import click

from pgfs.cli import disk_warning, output, values
from pgfs.cli.options import json_option, open_server, open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.model import databases, paths
from pgfs.model.disk_usage import Grouping, Usage
from pgfs.util import sizes

_UNNAMED = {"attachments": "(attachments of savepoints)", "no-step": "(outside any step)", "unknown": "(unknown)"}
_PARTS = {
    "database": "the private server: all workspaces, with indexes and unused room",
    "wal": "its write-ahead log",
    "ballast": "ballast: a reserve that pgfs frees when the disk is full",
    "spool": "spools of mounts",
    "cache": "the disk cache",
    "logs": "logs",
    "other": "other files",
}


@click.command(cls=Command)
@click.argument("path", type=values.PATH, required=False)
@click.option("--by", type=click.Choice(get_args(Grouping)), default="path", help="What to group by. Default: path.")
@click.option("--depth", type=int, metavar="N", help="Show paths N levels below PATH. Default: 1.")
@click.option("-n", "--limit", type=int, default=100, metavar="N", help="Show the N largest rows. Default: 100.")
@click.option("--all", "lists_all", is_flag=True, help="Show every row.")
@click.option(
    "--totals/--no-totals",
    default=None,
    help="With PATH, also add up the rest of the workspace, which takes longer. Default: only with --json.",
)
@click.option("--expand", is_flag=True, help="With --depth, also list the paths inside generated directories.")
@json_option
@place_options
def du(
    path: str | None,
    by: Grouping,
    depth: int | None,
    limit: int,
    lists_all: bool,
    totals: bool | None,
    expand: bool,
    as_json: bool,
) -> None:
    """Show what takes space, and how much deleting it would free.

    FREES is the space that only this row uses. SHARED is the space that the row uses together with something
    else. For paths, the sum of the two is also split into content that this branch has now (LIVE), content of
    earlier versions and other branches (HISTORY), and METADATA. Only `pgfs gc` and `pgfs purge` give space
    back. Generated paths, such as those that git ignores, come after the sources.

    Without PATH, a second table shows what takes the disk space in PGFS_HOME.

    Examples:
        pgfs du --depth 2
        pgfs du --by actor
    """
    from pgfs.api.admin import usage

    most = None if lists_all else limit
    totals = path is None or (as_json if totals is None else totals)
    usage.check(path, by, depth, most)
    if by == "workspace":
        report = usage.of_workspaces(open_server(), most)
    else:
        report = usage.du(
            open_workspace().history(), path, by=by, depth=depth, limit=most, totals=totals, expand=expand or as_json
        )
    if path is None:
        report = usage.with_home(report)
    if as_json:
        output.json(report)
        return
    header = ["FREES", "SHARED", "LIVE", "HISTORY", "METADATA"][: {"path": 5, "workspace": 1}.get(by, 2)]
    rows = [
        [*(cell.rjust(10) for cell in [*cells, *[""] * len(header)][: len(header)]), name]
        for name, cells in [(by.upper(), header), *_rows(report, totals or report.path == "/")]
    ]
    output.table(rows[1:], rows[0])
    if home := report.home:
        lines = [(size, _PARTS[part]) for part, size in home.parts.items() if size]
        lines += [(home.total, "(total)"), (home.usable, f"(room for new data, of {sizes.spell(home.free)} free)")]
        output.line()
        output.table([(sizes.spell(size).rjust(10), name) for size, name in lines], ["ON DISK".rjust(10), "PGFS_HOME"])
    disk_warning.note(report.disk)


def _rows(report: Usage, is_whole: bool) -> Iterator[tuple[str, list[str]]]:
    for row in sorted(report.rows, key=lambda row: row.generated):
        figures = (row.frees, row.shared, row.live, row.history, row.metadata)
        name = _UNNAMED[row.kind] if row.name is None else row.name + " (generated)" * row.generated
        if row.kind == "path" and report.path == "/" and (owner := databases.name_in(paths.in_tree(row.name or ""))):
            name = f"(database {owner})"
        yield name, [sizes.spell(n) for n in figures if n is not None]
    if report.omitted_rows:
        yield f"({output.count(report.omitted_rows, 'smaller row')}; --all lists them)", [sizes.spell(report.omitted)]
    for name, size in (
        ("(shared, counted once)", report.shared),
        (f"(outside {report.path})", report.elsewhere),
        ("(unused, until the next gc)", report.unused),
        ("(savepoints, steps and other records)", report.records),
    ):
        if size:
            yield name, [sizes.spell(size)]
    yield "(total)" if is_whole else f"(all of {report.path})", [sizes.spell(report.stored)]
