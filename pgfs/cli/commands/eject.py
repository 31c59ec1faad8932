import click

from pgfs.cli import output, transfers, values
from pgfs.cli.commands.hooks import show_change
from pgfs.cli.options import json_option, place, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import UsageError
from pgfs.model.transfers import amount


@click.command(cls=Command)
@click.argument("target", type=values.DIR, metavar="DIR")
@click.option("--force", is_flag=True, help="Eject even if programs are using the mount. No write is lost.")
@click.option("--dry-run", is_flag=True, help="Check that DIR can be ejected, and change nothing.")
@json_option
@place_options
def eject(target: str, force: bool, dry_run: bool, as_json: bool) -> None:
    """Turn a mount back into an ordinary directory.

    pgfs copies the files out, verifies the copy, and puts it in the place of the mount. History stays in the
    database. Agents' hooks that are no longer needed are removed. If the command is interrupted, run it
    again.

    Examples:
        pgfs eject ~/project
    """
    from pgfs.api.transfer import ejection

    path, (_, workspace, dsn) = place().path(target, "DIR"), place()
    if workspace is not None:
        raise UsageError(
            "eject does not take -w, since it uses the workspace that is mounted at DIR.",
            output.command("-w", workspace, "export", "--help"),
        )
    with transfers.bulk_work() as show:
        done = ejection.eject(path, dsn=dsn, force=force, dry_run=dry_run, progress=show)
    if as_json:
        output.json(done)
        return
    size, branch = amount(done.entries, done.bytes), f"{done.workspace}/{done.branch}"
    if done.already_done:
        output.say(f"{done.path} is plain files already.")
    elif dry_run:
        output.say(f"Would write {size} of {branch} as plain files at {done.path}.")
    else:
        output.say(f"{done.path} is plain files now: {size}, verified.")
        output.say(f"Its history stays: {place()._replace(workspace=branch).command('log')}")
    for each in done.hooks:
        show_change(each)
    transfers.note_omissions(done.omissions)
    transfers.note_left_behind(done, "the mount, which is gone")
