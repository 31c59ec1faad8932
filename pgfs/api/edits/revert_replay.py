"""Reverts steps or an actor's work, runs the inverses of their effects outside the tree, and replays steps."""

import dataclasses
import posixpath
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from typing import NamedTuple, get_args

from msgspec.structs import replace

from pgfs.api import identity, policy_checks
from pgfs.api.arguments import checked_steps
from pgfs.api.attached import triggers
from pgfs.api.edits import atomic_edit, pending_commits
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.steps import command_step, task_journal
from pgfs.api.steps.run_namespace import RunContext, run_context
from pgfs.errors import PgfsError, RefusedError, UsageError
from pgfs.history import refs
from pgfs.history.edits.draft import Draft
from pgfs.history.edits.work_choice import WorkChoice
from pgfs.history.journal import effects, restored_effects, steps
from pgfs.history.revert import tree_revert
from pgfs.history.search import log
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.changes import Edit, Effect
from pgfs.model.edits import InverseError, Inverses, Programs, Side, checked_side, programs_option
from pgfs.model.operations import Kind
from pgfs.model.refs import Ref
from pgfs.store.trees import Trees

ShowEffects = Callable[[list[Effect]], None]

_OUTPUT_BYTES = 4096


class RevertOptions(NamedTuple):
    """The options that revert, undo and redo share."""

    inverses: Inverses = "run"
    show: ShowEffects | None = None
    dry_run: bool = False
    expect: str | None = None
    programs: Programs = "refuse"
    context: RunContext | None = None
    """Where the inverses run; by default in the branch's own mount."""


def revert(
    workspace: WorkspaceHandle,
    *numbers: int,
    task: int | str | None = None,
    actor: str | None = None,
    since: str | None = None,
    until: str | None = None,
    outside_steps: bool = False,
    exclude: Sequence[str] = (),
    include_late: bool = False,
    prefer: Side | None = None,
    inverses: Inverses = "run",
    show: ShowEffects | None = None,
    stop_programs: bool = False,
    force: bool = False,
    dry_run: bool = False,
    expect: str | None = None,
) -> Edit:
    """Takes back these steps, a task or an actor's work, and keeps the rest. A conflict raises EditConflictError.

    If the steps have effects with inverses, it first calls `show` with those, and runs the inverses. `exclude` holds
    globs of paths to leave alone. With `outside_steps`, only the actor's writes outside any step are taken back. Writes
    that a step's programs made after the step had ended stay, unless `include_late` is set.
    """
    from pgfs.policy.globs import Globs

    if bool(numbers) + (task is not None) + (actor is not None) != 1:
        raise UsageError("A revert takes either steps, a task or an actor.", "give --step N, --task N or --actor NAME")
    if actor is None and (since is not None or until is not None or outside_steps):
        raise UsageError("--since, --until and --outside-steps go with --actor.", "name just the steps that you mean")
    programs = programs_option(stop_programs, force)
    preferred, globs = (
        checked_side(prefer),
        Globs([_from_root(workspace, glob) for glob in ([exclude] if isinstance(exclude, str) else exclude)]),
    )
    excludes = globs.matches if exclude else None
    workspace.flush()
    if task is not None:
        numbers = _steps_of_task(workspace, task)
    build = (
        _of_steps(workspace, numbers)
        if actor is None
        else _of_actor(workspace, paths.storable(actor), since, until, outside_steps)
    )

    async def drafted(draft: Draft) -> None:
        choice = dataclasses.replace(await build(draft), includes_late=include_late)
        await tree_revert.revert(draft, choice, preferred, excludes)

    return take_back(workspace, "revert", drafted, RevertOptions(inverses, show, dry_run, expect, programs))


def revert_failure(workspace: WorkspaceHandle, step: int, show: ShowEffects | None, context: RunContext) -> Edit:
    """Reverts the step of a command that failed. It needs no right, since the caller began that step."""

    async def drafted(draft: Draft) -> None:
        await tree_revert.revert(draft, await tree_revert.choose_steps(draft, [step]), None)

    return take_back(workspace, "revert", drafted, RevertOptions(show=show, context=context))


