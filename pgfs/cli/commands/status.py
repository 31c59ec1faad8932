from collections.abc import Iterator

import click

from pgfs.cli import output
from pgfs.cli.commands.quota import describe
from pgfs.cli.options import json_option, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.model.databases import described
from pgfs.model.mounts import Status
from pgfs.model.versions import spell
from pgfs.util.text import hinted


@click.command(cls=Command)
@json_option
@place_options
def status(as_json: bool) -> None:
    """Show the workspace, its mounts, and writes not yet committed.

    Examples:
        pgfs status
        pgfs -w work/try-1 status --json
    """
    from pgfs.api.monitoring.status import status

    report = status(open_workspace())
    if as_json:
        output.json(report)
    else:
        output.table(_rows(report))


def _rows(report: Status) -> Iterator[tuple[str, str]]:
    yield "workspace", report.workspace
    yield "branch", report.branch
    yield "server", report.server
    if report.encrypted:
        yield "content", "encrypted"
    if report.version:
        yield "version", f"{spell(report.version)}, {output.moment(report.changed_at)}"
    if report.savepoint:
        since = output.count(report.operations_since_savepoint or 0, "operation")
        yield ("savepoint", f"{report.savepoint.name}, {output.moment(report.savepoint.created_at)}, {since} away")
    for name in report.changed_databases:
        yield "", f"{described(name)} since"
    if report.quota:
        yield "quota", describe(report.quota)
    for mount in report.mounts:
        dead = f"its daemon has died; run {output.command('unmount' if mount.version else 'mount', mount.path)}"
        past = f"as of {spell(mount.version)}, " if mount.version else "read-only, " * mount.read_only
        yield "mount", f"{mount.path} ({past}{f'pid {mount.pid}' if mount.pid else dead})"
        if mount.ended:
            yield "ended", f"{mount.ended} Its log is {mount.log}"
        if (backlog := mount.backlog) and not mount.read_only:
            waiting = output.count(backlog.operations, "operation")
            waiting += f", {backlog.bytes:,} bytes, the oldest for {backlog.seconds:.1f} s"
            yield "backlog", waiting if backlog.operations else "none"
            if backlog.rescue_branch:
                yield "cut off", f"its queued writes went to branch {backlog.rescue_branch}"
    for path in report.missing_mounts:
        yield "mount", f"{path} (not mounted; run pgfs mount --all)"
    if not (report.mounts or report.missing_mounts):
        yield "mount", "none"
    for member in report.elsewhere:
        role = "holds the lease" if member.holds_lease else "may write" if member.writes else "read-only"
        silence = "" if member.alive else f", not heard from since {output.moment(member.seen_at)}"
        yield "elsewhere", f"{member.place} ({role}{silence})"
    running = [f"database {name}" for name in report.servers] + [f"service {number}" for number in report.services]
    if running:
        yield "running", ", ".join(running)
    for hooks in report.hooks:
        trouble = f". {hinted(hooks.cause, hooks.hint)}" if hooks.cause else ""
        yield "hooks", f"{hooks.agent}{'' if hooks.mount else ' (user)'}: {hooks.state}{trouble}"
    for name in report.rescue_branches:
        yield (
            "rescued",
            f"branch {name} holds the queued writes of a cut-off mount: {place().command('diff', 'now', name)}",
        )
    if report.disk:
        yield "disk", hinted(report.disk.cause, report.disk.hint)
    if report.problem:
        yield "problem", hinted(report.problem, report.hint)
