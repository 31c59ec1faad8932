"""Updates docs/reference/commands.md from the commands' help: .venv/bin/python scripts/reference.py"""

import re
import types
import typing
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import click
import msgspec

from pgfs.cli import group
from pgfs.cli.parsers import Command
from pgfs.model import (
    backups,
    branches,
    changes,
    checks,
    database_changes,
    databases,
    disk_usage,
    history,
    hooks,
    measurements,
    mounts,
    objects,
    purges,
    retention,
    sandboxes,
    savepoints,
    server,
    steps,
    tasks,
    tokens,
    transfers,
)

PAGE = Path(__file__).parent.parent / "docs/reference/commands.md"

SHAPES = {
    "init": transfers.Move,
    "mount": mounts.Mounting,
    "mount --all": list[mounts.MountOutcome],
    "unmount": mounts.Unmounting,
    "unmount --all": list[mounts.MountOutcome],
    "eject": transfers.Move,
    "status": mounts.Status,
    "workspaces": list[branches.WorkspaceSummary],
    "savepoint": savepoints.Savepoint,
    "savepoints": list[savepoints.Savepoint],
    "rollback": changes.Rollback,
    **dict.fromkeys(("restore", "undo", "redo", "merge", "revert", "replay"), changes.Edit),
    "log": list[history.LogEntry],
    "log --deleted": list[history.Removal],
    "diff": list[changes.Difference],
    "ls": list[history.Entry],
    "blame": list[history.BlameLine],
    "grep": list[history.Match],
    "hash": transfers.TreeHash,
    "sql": list[dict[str, typing.Any]],
    "fork": branches.Fork,
    "branches": list[branches.BranchSummary],
    "review": steps.Review,
    "steps": list[steps.Step],
    "tasks": list[tasks.Task],
    "bisect": steps.Bisection,
    "effect": changes.Effect,
    "effects": list[changes.Effect],
    **dict.fromkeys(("ps", "stop"), list[sandboxes.Process]),
    **dict.fromkeys(("hooks install", "hooks uninstall"), hooks.HooksChange),
    "hooks status": list[hooks.Hooks],
    **dict.fromkeys(("policy show", "policy set"), steps.PolicyText),
    **dict.fromkeys(("approvals", "decisions"), list[steps.Decision]),
    "approve": steps.Decision,
    "import": transfers.Import,
    "export": transfers.Export,
    "backup create": backups.Backup,
    "backup verify": list[backups.Backup],
    "backup restore": backups.RestoredBackup,
    "backup restore --dry-run": backups.RestorePlan,
    "drill": backups.Drill,
    "drills": list[backups.Drill],
    "du": disk_usage.Usage,
    "db create": databases.DevelopmentDatabase,
    "db attach": databases.DevelopmentDatabase,
    "db url": msgspec.defstruct("DatabaseUrl", [("url", str)]),
    "db list": list[databases.DevelopmentDatabase],
    "db remove": databases.DevelopmentDatabase,
    "db sql": list[dict[str, typing.Any]],
    "db diff": database_changes.DatabaseDiff,
    "db restore": database_changes.DatabaseRestore,
    "quota": disk_usage.Quota,
    "retention": retention.Retention,
    "gc": retention.Collection,
    "delete": branches.Deletion,
    "undelete": list[retention.Deleted],
    "undelete NAME": msgspec.defstruct("Undeletion", [("kind", str), ("name", str)]),
    "purge": purges.Purge,
    "token create": tokens.Token,
    "token list": list[tokens.Token],
    "token revoke": tokens.Revocation,
    "key create": msgspec.defstruct("KeyFile", [("file", str)]),
    **{f"objects {name}": objects.Objects for name in ("show", "set", "move", "off", "claim")},
    **{f"server {name}": server.ServerStatus for name in ("start", "stop", "status")},
    "server upgrade": server.ServerUpgrade,
    "server dsn": msgspec.defstruct("ServerDsn", [("dsn", str)]),
    **{f"service {name}": mounts.Service for name in ("install", "uninstall", "status")},
    "doctor": list[checks.Finding],
    "check": checks.Check,
    "health": measurements.Health,
    "metrics": list[
        msgspec.defstruct(
            "MountMetrics",
            [("path", str), ("workspace", str), ("branch", str), ("measurements", measurements.Measurements | None)],
        )
    ],
}
"""What --json prints. A last word that is not the command's own is the argument that changes the shape."""

