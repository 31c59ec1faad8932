import os

import click

from pgfs.cli import output
from pgfs.cli.options import json_option, place, place_options


@click.command()
@click.argument("target", metavar="DIR")
@click.option("--force", is_flag=True, help="Even if it is in use or the database is away. No write is lost.")
@json_option
@place_options
def unmount(target: str, force: bool, as_json: bool) -> None:
    """Commit everything, then unmount."""
    from pgfs.api import locating, mounting

    directory, _, dsn = place()
    path = locating.absolute(os.path.join(directory, target))
    os.chdir("/")  # or this process itself would keep the mount busy
    done = mounting.unmount(path, force, dsn)
    if as_json:
        output.json(done)
    else:
        output.say(f"Unmounted {done.path}.")
    if done.spooled_operations:
        waiting = output.count(done.spooled_operations, "operation")
        output.note(f"The spool keeps {waiting} until a command next reaches the database.")
    if done.rescue_branch:
        output.note(f"Another writer had taken over, so its last changes are on branch {done.rescue_branch}.")
