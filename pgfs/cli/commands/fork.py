import click

from pgfs.cli import output, process_output, values
from pgfs.cli.options import json_option, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.model.versions import spell


@click.command(cls=Command)
@click.argument("name")
@click.option("--at", type=values.REF, help="Start from the tree at REF. Default: now.")
@click.option("--mount", type=values.DIR, help="Also mount the new branch at DIR.")
@json_option
@place_options
def fork(name: str, at: str | None, mount: str | None, as_json: bool) -> None:
    """Start a new branch, without copying any file.

    The new branch has the whole tree, including files that git ignores. Changes to it never affect the branch
    that it came from. If you fork from a savepoint that was taken with --processes, those processes run in
    the fork too.

    Examples:
        pgfs fork try-1
        pgfs fork try-2 --at before-agent --mount ~/try-2
    """
    from pgfs.api.mounts import early_start

    directory = None if mount is None else place().path(mount, "--mount")
    with early_start.daemon_for(directory):
        from pgfs.api.branches import forks

        made = forks.fork(open_workspace(), name, at=at, mount=directory)
    if as_json:
        output.json(made)
    else:
        where = f", and mounted it at {made.mount}" if made.mount else ""
        output.say(f"Forked {made.workspace}/{made.branch} from {made.parent} at {spell(made.base)}{where}.")
    for warning in made.warnings:
        output.note(f"warning: {warning}")
    process_output.report(made.processes, as_json)
