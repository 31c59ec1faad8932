import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import DamageError


@click.command(cls=Command)
@click.option(
    "--head", metavar="HEAD", help="Also verify that history still contains HEAD, which an earlier check printed."
)
@json_option
@place_options
def check(head: str | None, as_json: bool) -> None:
    """Verify that the stored files and history are undamaged.

    This checks the trees, the chunks of content and the log's hash chain, and prints a head: a hash of all
    history so far. Keep the head somewhere else. A later check with --head then proves that nobody has
    rewritten or truncated that history, even with full rights on the database.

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
            "copy out the files that can still be read, and restore the database from a backup",
        )
