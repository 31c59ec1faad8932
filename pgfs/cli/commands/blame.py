import re

import click

from pgfs.cli import output, values
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import UsageError
from pgfs.model.history import BlameLine
from pgfs.model.versions import spell


@click.command(cls=Command)
@click.argument("path", type=values.FORMER_PATH)
@click.option("--at", type=values.REF, help="Show the file as it was at REF.")
@click.option("-L", "--lines", "span", metavar="FIRST[,LAST]", help="Only these lines: 10,20 or 10,+5 or 10, or ,20.")
@json_option
@place_options
def blame(path: str, at: str | None, span: str | None, as_json: bool) -> None:
    """Show who wrote each line of a file, when, and in which task.

    A line keeps its author when the file is renamed, saved again, merged or restored. Changes that were
    rolled back are ignored.

    Examples:
        pgfs blame src/main.py -L 10,20
    """
    from pgfs.api.reading.blame import blame

    first, last = _parse(span) if span is not None else (None, None)
    workspace = open_workspace()
    past = workspace.location.record.at if workspace.location else None
    ref = at if at is not None else spell(past) if past else "now"
    lines = blame(workspace.history(), path, ref, first=first, last=last)
    if as_json:
        output.json_array(lines)
        return
    labels = {
        _key(line): (
            spell(line.version),
            output.moment(line.at),
            "or earlier" if line.older else output.safe(f"{line.actor or '?'} ({line.process or '?'})"),
            f"step {line.step}" + f", task {line.task}" * bool(line.task) if line.step else "",
            output.safe(line.branch),
        )
        for line in {_key(line): line for line in lines}.values()
    }
    widths = [max(map(len, column)) for column in zip(*labels.values(), strict=True)]
    shown = 5 if any(line.branch != workspace.branch.name for line in lines) else 4

    def margin(cells: tuple[str, ...]) -> str:
        version, *rest = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)][:shown]
        return "  ".join([output.styled(version, "yellow"), *filter(None, rest)])

    margins = {version: margin(cells) for version, cells in labels.items()}
    digits = len(str(lines[-1].line)) if lines else 0
    texts = (output.safe(line.text.removesuffix("\r"), keep="\t") for line in lines)
    output.paged(f"{margins[_key(line)]}  {line.line:{digits}}  {t}" for line, t in zip(lines, texts, strict=True))


def _key(line: BlameLine) -> tuple[str, bool]:
    return line.version, line.older


def _parse(span: str) -> tuple[int, int | None]:
    """Reads -L as git does: without a last line, the range goes to the end of the file."""
    match = re.fullmatch(r"([0-9]{1,18})?(?:,(\+)?([0-9]{1,18})?)?", span.strip())
    if not match or not (match[1] or match[3]) or (match[2] and not match[3]):
        raise UsageError(f'"{span}" is not a range of lines.', "write -L 10,20 or -L 10,+5")
    first = int(match[1] or 1)
    return first, None if match[3] is None else int(match[3]) + (first - 1 if match[2] else 0)
