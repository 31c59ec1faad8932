"""Reports what a restore, a revert, an undo or a merge did. `words` are the same edit's on the command line."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pgfs.api.workspace import Workspace
from pgfs.errors import ConflictError
from pgfs.mcp.pages import section
from pgfs.mcp.spelling import change, row, shown
from pgfs.model.edits import EditConflictError
from pgfs.model.reports import Edit, Effect, spell
from pgfs.model.text import count

_PATHS_BYTES, _EFFECTS_BYTES, _NOTES_BYTES = 12_000, 3_000, 2_500


def report(workspace: Workspace, edit: Edit, dry_run: bool, words: Sequence[str]) -> str:
    here, changed = workspace.path("."), count(len(edit.changes), "path")
    if edit.version:
        ends = {"old": spell(edit.before), "new": spell(edit.version)}
        title = f"The {edit.kind} changed {changed}, from {ends['old']} to {ends['new']}."
        title += f" To take that back, call undo with {json.dumps({'ref': ends['new']})}"
        rest = f"For all, call diff with {json.dumps(ends | {'names_only': True})}"
    else:
        title = (
            f"The {edit.kind} would change {changed}. Nothing was changed." if dry_run else "Nothing needed changing."
        )
        rest = _in_the_shell(words)
    changes = section(title, (change(each, here) for each in edit.changes), len(edit.changes), _PATHS_BYTES, rest)
    notes = [
        *edit.warnings,
        *(program.account(dry_run) for program in edit.programs),
        *(f"{shown(path, here)} was left alone, since others changed it too" for path in edit.repositories_left),
        *filter(None, (holder.warning() for holder in edit.open_for_writing)),
        *(f"{shown(path, here)} was skipped, since git ignores it" for path in edit.ignored),
    ]
    return "\n".join(
        [
            *(changes or [title]),
            *effects([effect for effect in edit.effects if effect.state != "undone"]),
            *section("Notes:", notes, len(notes), _NOTES_BYTES, _in_the_shell(words)),
        ]
    )


def effects(standing: Sequence[Effect]) -> list[str]:
    lines = (row(f"step {e.step}", e.description, f"inverse: {e.inverse or 'none'}") for e in standing)
    title = "Effects outside the files that are not undone:"
    return section(title, lines, len(standing), _EFFECTS_BYTES, "For all, in the shell: pgfs effects")


@contextmanager
def listing_conflicts(workspace: Workspace, words: Sequence[str], hint: str) -> Iterator[None]:
    try:
        yield
    except EditConflictError as error:
        here, conflicts = workspace.path("."), error.edit.conflicts
        lines = (row(shown(each.path, here), f"{each.kind}: {each.reason}") for each in conflicts)
        listed = section(error.cause, lines, len(conflicts), _PATHS_BYTES, _in_the_shell(words))
        if all(each.kind == "open" for each in conflicts):
            hint = "if you started that program, stop it and try again; otherwise ask the user to stop it"
        raise ConflictError("\n".join(listed), hint) from None


def _in_the_shell(words: Sequence[str]) -> str:
    return f"For all, in the shell: {shlex.join(['pgfs', words[0], '--dry-run', '--json', *words[1:]])}"
