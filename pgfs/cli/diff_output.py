"""Prints differences between trees, in git's formats."""

from collections.abc import Iterable, Iterator

from pgfs.cli import output
from pgfs.model import paths
from pgfs.model.changes import Conflict, Difference
from pgfs.model.git.patches import Patch, quoted
from pgfs.model.overview import LISTED_FOLDS, Overview
from pgfs.util.text import listed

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


def print_changes(found: Overview, most: int | None = None, rest: str = "--json lists them all") -> None:
    """`rest` says how to see those that are left out or folded."""
    for changes in (found.sources, found.valuable):
        for change in changes[:most]:
            output.line(name_status(change))
        if most is not None and len(changes) > most:
            output.say(f"... and {len(changes) - most:,} more: {rest}")
    for line in folded_lines(found, rest):
        output.line(line)


def folded_lines(found: Overview, opener: str, most: int | None = LISTED_FOLDS) -> Iterator[str]:
    """They begin with #, so that `git apply` passes over them."""
    return (f"# {output.safe(line)}" for line in found.folded_lines(most, opener))


def print_conflicts(conflicts: Iterable[Conflict]) -> None:
    rows = []
    for each in conflicts:
        place = each.path.rpartition("/")[2] if each.kind == "database" else each.path.lstrip("/") or "."
        rows += [(each.kind, shown_path(place), each.reason)]
        rows += [("", "", each.choices)] * bool(each.choices)
    output.table(rows)


def _names(difference: Difference) -> list[str]:
    ending = "/" * (difference.kind == "directory")
    return [shown_path((path.lstrip("/") or ".") + ending) for path in (difference.old_path, difference.path) if path]


def statistics(patches: Iterable[Patch]) -> Iterator[str]:
    rows = []
    for patch in patches:
        old, new = (side.size if side else 0 for side in (patch.old, patch.new))
        sizes = f"{'Unreadable' if patch.is_withheld else 'Bin'} {old} -> {new} bytes"
        rows.append((name(patch.difference), sizes if patch.is_binary else None, *patch.counts()))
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
        self._binaries: list[str] = []

    def watch(self, patches: Iterable[Patch], exact_modes: bool) -> Iterator[Patch]:
        for patch in patches:
            if not patch.is_complete(exact_modes):
                self._count += 1
                if len(self._examples) < _EXAMPLES:
                    self._examples.append(name(patch.difference))
            elif patch.is_binary and not patch.is_withheld:
                self._binaries.append(name(patch.difference))
            yield patch

    def report_unasked(self, found: Overview) -> None:
        """For a patch that was made without --binary."""
        folded = sum(len(fold.differences) for fold in found.folds)
        directories = [f"{fold.path[1:] or '.'}/" for fold in found.folds]
        parts = [f"{output.count(folded, 'generated path')} (in {listed(directories, _EXAMPLES)})"] * bool(folded)
        if binaries := self._binaries:
            parts.append(f"the content of {output.count(len(binaries), 'binary file')} ({listed(binaries, _EXAMPLES)})")
        if parts:
            output.note(f"The patch leaves out {', and '.join(parts)}. For a whole patch to apply, add --binary.")

    def report(self) -> None:
        if self._count:
            examples = ", ".join(self._examples + ["..."] * (self._count > _EXAMPLES))
            output.note(
                f"The patch leaves out {output.count(self._count, 'change')} that git cannot apply ({examples}): "
                "git skips .git, empty directories, special files, and all permissions but execute. "
                "--name-status lists every change."
            )