def replay(
    workspace: WorkspaceHandle,
    *numbers: int,
    prefer: Side | None = None,
    stop_programs: bool = False,
    force: bool = False,
    dry_run: bool = False,
    expect: str | None = None,
) -> Edit:
    """Applies the changes of these steps, from any branch, to this tree. No command is run again."""
    if not numbers:
        raise UsageError("There is no step to replay.", "give --step N")
    preferred, programs, connection = checked_side(prefer), programs_option(stop_programs, force), workspace.connection
    connection.call(steps.numbered(connection.database, workspace.branch.workspace_id, checked_steps(numbers)))

    async def drafted(draft: Draft) -> None:
        await tree_revert.replay(draft, (await tree_revert.choose_steps(draft, numbers)).steps, preferred)

    return atomic_edit.apply(workspace, "replay", drafted, dry_run, expect, programs=programs)


def take_back(workspace: WorkspaceHandle, kind: Kind, build: atomic_edit.Build, options: RevertOptions) -> Edit:
    """Takes work back, and warns of each attached database that differs from what it held before that work."""
    edit = _take_back(workspace, kind, build, options)
    target = f"step:{min(edit.steps)}^" if edit.steps and edit.kind != "redo" else edit.source
    if options.dry_run or not target or not triggers.is_any_attached(workspace):
        return edit
    from pgfs.api.attached import drift

    return replace(edit, warnings=edit.warnings + drift.warnings(workspace, edit.before, target, is_whole=False))


def _take_back(workspace: WorkspaceHandle, kind: Kind, build: atomic_edit.Build, options: RevertOptions) -> Edit:
    """Runs the inverses that are due, then applies the edit.

    The inverses run first, while the tree still holds the files that they need, and only if a dry run shows no
    conflict.
    """
    if options.inverses not in get_args(Inverses):
        raise UsageError(f"{options.inverses!r} is not a valid choice for inverses.", 'use "run", "retry" or "skip"')
    database, call, branch = workspace.connection.database, workspace.connection.call, workspace.branch
    pending_commits.write_out(workspace)
    apply = partial(atomic_edit.apply, workspace, kind, build, programs=options.programs)
    if not call(effects.exist(database, branch.workspace_id)):
        return apply(options.dry_run, options.expect)

    def with_effects(edit: Edit) -> Edit:
        number, changed = branch.workspace_id, {change.path for change in edit.changes}
        found = call(effects.of_steps(database, number, edit.steps))
        view = call(Trees(database, number).view(int(edit.before)))
        return replace(edit, effects=call(restored_effects.without(database, number, found, view, view, changed)))

    preview = with_effects(apply(True, options.expect))
    due = due_inverses(preview, branch)
    if options.dry_run:
        return preview
    preview = replace(preview, dry_run=False)  # from here on, only errors carry this report
    if not due or options.inverses == "skip":
        return with_effects(apply(False, options.expect))
    atomic_edit.require_clear(preview, options.programs)
    if identity.confinement():
        raise RefusedError(
            "A sandbox or a file in .pgfs may not run an inverse, which acts on the host.",
            "a person runs the pgfs command there; --inverses skip takes back only the files",
        )
    for effect in due:
        if effect.state != "standing" and options.inverses != "retry":
            state = "has failed before" if effect.state == "failed" else "was started before, and may have run"
            raise InverseError(
                f"The inverse of step {effect.step} {state}, so nothing was changed: {effect.inverse}.",
                "run it again with --inverses retry, or undo it yourself and add --inverses skip",
                replace(preview, changes=[]),
            )
    if options.show:
        options.show(due)
    for effect in due:
        if failure := _run_inverse(workspace, effect, options.context):
            raise InverseError(
                f"The inverse of step {effect.step} {failure}, so no earlier one was run and no file was changed.",
                "fix it and add --inverses retry, or undo it yourself and add --inverses skip",
                with_effects(replace(preview, changes=[])),
            )
    return with_effects(apply())


def due_inverses(edit: Edit, branch: Branch) -> list[Effect]:
    """The effects whose inverses must run, newest first.

    Effects that a fork inherited are left out, since the branch that it came from still relies on them.
    """
    return [e for e in reversed(edit.effects) if e.inverse and e.state != "undone" and e.branch == branch.name]


