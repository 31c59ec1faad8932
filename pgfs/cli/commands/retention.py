import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import UsageError
from pgfs.util import durations

_MEANINGS = {
    "moments": "every version",
    "hourly": "each hour's last tree",
    "daily": "each day's last tree",
    "deleted": "deleted files, branches and workspaces (7d to 90d)",
    "low": "automatic savepoints on a schedule or after a quiet spell",
    "medium": "automatic savepoints after a task",
    "high": "automatic savepoints before something risky",
    "databases": "every state of a development database",
    "journal": "steps and decisions",
    "every": "how often a mount runs gc (off for never)",
}


@click.command(cls=Command)
@click.argument("settings", metavar="[NAME=DURATION...]", nargs=-1)
@click.option(
    "--path",
    "rules",
    metavar="GLOB=DURATION",
    multiple=True,
    help="Keep the old content of files that match GLOB only for DURATION.",
)
@click.option("--no-path", "dropped", metavar="GLOB", multiple=True, help="Remove the rule for this glob.")
@click.option("--reset", is_flag=True, help="Reset all settings to their defaults, before applying any that you give.")
@json_option
@place_options
def retention(
    settings: tuple[str, ...], rules: tuple[str, ...], dropped: tuple[str, ...], reset: bool, as_json: bool
) -> None:
    """Show or set how long history is kept.

    Without arguments, this lists each setting with its value and meaning. A change takes effect at the next
    gc.

    Examples:
        pgfs retention
        pgfs retention moments=3d --path "dist/=1d"
    """
    from pgfs.api.admin import garbage_collection

    windows = dict(map(_pair, settings))
    if unknown := sorted(windows.keys() - _MEANINGS.keys()):
        raise UsageError(f'There is no setting "{unknown[0]}".', f"choose from {', '.join(_MEANINGS)}, or use --path")
    workspace = open_workspace()
    if windows or rules or dropped or reset:
        paths = dict.fromkeys(dropped) | dict(map(_pair, rules))
        found = garbage_collection.set_retention(workspace, paths=paths, reset=reset, **windows)
    else:
        found = garbage_collection.retention(workspace)
    if as_json:
        output.json(found)
        return
    rows = [(name, durations.spell(getattr(found, name)), meaning) for name, meaning in _MEANINGS.items()]
    rows = [(name, "off" if name == "every" and not found.every else kept, what) for name, kept, what in rows]
    rows += [("--path", durations.spell(kept), f"old content of {glob}") for glob, kept in found.paths.items()]
    output.table(rows, ("NAME", "KEPT", "WHAT"))


def _pair(text: str) -> tuple[str, str]:
    name, sign, duration = text.rpartition("=")
    if not (name and sign):
        raise UsageError(f'"{text}" is not NAME=DURATION.', "write it like moments=3d, or --path '*.log=1d'")
    return name, duration
