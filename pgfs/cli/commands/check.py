import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import DamageError


@click.command(cls=Command)
@click.option("--head", metavar="HEAD", help="A head that an earlier check printed: history must lead through it.")
@json_option
@place_options
def check(head: str | None, as_json: bool) -> None:
    """Verify the trees, the chunks and the log's hash chain.

    Keep the head that it prints somewhere else. With --head, it then shows that nobody
    has rewritten or cut off history up to there, even with full rights on the database.

    Examples:
        pgfs check
        pgfs check --head "$(cat ~/work.head)"
    """
    workspace = open_workspace()
    with output.progress() as show:
        found = workspace.history().check(head, progress=show)
    if as_json:
        output.json(found)
    else:
        for problem in found.problems:
            output.say(f"{problem.kind}: {problem.detail}")
        totals = (found.inodes, "inode"), (found.operations, "operation"), (found.chunks, "chunk")
        verdict = "" if not found.ok else ": no damage found" if found.unverified else ": all is well"
        output.say(f"Checked {', '.join(output.count(*total) for total in totals)}{verdict}.")
        if found.unverified:
            output.say(found.unverified)
        for seal in found.purges:
            output.say(f"{seal.actor or 'Someone'} purged something at {output.moment(seal.at)} (seal {seal.id}).")
        output.say(f"head {found.head}")
    if not found.ok:
        output.flush()
        raise DamageError(
            f"Workspace {workspace.branch.workspace} has {output.count(found.problem_count, 'problem')}.",
            "copy out what still reads, and restore the database from a backup",
        )
