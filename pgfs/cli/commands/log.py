import itertools
from collections.abc import Iterable, Iterator

import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.model.reports import LogEntry, spell


@click.command()
@click.argument("path", required=False)
@click.option("--actor", metavar="NAME", help="Only this actor's operations.")
@click.option("--since", metavar="REF", help="Only operations after REF.")
@click.option("-n", "--limit", type=click.IntRange(0), metavar="N", help="Only the latest N operations.")
@json_option
@place_options
def log(path: str | None, actor: str | None, since: str | None, limit: int | None, as_json: bool) -> None:
    """Show what happened, newest first.

    With PATH, only to it and below it. A run of writes to one file takes one line, except in JSON.
    """
    entries = open_workspace().history().log(path, actor, since, limit)
    first = list(itertools.islice(entries, 1))  # so that an error comes before a pager
    if as_json:
        output.json_array(itertools.chain(first, entries))
    elif first:
        output.paged(_lines(itertools.chain(first, entries)))
    else:
        output.note("No operation matches.")


def _lines(entries: Iterable[LogEntry]) -> Iterator[str]:
    def run_of(entry: LogEntry) -> object:
        folds = entry.kind == "write" and not entry.savepoints
        return (entry.path, entry.pid, entry.in_effect) if folds else entry.version

    for _, run in itertools.groupby(entries, run_of):
        entry, *more = run
        who = output.safe(f"{entry.actor or '?'} ({entry.process or '?'})")
        what = f"{'to' if entry.kind == 'rollback' else 'from'} {spell(entry.target)}" if entry.target else entry.path
        what = output.safe(f"{entry.old_path} -> {what}" if entry.old_path else what)
        what += f" ({len(more) + 1} writes)" if more else ""
        what += output.styled(" (rolled back)", dim=True) if not entry.in_effect else ""
        what += "".join(output.styled(f" [{output.safe(name)}]", "green") for name in entry.savepoints)
        version, at = output.styled(spell(entry.version), "yellow"), output.moment(entry.at, precise=True)
        yield f"{version}  {at}  {who:18}  {entry.kind:8}  {what}"
