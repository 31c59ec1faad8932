"""Differences between trees, as git prints them."""

from collections.abc import Iterable, Iterator

from pgfs.cli import output
from pgfs.model import paths
from pgfs.model.patches import Patch, quoted
from pgfs.model.reports import Difference

_BAR = 40
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def name(difference: Difference) -> str:
    path = difference.path.lstrip("/") or "."
    path += "/" * (difference.kind == "directory")
    raw = paths.as_bytes(path)
    return path if path.isprintable() and raw == path.encode() and not {'"', "\\"} & set(path) else quoted(raw).decode()


def name_status(difference: Difference) -> str:
    return f"{difference.change[0].upper()}\t{name(difference)}"


def statistics(patches: Iterable[Patch]) -> Iterator[str]:
    rows = []
    for patch in patches:
        old, new = (side.size if side else 0 for side in (patch.old, patch.new))
        rows.append((name(patch.difference), f"Bin {old} -> {new} bytes" if patch.is_binary else None, *patch.counts()))
    if not rows:
        return
    width, most = max(len(row[0]) for row in rows), max(row[2] + row[3] for row in rows)
    for path, binary, added, removed in rows:
        plus, minus = (-(-lines * _BAR // max(most, _BAR)) for lines in (added, removed))
        bar = output.styled("+" * plus, "green") + output.styled("-" * minus, "red")
        yield f" {path:{width}} | {binary or f'{added + removed:{len(str(most))}} {bar}'}".rstrip()
    insertions, deletions = sum(row[2] for row in rows), sum(row[3] for row in rows)
    totals = [f"{len(rows)} file{'s' * (len(rows) != 1)} changed"]
    for lines, noun, mark in ((insertions, "insertion", "+"), (deletions, "deletion", "-")):
        if lines or not insertions + deletions:
            totals.append(f"{lines} {noun}{'s' * (lines != 1)}({mark})")
    yield " " + ", ".join(totals)


def for_terminal(patches: Iterable[Patch]) -> Iterator[str]:
    for patch in patches:
        in_hunk = False
        for raw in patch.lines():
            text = output.safe(raw[:-1].decode("utf-8", "backslashreplace"), keep="\t")
            in_hunk = text.startswith("@@") or (in_hunk and not text.startswith("diff "))
            yield output.styled(text, _COLOURS.get(text[0])) if in_hunk else output.styled(text, bold=True)
