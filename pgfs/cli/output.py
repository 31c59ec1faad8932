"""Prints data to stdout, and notes and errors to stderr.

Control characters in stored text are escaped, so that a file's name or content cannot control the terminal.
"""

import functools
import itertools
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO, TypeVar

import msgspec

from pgfs.model.sandboxes import CONFINED
from pgfs.util.text import count as count
from pgfs.util.text import moment as moment
from pgfs.util.text import safe as safe

T = TypeVar("T")

INTERRUPTED = 130
_PROGRESS_SECONDS = 0.1


class ClosedPipe(Exception):
    """Not an OSError, which click would turn into a failure."""


class NeedsOwnProcess(BaseException):
    """Raised in a worker of the command server, before the command has changed or printed anything."""


@functools.lru_cache(1)
def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty()


def styled(text: str, colour: str | None = None, bold: bool = False, dim: bool = False) -> str:
    if not _is_terminal(sys.stdout) or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    import click

    return click.style(text, fg=colour, bold=bold or None, dim=dim or None)


def write(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
    except BrokenPipeError:
        raise ClosedPipe from None


def line(text: str = "") -> None:
    """For text that has been through safe()."""
    write(text.encode() + b"\n")


def say(text: str) -> None:
    line(safe(text))


def paged(lines: Iterable[str]) -> None:
    """Uses a pager on a terminal, except for a sandbox's command, where the pager would offer a shell on the host."""
    if sys.stdout.isatty() and sys.stdin.isatty() and CONFINED not in os.environ:
        import click

        os.environ.setdefault("LESS", "FRX")
        rest = iter(lines)
        if (first := next(rest, None)) is not None:  # click ends the last line itself
            click.echo_via_pager(itertools.chain([first], ("\n" + text for text in rest)), color=True)
    else:
        for text in lines:
            line(text)


def flush() -> None:
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        raise ClosedPipe from None


def to_stderr(text: str) -> None:
    if sys.stderr:
        sys.stderr.buffer.write(text.encode())
        sys.stderr.flush()


def note(text: str) -> None:
    flush()
    to_stderr(safe(text) + "\n")


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """On a terminal, one line of stderr that is rewritten as work goes on and cleared at its end, or by ""."""
    due, shown = time.monotonic() + _PROGRESS_SECONDS, ""

    def rewrite(text: str) -> None:
        nonlocal shown
        to_stderr(f"\r{text.ljust(len(shown))}\r")
        shown = text

    def show(text: str) -> None:
        nonlocal due
        if (time.monotonic() >= due if text else shown) and sys.stderr.isatty():
            rewrite(safe(text))
            due = time.monotonic() + _PROGRESS_SECONDS * bool(text)

    try:
        yield show
    finally:
        if shown:
            rewrite("")


def failure(cause: str, hint: str) -> None:
    to_stderr(f"pgfs: {safe(cause)}\nhint: {safe(hint)}\n")


def json(value: object) -> None:
    write(msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")


def json_array(items: Iterable[object]) -> None:
    """Prints a JSON array as its items arrive, one on each line."""
    separator = b"[\n"
    for item in items:
        write(separator + msgspec.json.encode(item))
        separator = b",\n"
    write(b"[]\n" if separator == b"[\n" else b"\n]\n")


def feed(pages: Iterable[list[T]], as_json: bool, lines: Callable[[list[T]], Iterable[str]]) -> None:
    """Prints pages as they arrive, until interrupted. As JSON, each item is one line."""
    import select

    reader = select.poll()
    reader.register(sys.stdout, 0)  # errors only: a quiet feed would never learn that its reader has left
    try:
        for page in pages:
            for text in (msgspec.json.encode(item).decode() for item in page) if as_json else lines(page):
                line(text)
            flush()
            if reader.poll(0):
                raise ClosedPipe
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), headings: Sequence[str | None] = ()) -> None:
    """`headings` has a line to print above each row, or None."""
    cells = [[safe("" if cell is None else cell) for cell in row] for row in ([header] if header else []) + list(rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        if headings and number >= bool(header) and (heading := headings[number - bool(header)]):
            line(styled(safe(heading), "cyan"))
        text = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        line(styled(text, bold=True) if header and number == 0 else text)


def command(*words: object) -> str:
    return shlex.join(["pgfs", *map(str, words)])
