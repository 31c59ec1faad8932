import os

import click

from pgfs.cli import output
from pgfs.cli.options import json_option, place, place_options
from pgfs.model.reports import Mounting, spell


@click.command()
@click.argument("target", metavar="DIR")
@click.option("--at", metavar="REF", help="Show the tree as it was then, read-only.")
@click.option("--foreground", is_flag=True, help="Serve it from this process, until it is unmounted or signalled.")
@click.option("--allow-other", is_flag=True, help="Let other users in, as the files' modes permit.")
@click.option("--allow-suid", is_flag=True, help="Honour setuid and setgid bits (root only).")
@click.option("--allow-dev", is_flag=True, help="Let device nodes be opened (root only).")
@json_option
@place_options
def mount(
    target: str, at: str | None, foreground: bool, allow_other: bool, allow_suid: bool, allow_dev: bool, as_json: bool
) -> None:
    """Mount a workspace, or its past.

    DIR, the workspace and the database are created as needed. A directory remembers its workspace,
    and a new one is named after it.
    """
    from pgfs.api import locating, mounting

    directory, workspace, dsn = place()
    options = tuple(name for name, on in (("allow_other", allow_other), ("suid", allow_suid), ("dev", allow_dev)) if on)
    started_inside = locating.absolute(".") == locating.absolute(os.path.join(directory, target))

    def report(done: Mounting) -> None:
        if as_json:
            output.json(done)
        elif done.at:
            output.say(f"Mounted {done.workspace}/{done.branch} as of {spell(done.at)} at {done.path}, read-only.")
        else:
            output.say(f"Mounted {'the new workspace ' * done.created}{done.workspace}/{done.branch} at {done.path}.")
        if started_inside:
            output.note('Your shell is still beneath the mount. Enter it with: cd "$PWD"')
        output.flush()

    done = mounting.mount(
        target, workspace, at=at, dsn=dsn, options=options, foreground=report if foreground else None, start=directory
    )
    if not foreground:
        report(done)
