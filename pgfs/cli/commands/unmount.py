import click

from pgfs import chdir
from pgfs.cli import mount_output, output, values
from pgfs.cli.options import json_option, place, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("target", type=values.DIR, metavar="[DIR]", required=False)
@click.option("--all", "everything", is_flag=True, help="Unmount everything, until the next pgfs mount --all.")
@click.option(
    "--force",
    is_flag=True,
    help="Unmount even if the mount is in use or the database is unreachable. No write is lost.",
)
@json_option
@place_options
def unmount(target: str | None, everything: bool, force: bool, as_json: bool) -> int:
    """Commit all queued writes, then unmount.

    After `pgfs unmount DIR`, `pgfs mount --all` no longer brings DIR back. After `pgfs unmount --all`, it
    brings back every mount.

    Examples:
        pgfs unmount ~/work
        pgfs unmount --all
    """
    from pgfs.api import discovery
    from pgfs.api.mounts import all_mounts, mounting

    _, workspace, dsn = place()
    if everything == (target is not None):
        raise click.UsageError("Give either DIR or --all.")
    if everything and workspace is not None:
        raise click.UsageError("--all unmounts every workspace, so it takes no -w.")
    path = None if target is None else discovery.absolute(place().path(target, "DIR"))
    dsn = chdir.absolute_dsn(dsn)
    chdir.leave_directory()
    if path is None:
        return mount_output.show(all_mounts.unmount_all(force=force, dsn=dsn), as_json, "Nothing is mounted.")
    done = mounting.unmount(path, force=force, dsn=dsn)
    if as_json:
        output.json(done)
    else:
        output.say(f"Unmounted {done.path}.")
    if done.spooled_operations:
        mount_output.note_spooled(done.spooled_operations)
    if done.rescue_branch:
        output.note(f"The mount was once cut off, and its queued writes went to branch {done.rescue_branch}.")
    return 0
