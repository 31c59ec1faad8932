"""Undoes and redoes steps, rollbacks and edits, and takes back an actor's recent work."""

from collections.abc import Collection

from msgspec.structs import replace

from pgfs.errors import ConflictError, PgfsError
from pgfs.history.databases import reversal, timeline
from pgfs.history.edits.actions import Actions, Direction, Target
from pgfs.history.edits.draft import Draft
from pgfs.history.edits.work_choice import WorkChoice, any_of_another
from pgfs.history.journal import steps
from pgfs.history.merge import tree_merge
from pgfs.history.revert import tree_revert
from pgfs.model.edits import Side
from pgfs.model.versions import distance, from_on, tip_of
from pgfs.util.text import shortened


async def reverse(
    draft: Draft, direction: Direction, ref: str | None, preferred: Side | None, includes_late: bool
) -> None:
    """Drafts an undo or a redo, by default of the caller's latest action. All later work stays."""
    actions = await Actions.load(draft.database, draft.branch, draft.view)
    _, action, entry = await _next(draft, actions, direction) if ref is None else await actions.named(ref, direction)
    if action.step and entry.kind == "step":
        await tree_revert.revert(draft, await tree_revert.choose_steps(draft, [action.step], includes_late), preferred)
    elif distance(draft.view, await draft.trees.view(entry.after)) and not await timeline.is_housekeeping(
        draft.database, draft.branch.workspace_id, entry.after, tip_of(draft.view)
    ):
        draft.spare_others(preferred)
        await tree_merge.replay(draft, entry.after, entry.before, preferred)
        await reversal.apply(draft, await reversal.of_edit(draft, entry.before, entry.after), preferred)
    else:
        draft.source, draft.returns_to_source = entry.before, True
    draft.detail = replace(draft.detail, reverses=entry.version or None, step=None if entry.version else action.step)
    draft.reversed_kind, draft.reversed_step = action.kind, action.step
    # Even if no file changes, the next undo must go further back.
    draft.is_worth_logging = ref is None or entry.kind != "step"


async def _next(draft: Draft, actions: Actions, direction: Direction) -> Target:
    """The target of an undo or a redo without a ref.

    The user may mean the latest change by anyone, so an undo is refused if another actor has a newer step.
    """
    actor = draft.caller.actor
    own, nothing = actions.next_of(actor, direction), f"{actor} has nothing to {direction} on {draft.branch}"
    if direction == "undo" and (number := await actions.newer_step(actor, own)):
        (step,) = await steps.numbered(draft.database, draft.branch.workspace_id, [number])
        theirs = f"step {number} of {step.actor} ({shortened(step.subject)})"
        hint = f"to take back step {number}: pgfs undo step:{number}"
        if not own:
            raise ConflictError(f"{nothing}, and the latest change is {theirs}, so nothing was changed.", hint)
        raise ConflictError(
            f"Your last action is {own.action.name}, but {theirs} is newer, so nothing was changed.",
            f"{hint} ; to take back {own.action.name}: pgfs undo {own.action.ref}",
        )
    if not own:
        hint = "pgfs rollback takes back plain writes" if direction == "undo" else "pgfs log shows what happened"
        raise PgfsError(f"{nothing}.", hint)
    return own


async def take_back(draft: Draft, start: int, spared: Collection[int]) -> None:
    """Takes back all that the caller's actor has done on the branch since a version, except in the `spared` processes.

    The caller's own process counts too, since a mount does not see a PGFS_ACTOR that was set after the process began.
    """
    database, workspace = draft.database, draft.branch.workspace_id
    choice = WorkChoice(actor=draft.caller.actor, pid=draft.caller.pid, after=start, spared=frozenset(spared))
    since = from_on(await database.value("select pgfs_data.timeline($1, $2)", workspace, draft.branch.id), start + 1)
    if await any_of_another(database, workspace, since, choice):
        await tree_revert.revert(draft, choice, None)
    elif distance(await draft.trees.view(start), draft.view):
        draft.source, draft.returns_to_source, draft.is_worth_logging = start, True, True
