import subprocess
import sys

import click

from pgfs.cli import output, step_output, values
from pgfs.cli.options import exit_on_signals, json_option, open_workspace, place, place_options
from pgfs.cli.parsers import PathsAfterDashes, paths_after_dashes
from pgfs.errors import UsageError
from pgfs.model.versions import spell

_LISTED_CHANGES = 40


@click.command(cls=PathsAfterDashes)
@click.argument("good", type=values.REF)
@click.argument("bad", type=values.REF, metavar="[BAD] -- CMD [ARGUMENT...]", default="now")
@click.option("--timeout", type=values.Duration(), help="Count a run of CMD as failed if it takes longer than this.")
@click.option("-v", "--verbose", is_flag=True, help="Show the command's output, on stderr.")
@json_option
@place_options
def bisect(good: str, bad: str, timeout: float | None, verbose: bool, as_json: bool) -> None:
    """Find the first step that made a command fail.

    CMD must pass at the ref GOOD and fail at the ref BAD, which defaults to now. pgfs runs CMD on the trees
    in between, each on a scratch branch that appears at this mount's path, so your files are not touched. If
    CMD exits with 125, that tree is skipped, as in `git bisect run`.

    Examples:
        pgfs bisect before-agent -- make test
    """
    from pgfs.api.reading import overview
    from pgfs.api.runs import bisect_runner
    from pgfs.cli.diff_output import print_changes

    if not (command := paths_after_dashes()):
        raise UsageError("There is no command to try.", "pgfs bisect GOOD [BAD] -- CMD")
    exit_on_signals()
    found = bisect_runner.bisect(
        open_workspace(), good, bad, command=command, output=sys.stderr if verbose else subprocess.DEVNULL,
        timeout=timeout, progress=output.note,
    )  # fmt: skip
    if as_json:
        return output.json(found)
    if found.step:
        output.say(f"Step {found.step} is the first after which the command fails.")
    else:
        who = ", ".join(actor or "an unknown writer" for actor in found.actors)
        kind = "does not belong to a single step" if found.steps else "was done outside any step"
        output.say(
            f"The command passes at {spell(found.good)} and fails at {spell(found.bad)}."
            f" The work in between, by {who}, {kind}."
        )
    if found.steps:
        output.table(map(step_output.row, found.steps), step_output.HEADER)
    print_changes(overview.of(open_workspace(), found.changes, found.good, found.bad), _LISTED_CHANGES)
    look = ("revert", "--step", found.step) if found.step else ("diff", spell(found.good), spell(found.bad))
    output.note(f"To {'take it back' if found.step else 'see it'}: {place().command(*look)}")
    return None
