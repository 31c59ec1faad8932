"""Takes back steps and actors, with what they did outside the tree, and replays steps."""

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
from pgfs.api.edits import atomic_edit
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.steps import attempts
from pgfs.api.steps.run_namespace import Stage, staged
from pgfs.errors import PgfsError, UsageError
from pgfs.history import refs
from pgfs.history.edits.draft import Draft
from pgfs.history.edits.work_choice import WorkChoice
from pgfs.history.journal import effects, steps
from pgfs.history.revert import tree_revert
from pgfs.history.search import log
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.changes import Edit, Effect
from pgfs.model.edits import InverseError, Inverses, Programs, Side, checked_side, programs_option
from pgfs.model.operations import Kind
from pgfs.model.refs import Ref

ShowEffects = Callable[[list[Effect]], None]

_OUTPUT_BYTES = 4096


class RevertOptions(NamedTuple):
    inverses: Inverses = "run"
    show: ShowEffects | None = None
    dry_run: bool = False
    expect: str | None = None
    programs: Programs = "refuse"
    stage: Stage | None = None
    """For the inverses; by default the branch's own mount."""


def revert(
    workspace: WorkspaceHandle,
    *numbers: int,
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
    """Takes back these steps, or an actor's work, and keeps everyone else's. A conflict raises EditConflictError.

    First it calls `show` with the effects whose inverses it will run, and runs those. `exclude` holds globs.
    With `outside_steps`, the actor's steps stay. What a step's programs wrote after it had ended stays, unless
    `include_late`.
    """
    from pgfs.policy.globs import Globs

    if bool(numbers) == (actor is not None):
        raise UsageError("A revert takes either steps or an actor.", "give --step N or --actor NAME")
    if numbers and (since is not None or until is not None or outside_steps):
        raise UsageError("--since, --until and --outside-steps go with --actor.", "name just the steps that you mean")
    programs = programs_option(stop_programs, force)
    preferred, globs = (
        checked_side(prefer),
        Globs([_from_root(workspace, glob) for glob in ([exclude] if isinstance(exclude, str) else exclude)]),
    )
    excludes = globs.matches if exclude else None
    workspace.settle()
    build = (
        _of_steps(workspace, numbers)
        if actor is None
        else _of_actor(workspace, paths.storable(actor), since, until, outside_steps)
    )

    async def drafted(draft: Draft) -> None:
        choice = dataclasses.replace(await build(draft), includes_late=include_late)
        await tree_revert.revert(draft, choice, preferred, excludes)

    return take_back(workspace, "revert", drafted, RevertOptions(inverses, show, dry_run, expect, programs))


def revert_failure(workspace: WorkspaceHandle, step: int, show: ShowEffects | None, stage: Stage) -> Edit:
    """Whoever began a step may take it back."""

    async def drafted(draft: Draft) -> None:
        await tree_revert.revert(draft, await tree_revert.choose_steps(draft, [step]), None)

    return take_back(workspace, "revert", drafted, RevertOptions(show=show, stage=stage))


def replay(
    workspace: WorkspaceHandle,
    *numbers: int,
    prefer: Side | None = None,
    stop_programs: bool = False,
    force: bool = False,
    dry_run: bool = False,
    expect: str | None = None,
) -> Edit:
    """Makes the changes that these steps made, on any branch, in this tree. Nothing is run again."""
    if not numbers:
        raise UsageError("There is no step to replay.", "give --step N")
    preferred, programs, connection = checked_side(prefer), programs_option(stop_programs, force), workspace.connection
    connection.call(steps.numbered(connection.database, workspace.branch.workspace_id, checked_steps(numbers)))

    async def drafted(draft: Draft) -> None:
        await tree_revert.replay(draft, (await tree_revert.choose_steps(draft, numbers)).steps, preferred)

    return atomic_edit.apply(workspace, "replay", drafted, dry_run, expect, programs=programs)


def take_back(workspace: WorkspaceHandle, kind: Kind, build: atomic_edit.Build, manner: RevertOptions) -> Edit:
    """Inverses run while the tree still holds what they need, and only if the rest would not conflict."""
    if manner.inverses not in get_args(Inverses):
        raise UsageError(f"{manner.inverses!r} is not a way with inverses.", 'use "run", "retry" or "skip"')
    database, call, branch = workspace.connection.database, workspace.connection.call, workspace.branch
    apply = partial(atomic_edit.apply, workspace, kind, build, programs=manner.programs)
    if not call(effects.exist(database, branch.workspace_id)):
        return apply(manner.dry_run, manner.expect)

    def with_effects(edit: Edit) -> Edit:
        return replace(edit, effects=call(effects.of_steps(database, branch.workspace_id, edit.steps)))

    preview = with_effects(apply(True, manner.expect))
    due = due_inverses(preview, branch)
    if manner.dry_run:
        return preview
    preview = replace(preview, dry_run=False)  # from here on it tells of a failure
    if not due or manner.inverses == "skip":
        return with_effects(apply(False, manner.expect))
    atomic_edit.require_clear(preview, manner.programs)
    identity.forbid("run an inverse, which acts on the host")
    for effect in due:
        if effect.state != "standing" and manner.inverses != "retry":
            state = "has failed before" if effect.state == "failed" else "was started before, and may have run"
            raise InverseError(
                f"The inverse of step {effect.step} {state}, so nothing was changed: {effect.inverse}.",
                "run it again with --inverses retry, or undo it yourself and add --inverses skip",
                replace(preview, changes=[]),
            )
    if manner.show:
        manner.show(due)
    for effect in due:
        if failure := _run_inverse(workspace, effect, manner.stage):
            raise InverseError(
                f"The inverse of step {effect.step} {failure}, so no earlier one was run and no file was changed.",
                "mend it and add --inverses retry, or undo it yourself and add --inverses skip",
                with_effects(replace(preview, changes=[])),
            )
    return with_effects(apply())


def due_inverses(edit: Edit, branch: Branch) -> list[Effect]:
    """A fork shares the world with the branch that it came from, which still needs what its own steps did there."""
    return [e for e in reversed(edit.effects) if e.inverse and e.state != "undone" and e.branch == branch.name]


def _run_inverse(workspace: WorkspaceHandle, effect: Effect, given: Stage | None) -> str | None:
    """Returns how it failed, if it did."""
    from pgfs.policy.redaction import redact, secret_values

    database, call, number = workspace.connection.database, workspace.connection.call, workspace.branch.workspace_id
    caller, command = replace(workspace.caller(), step=effect.step), ["sh", "-c", effect.inverse or ""]
    with nullcontext(given) if given else staged(workspace) as ready, tempfile.TemporaryFile() as output:
        stage = ready.moved_to(effect.directory)
        # A person has just been shown it. An agent's must pass the policy like any other command.
        is_approved = not policy_checks.in_force(workspace).policy.binds(caller)
        with attempts.Attempt(stage, caller, command, tool="inverse", is_approved=is_approved) as attempt:
            if not call(effects.move(database, number, effect, "undoing")):
                return "is being run by someone else"
            try:
                status = attempt.wait(subprocess.DEVNULL, output, output)
            except PgfsError:  # it never began
                call(effects.move(database, number, replace(effect, state="undoing"), effect.state, effect.output))
                raise
        text = redact(attempts.tail(output, _OUTPUT_BYTES), secret_values(stage.environment))
    call(
        effects.move(database, number, replace(effect, state="undoing"), "failed" if status else "undone", text or None)
    )
    last_line = text.strip().rpartition("\n")[2][:200]
    return f"exited with {status}{f' ({last_line})' if last_line else ''}" if status else None


def _from_root(workspace: WorkspaceHandle, glob: str) -> str:
    """One with a slash inside it is a path, and so relative to the current directory."""
    if glob.startswith(("/", "!", "**/")) or "/" not in glob.rstrip("/"):
        return glob
    return posixpath.normpath(
        posixpath.join(re.sub(r"([*?[\\])", r"\\\1", workspace.path(".")), glob)
    ) + "/" * glob.endswith("/")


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
