"""The tools that change something: savepoint, fork, restore, merge, revert and undo. All can be taken back."""

import json
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from pgfs.api.branches import forks, savepoints
from pgfs.api.edits import merge_restore_undo, revert_replay
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.reading import overview
from pgfs.api.steps import step_journal
from pgfs.errors import ConflictError, RefusedError, UsageError
from pgfs.mcp.results import change, folded_lines, given, row, section, shown
from pgfs.mcp.tool import DryRun, Tool
from pgfs.model.changes import Edit, Effect
from pgfs.model.edits import EditConflictError, Side
from pgfs.model.versions import spell
from pgfs.util.text import count

_PATHS_BYTES, _FOLDS_BYTES, _EFFECTS_BYTES, _NOTES_BYTES = 10_000, 1_500, 3_000, 2_500


def report(workspace: WorkspaceHandle, edit: Edit, dry_run: bool, words: Sequence[str]) -> str:
    """Describes a restore, revert, undo or merge. `words` are the arguments of the equivalent pgfs command."""
    here, changed = workspace.path("."), count(len(edit.changes), "path")
    if edit.version:
        ends = {"old": spell(edit.before), "new": spell(edit.version)}
        title = f"The {edit.kind} changed {changed}, from {ends['old']} to {ends['new']}."
        title += f" To take that back, call undo with {json.dumps({'ref': ends['new']})}"
        rest = f"For all, call diff with {json.dumps(ends | {'names_only': True, 'expand': True})}"
    else:
        title = (
            f"The {edit.kind} would change {changed}. Nothing was changed." if dry_run else "Nothing needed changing."
        )
        rest = _in_the_shell(words)
    found = overview.of_edit(workspace, edit)
    folded = list(folded_lines(found, rest))
    changes = section(title, (change(each, here) for each in found.shown), len(found.shown), _PATHS_BYTES, rest)
    notes = [
        *edit.warnings,
        *(program.account(dry_run) for program in edit.programs),
        *(f"{shown(path, here)} was left alone, since others have worked in it" for path in edit.repositories_left),
        *filter(None, (holder.warning() for holder in edit.open_for_writing)),
        *(f"{shown(path, here)} was skipped, since git ignores it" for path in edit.ignored),
    ]
    return "\n".join(
        [
            *(changes or [title]),
            *section("Generated:", folded, len(folded), _FOLDS_BYTES, rest),
            *effects([effect for effect in edit.effects if effect.state != "undone"]),
            *section("Notes:", notes, len(notes), _NOTES_BYTES, _in_the_shell(words)),
        ]
    )


def effects(standing: Sequence[Effect]) -> list[str]:
    lines = (row(f"step {e.step}", e.description, f"inverse: {e.inverse or 'none'}") for e in standing)
    title = "Effects outside the files that are not undone:"
    return section(title, lines, len(standing), _EFFECTS_BYTES, "For all, in the shell: pgfs effects")


@contextmanager
def listing_conflicts(workspace: WorkspaceHandle, words: Sequence[str], hint: str) -> Iterator[None]:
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


class SavepointTool(Tool, frozen=True):
    """Give the current state of all files a name, to diff against or restore from later. It copies nothing. Take one
    before anything risky.
    """

    access = "adds"

    name: Annotated[str | None, Meta(description="Such as before-refactor; by default one is made up.")] = None
    message: Annotated[str | None, Meta(description="What it is for.")] = None
    metadata: Annotated[dict[str, Any] | None, Meta(description="Anything else to note, such as the task.")] = None

    def run(self, workspace: WorkspaceHandle) -> str:
        saved = savepoints.savepoint(workspace, self.name, self.message, metadata=self.metadata)
        return "\n".join([f"Saved {saved.name} at {spell(saved.version)}.", *saved.warnings])


class ForkTool(Tool, frozen=True):
    """Start a branch with all the files, to try something without changing this one. It copies nothing. You stay on
    this branch: work in the new one with `pgfs run --branch NAME -- CMD` in the shell, then merge it.
    """

    access = "adds"

    name: str
    at: Annotated[str | None, Meta(description="The ref to start from; by default now.")] = None

    def run(self, workspace: WorkspaceHandle) -> str:
        made = forks.fork(workspace, self.name, at=self.at)
        command = shlex.join(["pgfs", "run", "--branch", made.branch, "--", "CMD"])
        done = f"Forked {made.branch} from {made.parent} at {spell(made.base)}. To work in it, in the shell: {command}"
        return "\n".join([done, *made.warnings])


class RestoreTool(Tool, frozen=True):
    """Put files or directories back exactly as they were at a ref. A directory loses its newer files. Refused if that
    would discard another actor's work: use revert then.
    """

    access = "rewrites"
    explains_refs = True

    ref: str
    paths: Annotated[tuple[str, ...], Meta(min_length=1)]
    dry_run: DryRun = False

    def run(self, workspace: WorkspaceHandle) -> str:
        words = ["restore", self.ref, "--", *self.paths]
        with listing_conflicts(workspace, words, "leave those paths out"):
            edit = merge_restore_undo.restore(workspace, self.ref, *map(given, self.paths), dry_run=self.dry_run)
        return report(workspace, edit, self.dry_run, words)


