import contextlib
import getpass
import posixpath
import resource
import sys
from itertools import groupby

import click

from pgfs.cli import confirmation, output, values
from pgfs.cli.options import json_option, open_workspace, place_options, yes_option
from pgfs.cli.parsers import Command
from pgfs.errors import PgfsError, UsageError
from pgfs.model.purges import Purge

_LISTED = 20
_MOST_BYTES = 1 << 20


@click.command(cls=Command)
@click.argument("path", type=values.FORMER_PATH, required=False)
@click.option(
    "--matching", metavar="-", help="Read a secret from stdin, and overwrite it everywhere. The value must be -."
)
@yes_option
@click.option("--dry-run", is_flag=True, help="Say what would be purged, and purge nothing.")
@json_option
@place_options
def purge(path: str | None, matching: str | None, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Permanently erase a path or a secret from all history.

    With PATH, pgfs erases every file that was ever at or below that path. It erases them under all their
    names, from every version of every branch, including the current tree.

    With `--matching -`, pgfs reads a secret of at least 8 bytes from stdin, and overwrites it with asterisks
    in file content, in names and in the journal of steps.

    Either way, pgfs then lists the places where a copy may remain, such as backups.

    Examples:
        pgfs purge .env --dry-run
        pgfs purge --matching - < secret.txt
    """
    from pgfs.api.admin import purges

    if matching not in (None, "-"):
        raise UsageError(
            "--matching takes only -, since other users and your shell's history can see arguments.",
            "give the secret on stdin: pgfs purge --matching -",
        )
    workspace = open_workspace()
    here = workspace.path(".")
    secret = _read_secret() if matching and path is None else matching
    with contextlib.suppress(ValueError, OSError):  # it holds a lock for each branch
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def act(is_dry: bool) -> Purge:
        with output.progress() as show:
            return purges.purge(workspace, path, matching=secret, dry_run=is_dry, progress=show)

    if not (yes or dry_run):
        _ask(_summary(act(True), bool(matching), here), bool(matching))
    done = act(dry_run)
    if as_json:
        output.json(done)
    else:
        for line in _summary(done, bool(matching), here) + _remnants(done, here):
            output.say(line)
    if not done.complete:
        output.flush()
        left = next(remnant for remnant in done.remnants if remnant.kind == "objects")
        raise PgfsError(f"The database is purged, but object storage may not be. {left.detail}", left.hint)


def _read_secret() -> bytes:
    if sys.stdin is None:
        return b""
    if sys.stdin.isatty():
        with contextlib.suppress(EOFError):
            return getpass.getpass("Secret (not shown): ").encode(errors="surrogateescape")
        return b""
    given = sys.stdin.buffer.read(_MOST_BYTES)
    return given[:-1].removesuffix(b"\r") if given.endswith(b"\n") else given


def _ask(preview: list[str], has_read_stdin: bool) -> None:
    with contextlib.ExitStack() as stack:
        keyboard = confirmation.terminal()
        if not keyboard and has_read_stdin and sys.stderr and sys.stderr.isatty():
            with contextlib.suppress(OSError):
                keyboard = stack.enter_context(open("/dev/tty"))
        for line in preview if keyboard else ():
            output.note(line)
        confirmation.ask("Purging", "This cannot be undone. Purge?", "Nothing was purged.", keyboard)


def _summary(done: Purge, is_secret: bool, here: str) -> list[str]:
    counts = (done.rows, "row"), (done.chunks, "chunk"), (done.journal_entries, "journal record")
    listed = ", ".join(output.count(*each) for each in (*counts, (done.attachments, "attachment")) if each[0])
    if not listed:
        has_databases = any(each.kind == "development-database" for each in done.remnants)
        return [f"pgfs holds no plain copy of the secret{' outside databases' * has_databases}."]
    verb = ("Would overwrite", "Overwrote") if is_secret else ("Would erase", "Erased")
    what = f"the secret in {listed}" if is_secret else listed
    where = ", at these paths:" if done.paths else "."
    return [f"{verb[not done.dry_run]} {what}{where}", *_indented(done.paths, here, "  ")]


def _remnants(done: Purge, here: str) -> list[str]:
    lines = ["", "Where it may remain:"]
    for (kind, detail, hint), alike in groupby(done.remnants, lambda each: (each.kind, each.detail, each.hint)):
        paths = [each.path for each in alike if each.path]
        lines += [f"  {kind}: {detail}", *_indented(paths, here, "      "), f"    hint: {hint}"]
    return lines


def _indented(paths: list[str], here: str, margin: str) -> list[str]:
    """As the next command would take them."""
    more = [f"and {len(paths) - _LISTED:,} more, which --json lists"] * (len(paths) > _LISTED)
    return [margin + line for line in [posixpath.relpath(path, here) for path in paths[:_LISTED]] + more]
