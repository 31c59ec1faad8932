"""Walks back and forth through one actor's steps, rollbacks and edits, and takes back an actor's recent work."""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from pgfs.errors import PgfsError
from pgfs.history import thinning
from pgfs.history.choices import Choice, any_of_another
from pgfs.history.draft import Draft
from pgfs.history.merge import merging
from pgfs.history.revert import reverting
from pgfs.model.edits import Side
from pgfs.model.versions import distance, from_on, tip_of


class _Action(NamedTuple):
    version: int
    kind: str
    """For an undo or a redo, that of what it reversed."""
    before: int
    after: int
    step: int | None
    is_step: bool = False
    """The step itself, and not an undo or a redo of it."""


async def reverse(draft: Draft, direction: Literal["undo", "redo"], preferred: Side | None) -> None:
    """Whatever has been written since then stays."""
    stack = (await _stacks(draft))[direction]
    if not stack:
        hint = "pgfs rollback takes back plain writes" if direction == "undo" else "pgfs log shows what happened"
        raise PgfsError(f"{draft.caller.actor} has nothing to {direction} on {draft.branch}.", hint)
    action = stack[-1]
    if action.step and action.is_step:
        await reverting.revert(draft, await reverting.choose_steps(draft, [action.step]), preferred)
    elif distance(draft.view, await draft.trees.view(action.after)):
        draft.spare_others(preferred)
        await merging.replay(draft, action.after, action.before, preferred)
    else:
        draft.source, draft.returns_to_source = action.before, True
    draft.detail = replace(draft.detail, reverses=action.version)
    draft.reversed_kind, draft.reversed_step, draft.is_worth_logging = action.kind, action.step, True


async def _stacks(draft: Draft) -> dict[str, list[_Action]]:
    rows = await draft.database.fetch(
        """
        select o.version, o.kind, coalesce(o.replaced, o.version - 1), o.version + coalesce(o.span, 0), null
        from pgfs_data.segment s,
             lateral (select version, kind, actor, span, s.replaced from pgfs_data.operation
                      where workspace = $1 and version = pgfs_data.first_version(s.number) and s.replaced is not null
                      union all
                      select version, kind, actor, span, null from pgfs_data.operation
                      where workspace = $1 and span is not null and version > pgfs_data.first_version(s.number)
                        and version < pgfs_data.first_version(s.number + 1)) o
        where s.workspace = $1 and s.branch = $2 and o.actor = $3 and o.version <= $4
        union all
        select o.version, 'step', o.version, o.version, s.id
        from pgfs_data.step s,
             lateral (select version from pgfs_data.operation  -- its edits are actions of their own
                      where step = s.id and workspace = $1 and process is distinct from 'pgfs'
                        and version <@ (select pgfs_data.timeline($1, $2)) order by version limit 1) o
        where s.actor = $3 and s.workspace = $1 and s.branch = $2 and s.tool <> 'inverse' and o.version <= $4
        order by 1
        """,
        draft.branch.workspace_id, draft.branch.id, draft.caller.actor, tip_of(draft.view),
    )  # fmt: skip
    stacks: dict[str, list[_Action]] = {"undo": [], "redo": []}
    line = await draft.database.value("select pgfs_data.timeline($1, $2)", draft.branch.workspace_id, draft.branch.id)
    thinned = await thinning.last_in(draft.database, draft.branch.workspace_id, line) or 0
    for version, kind, before, after, step in (row for row in rows if row[0] > thinned + 1):
        if stacks.get(kind):
            earlier = stacks[kind].pop()
            stacks["redo" if kind == "undo" else "undo"].append(
                _Action(version, earlier.kind, before, after, earlier.step)
            )
        elif kind not in ("init", *stacks):  # one undo too many must not empty a project that was adopted
            stacks["undo"].append(_Action(version, kind, before, after, step, is_step=bool(step)))
            stacks["redo"].clear()
    return stacks


async def take_back(draft: Draft, start: int) -> None:
    """All that the caller's actor has done on the branch since a version.

    Its process counts too: a mount does not see a PGFS_ACTOR that was set after the process began.
    """
    database, workspace = draft.database, draft.branch.workspace_id
    choice = Choice(actor=draft.caller.actor, pid=draft.caller.pid, after=start)
    since = from_on(await database.value("select pgfs_data.timeline($1, $2)", workspace, draft.branch.id), start + 1)
    if await any_of_another(database, workspace, since, choice):
        await reverting.revert(draft, choice, None)
    elif distance(await draft.trees.view(start), draft.view):
        draft.source, draft.returns_to_source, draft.is_worth_logging = start, True, True
