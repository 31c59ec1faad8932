import os
import sys

import click
import msgspec

from pgfs import chdir
from pgfs.cli import output, values
from pgfs.cli.options import json_option, place, place_options
from pgfs.cli.parsers import Group
from pgfs.errors import PgfsError, UsageError
from pgfs.model.hooks import HooksChange
from pgfs.util.decoding import UNREADABLE
from pgfs.util.text import hinted

_VERBS = {
    "added": ("Created", "Would create"),
    "modified": ("Edited", "Would edit"),
    "deleted": ("Removed", "Would remove"),
}
_user_option = click.option("--user", is_flag=True, help="Only the hooks in your user settings.")
_project_option = click.option("--project", is_flag=True, help="Only the hooks in the project's settings.")
_dry_run_option = click.option("--dry-run", is_flag=True, help="Only list the files that would change.")


@click.group(cls=Group)
@place_options
def hooks() -> None:
    """Record each tool call of a coding agent as a step.

    AGENT is claude, codex, gemini, cursor, copilot or opencode. By default the hooks go into your user settings
    for that agent. They do nothing outside pgfs mounts.

    Examples:
        pgfs hooks install claude
    """


@hooks.command()
@click.argument("agent", type=values.AGENT)
@click.option("--user", is_flag=True, help="Install in your user settings, for every mount. This is the default.")
@click.option(
    "--project",
    is_flag=True,
    help="Install in the project's settings at the mount's root, so that a team can commit them.",
)
@click.option(
    "--worktrees/--no-worktrees",
    default=None,
    help="Have Claude Code use a pgfs fork for each worktree of this mount, or stop doing so.",
)
@_dry_run_option
@json_option
@place_options
def install(agent: str, user: bool, project: bool, worktrees: bool | None, dry_run: bool, as_json: bool) -> None:
    """Add pgfs's hooks to an agent's settings.

    This also installs a skill that teaches the agent to use pgfs. Your other settings are not changed.

    Examples:
        pgfs hooks install claude
        pgfs hooks install codex --project
    """
    from pgfs.api.agents import hooks

    done = hooks.install(agent, _directory(), user=user, project=project, worktrees=worktrees, dry_run=dry_run)
    _show(done, as_json, f"The hooks are in {done.file} already.")


@hooks.command()
@click.argument("agent", type=values.AGENT)
@_user_option
@_project_option
@_dry_run_option
@json_option
@place_options
def uninstall(agent: str, user: bool, project: bool, dry_run: bool, as_json: bool) -> None:
    """Remove the hooks and the skill from your user settings and from this project's.

    Examples:
        pgfs hooks uninstall claude
    """
    from pgfs.api.agents import hooks

    done = hooks.uninstall(agent, _directory(), user=user, project=project, dry_run=dry_run)
    _show(done, as_json, f"There are no pgfs hooks in {done.file}.")


@hooks.command()
@click.argument("agent", type=values.AGENT, required=False)
@_user_option
@_project_option
@json_option
@place_options
def status(agent: str | None, user: bool, project: bool, as_json: bool) -> None:
    """Show whether an agent started in this directory would run the hooks.

    Examples:
        pgfs hooks status
    """
    from pgfs.api.agents import hooks

    reports = hooks.status(agent, _directory(), user=user, project=project)
    if as_json:
        output.json(reports)
        return
    rows = [(each.agent, each.state + ", with worktrees" * each.worktrees, each.file) for each in reports]
    output.table(rows, ("AGENT", "HOOKS", "FILE"))
    for cause, hint in dict.fromkeys((each.cause, each.hint) for each in reports if each.cause):
        output.note(hinted(cause, hint))
    if any(each.state == "installed" for each in reports) and not hooks.is_mounted(_directory()):
        output.note(
            "This directory is not in a pgfs mount, so the hooks act only on tool calls that use a path in one."
        )


@hooks.command("worktree-create", hidden=True)
def worktree_create() -> None:
    """Claude Code's WorktreeCreate hook. Claude Code uses the path that this prints as the worktree."""
    from pgfs.api.agents import worktrees

    event = _event("name")
    output.write(os.fsencode(worktrees.create(event["name"], event.get("cwd", "."))) + b"\n")


@hooks.command("worktree-remove", hidden=True)
def worktree_remove() -> None:
    """Claude Code's WorktreeRemove hook."""
    from pgfs.api import discovery
    from pgfs.api.agents import worktrees

    path = discovery.absolute(_event("worktree_path")["worktree_path"])
    chdir.leave_directory()
    branch = worktrees.remove(path)
    output.note(f"Unmounted {path}. Its work stays on {branch}: {output.command('merge', branch.name)}")


def _directory() -> str:
    directory, workspace, _ = place()
    if workspace is not None:
        raise UsageError("Hooks belong to a directory, so -w cannot choose them.", "name the mount with -C")
    return directory


def _event(needed: str) -> dict[str, str]:
    """The string fields of the JSON event on stdin, which must include `needed`."""
    try:
        fields = msgspec.json.decode(sys.stdin.buffer.read(), type=dict[str, object])
    except UNREADABLE:
        fields = {}
    event = {name: value for name, value in fields.items() if isinstance(value, str) and "\0" not in value}
    if needed not in event:
        raise PgfsError(f'The input is not a JSON object with a "{needed}".', "leave this command to Claude Code")
    return event


def _show(done: HooksChange, as_json: bool, otherwise: str) -> None:
    if as_json:
        output.json(done)
        done = msgspec.structs.replace(done, changes=[])
    elif not done.changes:
        output.say(otherwise)
    show_change(done)


def show_change(done: HooksChange) -> None:
    for each in done.changes:
        output.say(f"{_VERBS[each.change][done.dry_run]} {each.path}")
    for note in done.notes:
        output.note(note)
