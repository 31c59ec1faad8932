"""Prints differences between trees, in git's formats."""

from collections.abc import Iterable, Iterator, Sequence

from pgfs.cli import output
from pgfs.model import paths
from pgfs.model.changes import Conflict, Difference
from pgfs.model.git.patches import Patch, quoted

_BAR = 40
_EXAMPLES = 3
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def shown_path(path: str) -> str:
    """Quoted as git does, unless it is plain text."""
    raw = paths.as_bytes(path)
    return path if path.isprintable() and raw == path.encode() and not {'"', "\\"} & set(path) else quoted(raw).decode()


def name(difference: Difference) -> str:
    return " => ".join(_names(difference))


def name_status(difference: Difference) -> str:
    score = "" if difference.similarity is None else f"{difference.similarity:03}"
    return "\t".join([difference.change[0].upper() + score, *_names(difference)])


def print_changes(changes: Sequence[Difference], most: int | None = None, rest: str = "--json lists them all") -> None:
    """`rest` says how to see those that are left out."""
    for change in changes[:most]:
        output.line(name_status(change))
    if most is not None and len(changes) > most:
        output.say(f"... and {len(changes) - most:,} more: {rest}")


def print_conflicts(conflicts: Iterable[Conflict]) -> None:
    rows = []
    for each in conflicts:
        rows += [(each.kind, shown_path(each.path.lstrip("/") or "."), each.reason)]
        rows += [("", "", each.choices)] * bool(each.choices)
    output.table(rows)


def _names(difference: Difference) -> list[str]:
    ending = "/" * (difference.kind == "directory")
    return [shown_path((path.lstrip("/") or ".") + ending) for path in (difference.old_path, difference.path) if path]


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


def for_terminal(patches: Iterable[Patch], binary: bool) -> Iterator[str]:
    for patch in patches:
        in_hunk = False
        for raw in patch.lines(binary, exact_modes=True):
            text = output.safe(raw[:-1].decode("utf-8", "backslashreplace"), keep="\t")
            in_hunk = text.startswith("@@") or (in_hunk and not text.startswith("diff "))
            yield output.styled(text, _COLOURS.get(text[:1])) if in_hunk else output.styled(text, bold=True)


class Omissions:
    """Collects and reports the changes that a git patch cannot express."""

    def __init__(self) -> None:
        self._count = 0
        self._examples: list[str] = []

    def watch(self, patches: Iterable[Patch], exact_modes: bool) -> Iterator[Patch]:
        for patch in patches:
            if not patch.is_complete(exact_modes):
                self._count += 1
                if len(self._examples) < _EXAMPLES:
                    self._examples.append(name(patch.difference))
            yield patch

    def report(self) -> None:
        if self._count:
            examples = ", ".join(self._examples + ["..."] * (self._count > _EXAMPLES))
            output.note(
                f"The patch leaves out {output.count(self._count, 'change')} that git cannot apply ({examples}): "
                "git skips .git, empty directories, special files, and all permissions but execute. "
                "--name-status lists every change."
            )
