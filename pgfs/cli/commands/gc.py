import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_server, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.model.retention import Collection
from pgfs.util import sizes
from pgfs.util.text import listed

_NAMES_SHOWN = 10
_WORTH_SAYING = 1 << 20


@click.command(cls=Command)
@click.option("--keep", metavar="DURATION", help="Keep only this much history, overriding the retention settings.")
@click.option(
    "--path", "globs", metavar="GLOB", multiple=True, help="Remove only the old content of files that match GLOB."
)
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and remove nothing.")
@click.option(
    "--compact", is_flag=True, help="Also shrink large tables on disk. Every workspace in the database waits meanwhile."
)
@click.option(
    "--trust-clock",
    is_flag=True,
    help="Judge the age of history by its dates, even after a backup was restored or the clock jumped by over 90 days.",
)
@json_option
@place_options
def gc(
    keep: str | None, globs: tuple[str, ...], dry_run: bool, compact: bool, trust_clock: bool, as_json: bool
) -> None:
    """Thin out old history, and free its space.

    To thin history is to remove the versions that `pgfs retention` no longer keeps. By default a mount does
    this once a day. gc always keeps each branch's current tree, named savepoints, and every tree that is
    mounted. It is safe to interrupt.

    Examples:
        pgfs gc --dry-run
        pgfs gc --keep 1d --path "*.log"
    """
    from pgfs.api.admin import garbage_collection
    from pgfs.api.branches import deletion

    name = place().workspace
    if name and not globs and (deleted := deletion.only_deleted(server := open_server(), name)):
        done = garbage_collection.gc_deleted(server, deleted, keep, dry_run, trust_clock)
    else:
        with output.progress() as show:
            done = garbage_collection.gc(
                open_workspace(),
                keep=keep,
                paths=globs,
                dry_run=dry_run,
                compact=compact,
                trust_clock=trust_clock,
                progress=show,
            )
    if as_json:
        output.json(done)
        return
    lines = _lines(done)
    output.say("There is nothing to remove." if not lines else "Would remove:" if dry_run else "Removed:")
    for line in lines:
        output.say(f"  {line}")
    if done.returned >= _WORTH_SAYING:
        output.say(f"Gave {sizes.spell(done.returned)} back to the disk.")
    if done.moved:
        output.say(f"Moved {sizes.spell(done.moved)} of large files to the bucket.")
    for note in done.notes:
        output.note(note)


def _lines(done: Collection) -> list[str]:
    counted = [
        (done.versions, "version", f", the latest from {output.moment(done.thinned_until)}"),
        (done.files, "file", "' old content" if done.files > 1 else "'s old content"),
        (done.steps, "step", " from the journal"),
        (done.rows, "row", " of history"),
        (done.chunks, "chunk", f" of content, {sizes.spell(done.bytes)}"),
        (done.objects, "object", f" from the bucket, {sizes.spell(done.object_bytes)}"),
    ]
    named = [
        (done.savepoints, "savepoints"),
        (done.branches, "deleted branches"),
        (done.workspaces, "deleted workspaces"),
    ]
    return [output.count(count, noun) + rest for count, noun, rest in counted if count] + [
        f"{noun}: {listed(names, _NAMES_SHOWN)}" for names, noun in named if names
    ]