def _run_inverse(workspace: WorkspaceHandle, effect: Effect, given: RunContext | None) -> str | None:
    """Returns None if the inverse succeeded, and otherwise the words for how it failed."""
    from pgfs.policy.redaction import redact, secret_values

    database, call, number = workspace.connection.database, workspace.connection.call, workspace.branch.workspace_id
    caller, command = replace(workspace.caller(), step=effect.step), ["sh", "-c", effect.inverse or ""]
    with nullcontext(given) if given else run_context(workspace) as ready, tempfile.TemporaryFile() as output:
        context = ready.moved_to(effect.directory)
        # A person has just been shown the inverse. For an agent, it must pass the policy like any other command.
        is_approved = not policy_checks.in_force(workspace).policy.binds(caller)
        with command_step.CommandStep(context, caller, command, tool="inverse", is_approved=is_approved) as running:
            if not call(effects.move(database, number, effect, "undoing")):
                return "is being run by someone else"
            try:
                status = running.wait(subprocess.DEVNULL, output, output)
            except PgfsError:  # the inverse never started
                call(effects.move(database, number, replace(effect, state="undoing"), effect.state, effect.output))
                raise
        text = redact(command_step.tail(output, _OUTPUT_BYTES), secret_values(context.environment))
    call(
        effects.move(database, number, replace(effect, state="undoing"), "failed" if status else "undone", text or None)
    )
    last_line = text.strip().rpartition("\n")[2][:200]
    return f"exited with {status}{f' ({last_line})' if last_line else ''}" if status else None


def _from_root(workspace: WorkspaceHandle, glob: str) -> str:
    """A glob with a slash inside is a path, relative to the current directory. This makes it start at the root."""
    if glob.startswith(("/", "!", "**/")) or "/" not in glob.rstrip("/"):
        return glob
    return posixpath.normpath(
        posixpath.join(re.sub(r"([*?[\\])", r"\\\1", workspace.path(".")), glob)
    ) + "/" * glob.endswith("/")


def _steps_of_task(workspace: WorkspaceHandle, task: int | str) -> tuple[int, ...]:
    """Leaves out the caller's own step. An agent may take back the task that it is working on."""
    (found,) = task_journal.listed(workspace.history(), task)
    return tuple(step for step in found.steps if step != workspace.caller().step)


def _of_steps(workspace: WorkspaceHandle, numbers: tuple[int, ...]) -> tree_revert.Chooser:
    connection, caller = workspace.connection, workspace.caller()
    for step in connection.call(
        steps.numbered(connection.database, workspace.branch.workspace_id, checked_steps(numbers))
    ):
        if step.actor != caller.actor:
            policy_checks.require(workspace, "take-back-others", f"take back step {step.step} of {step.actor}")
    return lambda draft: tree_revert.choose_steps(draft, numbers)


def _of_actor(
    workspace: WorkspaceHandle, actor: str, since: str | None, until: str | None, outside_steps: bool
) -> tree_revert.Chooser:
    database, call, branch = workspace.connection.database, workspace.connection.call, workspace.branch
    if actor != workspace.caller().actor:
        policy_checks.require(workspace, "take-back-others", f"take back the work of {actor}")
    if not call(steps.knows_actor(database, branch.workspace_id, actor)):
        raise PgfsError(
            f'There is no actor named "{actor}" in {branch.workspace}.', "pgfs steps and pgfs log name them"
        )

    def bound(ref: str | None) -> tuple[int, datetime] | None:
        if ref is None:
            return None
        version = call(log.bound(database, branch, wanted := Ref.here(ref)))
        return version, call(refs.instant(database, branch, wanted, version))

    start, end = bound(since), bound(until)
    after, last = start[0] if start else 0, end[0] if end else WorkChoice().until

    async def choose(draft: Draft) -> WorkChoice:
        if outside_steps:
            return WorkChoice(actor=actor, after=after, until=last, outside_steps=True)
        draft.steps = await steps.of_actor(database, branch, actor, start, end)
        inverses = await steps.inverses_of(database, branch.workspace_id, draft.steps)
        return WorkChoice(inverses, actor, None, after, last)

    return choose
