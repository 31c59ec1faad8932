import os
import sys

import click

from pgfs.cli import output, values
from pgfs.cli.options import json_option, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import UsageError
from pgfs.model.versions import spell


@click.command(cls=Command)
@click.argument("name", required=False)
@click.option("-m", "--message", metavar="TEXT", help="A description of the savepoint.")
@click.option(
    "--meta",
    multiple=True,
    metavar="KEY=VALUE",
    help="Store a key and a value with the savepoint, such as task=fix-login. May be repeated.",
)
@click.option(
    "--expires", metavar="WHEN", help="Let gc remove the savepoint after WHEN: a time, or a duration such as 7d."
)
@click.option(
    "--attach",
    multiple=True,
    type=values.FILE,
    metavar="[NAME=]FILE",
    help="Store a file with the savepoint, such as an agent's transcript. May be repeated.",
)
@click.option("--processes", is_flag=True, help="Also save the sandbox's running processes. This needs CRIU.")
@json_option
@place_options
def savepoint(
    name: str | None,
    message: str | None,
    meta: tuple[str, ...],
    expires: str | None,
    attach: tuple[str, ...],
    processes: bool,
    as_json: bool,
) -> None:
    """Give the current tree a name, to go back to later.

    A savepoint copies nothing. Without NAME, pgfs chooses one such as save-1.

    Examples:
        pgfs savepoint before-agent -m "tests pass"
        pgfs savepoint --expires 7d --attach transcript.jsonl
    """
    from pgfs.api.branches import savepoints

    metadata, files = dict(map(_pair, meta)), dict(map(_attachment, attach))
    if len(metadata) < len(meta) or len(files) < len(attach):
        raise UsageError("A key or an attachment's name is given twice.", "name each once, as in --attach NAME=FILE")
    saved = savepoints.savepoint(
        open_workspace(), name, message, metadata=metadata, expires=expires, attachments=files, processes=processes
    )
    if as_json:
        output.json(saved)
    else:
        output.say(f"Saved {saved.name} at {spell(saved.version)}.")
    for warning in saved.warnings:
        output.note(f"warning: {warning}")


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise UsageError(f'--meta "{text}" is not KEY=VALUE.', "write it as in --meta task=fix-login")
    return key, value


def _attachment(text: str) -> tuple[str, bytes]:
    from pgfs.history import attachments

    name, equals, file = text.partition("=")
    if not equals or "/" in name:
        name, file = os.path.basename(text), text
    try:
        with sys.stdin.buffer if file == "-" else open(place().path(file, "FILE"), "rb") as source:
            attachments.require_room([os.fstat(source.fileno()).st_size])
            return name, source.read(attachments.MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.", "give --attach FILE, or NAME=FILE") from None