class MergeTool(Tool, frozen=True):
    """Merge a branch's changes into this one, line by line in text files. Paths that git ignores are skipped. If there
    are conflicts, it lists them and changes nothing.
    """

    access = "rewrites"

    branch: Annotated[str, Meta(description="A branch, or any other ref.")]
    paths: Annotated[tuple[str, ...], Meta(description="Merge only these files and directories.")] = ()
    prefer: Annotated[Side | None, Meta(description="Who wins conflicts: ours (here) or theirs (branch).")] = None
    dry_run: DryRun = False

    def run(self, workspace: WorkspaceHandle) -> str:
        side = [f"--{self.prefer}"] if self.prefer else []
        words = ["merge", self.branch, *side, *(["--", *self.paths] if self.paths else [])]
        with listing_conflicts(workspace, words, "let one side win with prefer, or merge by hand and prefer ours"):
            edit = merge_restore_undo.merge(
                workspace, self.branch, *map(given, self.paths), prefer=self.prefer, dry_run=self.dry_run
            )
        return report(workspace, edit, self.dry_run, words)


class RevertTool(Tool, frozen=True):
    """Take back the file changes of some steps, a task or an actor. Give one of `steps`, `task` and `actor`. It works
    line by line, so others' later edits stay. If there are conflicts, it lists them and changes nothing. You may revert
    only your own work. It undoes nothing outside the files.
    """

    access = "rewrites"
    explains_refs = True

    steps: Annotated[tuple[int, ...], Meta(description="Numbers, as the steps tool lists them.")] = ()
    task: Annotated[int | None, Meta(description="A number, as the tasks tool lists it.")] = None
    actor: Annotated[str | None, Meta(description="All this actor's work, unless since or until is given.")] = None
    since: Annotated[str | None, Meta(description="With actor: only changes after this ref.")] = None
    until: Annotated[str | None, Meta(description="With actor: only changes up to this ref.")] = None
    exclude: Annotated[tuple[str, ...], Meta(description="Paths not to revert, as .gitignore patterns.")] = ()
    skip_inverses: Annotated[
        bool, Meta(description="Revert the files even if the steps' outside effects (a push, say) are not undone.")
    ] = False
    dry_run: DryRun = False

    def run(self, workspace: WorkspaceHandle) -> str:
        if bool(self.steps) + (self.task is not None) + (self.actor is not None) != 1:
            raise UsageError("A revert takes either steps, a task or an actor.", "give one; the steps tool has them")
        with listing_conflicts(workspace, self._words(), "leave those paths out with exclude, and edit them"):
            if not (self.dry_run or self.skip_inverses):
                _require_no_inverses(workspace, partial(self._revert, workspace), self._words(), "skip_inverses")
            edit = self._revert(workspace, self.dry_run)
        return report(workspace, edit, self.dry_run, self._words())

    def _revert(self, workspace: WorkspaceHandle, dry_run: bool) -> Edit:
        """An inverse is a shell command, and here it would run without the agent's own permission prompt."""
        return revert_replay.revert(
            workspace, *self.steps, task=self.task, actor=self.actor, since=self.since, until=self.until,
            exclude=self.exclude, inverses="skip", dry_run=dry_run,
        )  # fmt: skip

    def _words(self) -> list[str]:
        options = [
            ("--step", ",".join(map(str, self.steps))), ("--actor", self.actor), ("--since", self.since),
            ("--task", self.task and str(self.task)), ("--until", self.until),
            *(("--exclude", glob) for glob in self.exclude),
        ]  # fmt: skip
        return ["revert", *(word for option, value in options if value for word in (option, value))]


class UndoTool(Tool, frozen=True):
    """Take back one of your own restores, reverts, merges or undos, by the version in its result. Later work stays."""

    access = "rewrites"

    ref: Annotated[str, Meta(description="A version such as v123, or step:42.")]
    dry_run: DryRun = False

    def run(self, workspace: WorkspaceHandle) -> str:
        def undo(dry_run: bool) -> Edit:
            return merge_restore_undo.undo(workspace, self.ref, inverses="skip", dry_run=dry_run)

        words = ["undo", self.ref]
        with listing_conflicts(workspace, words, "settle them in the files"):
            if not self.dry_run:
                _require_no_inverses(workspace, undo, words, "revert and skip_inverses")
            return report(workspace, undo(self.dry_run), self.dry_run, words)


def _require_no_inverses(workspace: WorkspaceHandle, edit: Callable[[bool], Edit], words: list[str], way: str) -> None:
    """`edit` is called with whether to do a dry run. `way` names the arguments that take back only the files."""
    # Only this branch's: a revert in a fork never runs the inverses of its origin's steps.
    open_ids = {e.id for e in step_journal.effects(workspace.history()) if e.inverse and e.state != "undone"}
    if open_ids and (due := [e for e in edit(True).effects if e.id in open_ids]):
        cause = "That work has inverses, which are commands that this tool does not run, so nothing was changed."
        raise RefusedError(
            "\n".join([cause, *effects(due)]),
            f"run `{shlex.join(['pgfs', *words])}` in the shell, or take back only the files with {way}",
        )