_PLAIN = {str: "text", int: "integer", float: "number", bool: "boolean", datetime: "time", typing.Any: "any"}
_MARKER = "<!-- scripts/reference.py writes everything below this line from the commands' help. -->"


def commands(parent: click.Context | None = None) -> Iterator[tuple[str, click.Context]]:
    """Each that help lists, by its words after pgfs."""
    parent = parent or click.Context(group.pgfs, info_name="pgfs")
    for name in parent.command.list_commands(parent) if isinstance(parent.command, click.Group) else ():
        if not (command := parent.command.get_command(parent, name)).hidden:
            context = click.Context(command, parent, name)
            yield context.command_path.removeprefix("pgfs "), context
            yield from commands(context)


def structs(shape: object) -> dict[str, type[msgspec.Struct]]:
    """All that it is made of, by name."""
    if isinstance(shape, type) and issubclass(shape, msgspec.Struct):
        found, parts = {shape.__name__: shape}, [field.type for field in msgspec.structs.fields(shape)]
    else:
        found, parts = {}, typing.get_args(shape)
    for part in parts:
        found |= structs(part)
    return found


def page() -> str:
    """The page as it should be. Its head, above the marker, is written by hand."""
    current = PAGE.read_text()
    found = dict(commands())
    blocks = [current[: current.index(_MARKER)] + _MARKER]
    index = [(title, ", ".join(f"[`{n}`](#{n})" for n in names)) for title, names in group.COMMANDS.items()]
    blocks.append(_table(("Task", "Commands"), index))
    for title, names in group.COMMANDS.items():
        blocks.append(f"## {title}")
        for name, context in found.items():
            if name.split()[0] in names:
                blocks += _section(name, context)
    blocks += ["## JSON shapes", "Every field is always there. One with a `?` may be null."]
    for name, struct in sorted(structs(tuple[*SHAPES.values()]).items()):
        fields = (f"`{field.encode_name}` {_spelled(field.type)}" for field in msgspec.structs.fields(struct))
        blocks += [f"### {name} object", "; ".join(fields)]
    return "\n\n".join(blocks) + "\n"


def _section(name: str, context: click.Context) -> Iterator[str]:
    command: Command = context.command
    yield f"{'#' * (2 + len(name.split()))} {name}"
    is_group = isinstance(command, click.Group)
    if not is_group:
        yield f"`{' '.join([context.command_path, *filter(None, command.collect_usage_pieces(context)[1:])])}`"
    yield from (_escaped(paragraph) for paragraph in command.help.split("\n\n"))
    if is_group:
        return
    if options := [(f"`{names}`", _escaped(text)) for names, text in command.own_options(context) if names != "--json"]:
        yield _table(("Option", "Effect"), options)
    shapes = [
        _spelled(shape) + (f" with `{key.split()[-1]}`" if key != name else "")
        for key, shape in SHAPES.items()
        if name in (key, key.rpartition(" ")[0])
    ]
    if shapes:
        yield f"`--json` prints: {'; '.join(shapes)}."
    yield "\n".join(["Examples:", "", *(f"- `{example}`" for example in command.examples)])


def _spelled(kind: object) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(_spelled(part) for part in parts if part is not types.NoneType) + "?" * (
            types.NoneType in parts
        )
    if origin is typing.Literal:
        return " or ".join(f'"{part}"' for part in parts)
    if origin in (list, tuple):
        return f"array of {_spelled(parts[0])}"
    if origin is dict:
        return f"object of {_spelled(parts[1])}"
    return _PLAIN.get(kind) or f"[{kind.__name__}](#{kind.__name__.lower()}-object)"


def _escaped(text: str) -> str:
    """Outside backticks."""
    return re.sub(r"`[^`]*`|[~*<]", lambda match: match[0] if match[0][0] == "`" else f"\\{match[0]}", text)


def _table(header: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---|---|", *lines[1:]])


if __name__ == "__main__":
    PAGE.write_text(page())
