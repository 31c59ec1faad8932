import itertools
import os
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import click

from pgfs.cli import output, values
from pgfs.cli.options import filter_options, json_option, limit_option, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import UsageError
from pgfs.model import paths
from pgfs.model.databases import described
from pgfs.model.history import LogEntry, Removal
from pgfs.model.overview import Folded, ref_before
from pgfs.model.versions import spell

T = TypeVar("T")
E = TypeVar("E", LogEntry, Removal)

_ENTRIES_BEFORE_FEED = 10
_LINES_PER_WRITE, _SECONDS_PER_WRITE = 100, 0.1
_OPENER = "--expand lists them"


@click.command(cls=Command)
@click.argument("path", type=values.FORMER_PATH, required=False)
@click.option("--actor", type=values.ACTOR, metavar="NAME", help="Only this actor's operations.")
@click.option("--since", type=values.REF, help="Only operations after REF.")
@click.option("--until", type=values.REF, help="Only operations up to REF.")
@click.option(
    "--kind", multiple=True, metavar="KIND[,KIND]", help="Only these kinds of operation, such as rename or merge."
)
@click.option("--deleted", is_flag=True, help="List deleted files, each with the REF to restore it from.")
@click.option(
    "-f",
    "--follow",
    is_flag=True,
    help="Keep printing changes as they happen, oldest first. With --json, print one object per line.",
)
@click.option(
    "--expand",
    is_flag=True,
    help="List every write, part of an edit, save and change to a generated file on a line of its own.",
)
@filter_options
@limit_option
@json_option
@place_options
def log(
    path: str | None,
    actor: str | None,
    since: str | None,
    until: str | None,
    kind: tuple[str, ...],
    deleted: bool,
    follow: bool,
    expand: bool,
    exclude: tuple[str, ...],
    ignored: bool,
    limit: int | None,
    as_json: bool,
) -> None:
    """Show every change and who made it, newest first.

    With PATH, this shows only changes to that file or below that directory, including those made under its
    earlier names. A merge, restore, import, undo or redo is shown as one line. So is a series of writes to
    one file, or of changes in one generated directory, except in JSON.

    Examples:
        pgfs log src --since "1h ago"
        pgfs log --deleted -n 10
    """
    from pgfs.api.reading import log, log_folding

    if follow and (deleted or until is not None):
        hint = "pgfs log --follow --kind unlink,rmdir" if deleted else "leave out one of them"
        raise UsageError(f"--follow does not go with {'--deleted' if deleted else '--until'}.", hint)
    history, kinds = open_workspace().history(), [name for names in kind for name in names.split(",")]

    options: dict[str, Any] = {
        "actor": actor,
        "since": since,
        "kinds": kinds,
        "expand": expand,
        "exclude": exclude,
        "ignored": ignored,
    }

    def folded(entries: Iterable[E]) -> Iterable[E | Folded[E]]:
        return entries if expand else log_folding.fold(history, entries, history.tree_path(path) if path else None)

    def lines(entries: Iterable[LogEntry | Folded[LogEntry]]) -> Iterator[str]:
        return _lines(entries, history.branch.name, expand)

    def latest(read: Callable[..., Iterator[E]]) -> Iterator[E | Folded[E]]:
        """A folded line counts as one. With a limit the query is cheaper, so it reads on only if there is a fold."""
        found = read(history, path, limit=limit, until=until, **options)
        if as_json:
            return found
        if limit is None:
            return iter(folded(found))
        first = list(folded(found))
        if not any(isinstance(each, Folded) for each in first):
            return iter(first)
        return itertools.islice(folded(read(history, path, until=until, **options)), limit)

    if follow:
        limit = _ENTRIES_BEFORE_FEED if limit is None and since is None else limit
        output.feed(log.follow(history, path, limit=limit, **options), as_json, lines)
    elif deleted:
        _show_removals(latest(log.deleted), as_json, history.tree_path("."), path)
    elif not _show(latest(log.log), as_json, lines) and not as_json:
        output.note("No operation matches.")


def _show(items: Iterator[T], as_json: bool, lines: Callable[[Iterable[T]], Iterator[str]]) -> T | None:
    """Returns the first item."""
    first = list(itertools.islice(items, 1))  # so that an error comes before a pager
    if as_json:
        output.json_array(itertools.chain(first, items))
    elif first:
        output.paged(_in_blocks(lines(itertools.chain(first, items))))
    return first[0] if first else None


def _in_blocks(lines: Iterator[str]) -> Iterator[str]:
    """A line that stands for many operations is slow to come, so a block also ends after some time."""
    block, due = [], time.monotonic() + _SECONDS_PER_WRITE
    for line in lines:
        block.append(line)
        if len(block) == _LINES_PER_WRITE or time.monotonic() > due:
            yield "\n".join(block)
            block, due = [], time.monotonic() + _SECONDS_PER_WRITE
    if block:
        yield "\n".join(block)


