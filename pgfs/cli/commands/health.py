import click

from pgfs.cli import output, values
from pgfs.cli.options import json_option, lag_option, place, place_options, timeout_option
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("target", type=values.DIR, metavar="[DIR]", required=False)
@timeout_option
@lag_option
@json_option
@place_options
def health(target: str | None, timeout: float, max_lag: float, as_json: bool) -> int:
    """Check that a mount works, or all mounts on this machine.

    The exit status is 0 if there is at least one mount and every mount is ok. Otherwise it is 1. The command
    answers even when a mount hangs.

    Examples:
        pgfs health
        pgfs health ~/work --max-lag 2m
    """
    from pgfs.api.monitoring import mount_health

    start, workspace, _ = place()
    directory = place().path(target, "DIR") if target is not None else None if start == "." else start
    if directory and workspace:
        raise click.UsageError("Give a directory or a workspace, not both.")
    report = mount_health.health(directory, workspace, timeout, max_lag)
    if as_json:
        output.json(report)
    elif not report.mounts:
        output.say(f"{workspace} is not mounted here." if workspace else "Nothing is mounted.")
    else:
        for mount in report.mounts:
            state = output.styled(f"{mount.state:11}", "green" if mount.state == "ok" else "red")
            branch = f"  {mount.workspace}/{mount.branch}" if mount.workspace else ""
            output.line(f"{state}  {output.safe(mount.path + branch)}")
            if mount.cause:
                output.say(f"{'':13}{mount.cause}")
                output.say(f"{'':13}hint: {mount.hint}")
            if mount.rescue_branch:
                output.say(f"{'':13}It was once cut off, and its queued writes went to branch {mount.rescue_branch}.")
    if not as_json and all(mount.state != "full" for mount in report.mounts) and report.disk:
        output.line(f"{output.styled('warning'.ljust(11), 'yellow')}  {output.safe(report.disk.cause)}")
        output.say(f"{'':13}hint: {report.disk.hint}")
    return 0 if report.ok else 1