def _show_removals(removals: Iterator[Removal | Folded[Removal]], as_json: bool, here: str, path: str | None) -> None:
    """Paths are relative to `here`, as restore takes them."""
    latest = _show(removals, as_json, lambda found: (_removal_line(gone, here) for gone in found))
    if as_json:
        return
    if latest:
        latest = latest.entries[0] if isinstance(latest, Folded) else latest
        relative = os.fsdecode(paths.as_bytes(posixpath.relpath(latest.path, here)))
        command = place().command("restore", latest.ref, "./" * relative.startswith("-") + relative)
        output.note(f"The first column is a ref that still has the file. To bring back the latest: {command}")
    elif path:
        output.note(f"No removal matches. To see whether it was moved: {place().command('log', path)}")
    else:
        output.note("No removal matches.")


def _lines(entries: Iterable[LogEntry | Folded[LogEntry]], branch: str, expand: bool) -> Iterator[str]:
    def run_of(entry: LogEntry | Folded[LogEntry]) -> object:
        if isinstance(entry, Folded):
            return entry.entries[0].version
        folds = entry.kind == "write" and not entry.savepoints and not expand
        return (entry.path, entry.pid, entry.in_effect, entry.branch) if folds else entry.version

    for run in (run for _, run in itertools.groupby(entries, run_of)):
        first, more = next(run), sum(1 for _ in run)
        entry = first.entries[0] if isinstance(first, Folded) else first
        remarks = [f"{more + 1} writes"] * bool(more) + [f"in the {entry.via}"] * bool(entry.via)
        remarks += [f"step {entry.step}"] * bool(entry.step) + ["thinned"] * entry.thinned
        remarks += [f"on {entry.branch}"] * (entry.branch != branch) + ["rolled back"] * (not entry.in_effect)
        names = "".join(output.styled(f" [{output.safe(name)}]", "green") for name in entry.savepoints)
        if isinstance(first, Folded):
            yield (
                _line(
                    spell(entry.version),
                    entry,
                    f"{first.path.rstrip('/')}/: {first.summary}",
                    [*remarks, _OPENER],
                    "folded",
                )
                + names
            )
        else:
            yield _line(spell(entry.version), entry, _subject(entry), remarks) + names


def _subject(entry: LogEntry) -> str:
    path = f"{entry.old_path} -> {entry.path}" if entry.old_path else entry.path
    changed = [described(name, entry.change or "modified") for name in entry.databases]
    if changed and entry.changes is None:
        return changed[0]
    if entry.changes is None and not entry.target:
        return path
    if entry.kind in ("fork", "rescue"):
        return f"{entry.branch} from {_source(entry)}"
    if entry.change:
        effect = f"{entry.change} {path}"
    elif entry.changes is not None:
        effect = (
            ", ".join([f"{count:,} {change}" for change, count in entry.changes.items()] + changed) or "no file changed"
        )
        effect += f" in {path}" * (path != "/")
    else:
        effect = ""
    words = [f"of {spell(entry.reverses)}"] if entry.reverses else []
    if entry.target or (entry.source and not entry.reverses):
        words.append(f"{'to' if entry.target else 'from'} {_source(entry)}")
    return ": ".join(filter(None, [", ".join(words), effect]))


def _source(entry: LogEntry) -> str:
    version = spell(entry.source or entry.target or "")
    name = entry.source_savepoint
    if entry.source_branch != entry.branch:
        name = f"{entry.source_branch}@{name}" if name else entry.source_branch
    return f"{name} ({version})" if name else version


def _removal_line(gone: Removal | Folded[Removal], here: str) -> str:
    if isinstance(gone, Folded):
        subject = f"{posixpath.relpath(gone.path, here)}/: {gone.summary}"
        return _line(ref_before(gone), gone.entries[0], subject, [_OPENER], "folded")
    remarks = [output.count(gone.size, "byte")] if gone.size is not None and gone.file_kind == "file" else []
    remarks += ["renamed over"] if gone.kind == "rename" else ["there again"] * gone.exists
    return _line(gone.ref, gone, posixpath.relpath(gone.path, here) + "/" * (gone.file_kind == "directory"), remarks)


def _line(ref: str, entry: LogEntry | Removal, subject: str, remarks: list[str], kind: str = "") -> str:
    who = output.safe(f"{entry.actor or '?'} ({entry.process or '?'})")
    what = output.safe(subject) + (output.styled(output.safe(f" ({', '.join(remarks)})"), dim=True) if remarks else "")
    when = output.moment(entry.at, precise=True)
    return f"{output.styled(ref, 'yellow')}  {when}  {who:18}  {kind or entry.kind:8}  {what}"
