"""Walks back and forth through one actor's rollbacks and edits, and takes back an actor's recent work."""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from pgfs.errors import ConflictError, PgfsError
from pgfs.history import restore
from pgfs.history.draft import Draft
from pgfs.history.merge import merging
from pgfs.model import paths
from pgfs.model.edits import Detail, Side
from pgfs.model.reports import spell
from pgfs.model.versions import distance, first_version, tip_of

_FIRST_EDIT = first_version(1) + 1


class _Action(NamedTuple):
    version: int
    kind: str
    """For an undo or a redo, that of what it reversed."""
    before: int
    after: int


async def reverse(draft: Draft, direction: Literal["undo", "redo"], favoured: Side | None) -> None:
    """Whatever has been written since then stays."""
    stack = (await _stacks(draft))[direction]
    if not stack:
        hint = "pgfs rollback takes back plain writes" if direction == "undo" else "pgfs log shows what happened"
        raise PgfsError(f"{draft.caller.actor} has nothing to {direction} on {draft.branch}.", hint)
    action = stack[-1]
    if distance(draft.view, await draft.trees.view(action.after)):
        await merging.replay(draft, action.after, action.before, favoured)
    else:
        draft.source, draft.returns_to_source = action.before, True
    draft.detail = replace(draft.detail, reverses=action.version)
    draft.reverses, draft.is_worth_logging = action.kind, True


async def _stacks(draft: Draft) -> dict[str, list[_Action]]:
    rows = await draft.database.fetch(
        """
        select o.version, o.kind, coalesce(o.replaced, o.version - 1), o.version + coalesce(o.span, 0)
        from pgfs_data.segment s,
             lateral (select version, kind, actor, span, s.replaced from pgfs_data.operation
                      where workspace = $1 and version = pgfs_data.first_version(s.number) and s.replaced is not null
                      union all
                      select version, kind, actor, span, null from pgfs_data.operation
                      where workspace = $1 and span is not null and version > pgfs_data.first_version(s.number)
                        and version < pgfs_data.first_version(s.number + 1)) o
        where s.workspace = $1 and s.branch = $2 and o.actor = $3 and o.version <= $4 order by o.version
        """,
        draft.branch.workspace_id, draft.branch.id, draft.caller.actor, tip_of(draft.view),
    )  # fmt: skip
    stacks: dict[str, list[_Action]] = {"undo": [], "redo": []}
    for version, kind, before, after in rows:
        if kind in stacks:
            stacks["redo" if kind == "undo" else "undo"].append(
                _Action(version, stacks[kind].pop().kind, before, after)
            )
        elif version != _FIRST_EDIT:  # one undo too many must not empty a project that was adopted
            stacks["undo"].append(_Action(version, kind, before, after))
            stacks["redo"].clear()
    return stacks


async def take_back(draft: Draft, start: int) -> None:
    """All that the caller's actor has done on the branch since a version.

    Its process counts too: a mount does not see a PGFS_ACTOR that was set after the process began.
    """
    rows = await draft.database.fetch(
        """
        select distinct o.actor = $5 or o.pid = $6, touched.path
        from pgfs_data.segment s,
             lateral (select * from pgfs_data.operation
                      where workspace = $1 and version > $3 and version >= pgfs_data.first_version(s.number)
                        and version <= $4 and version < pgfs_data.first_version(s.number + 1)) o,
             unnest(array[o.path, o.old_path]) touched(path)
        where s.workspace = $1 and s.branch = $2 and touched.path is not null and o.span is null
        """,
        draft.branch.workspace_id, draft.branch.id, start, tip_of(draft.view), draft.caller.actor, draft.caller.pid,
    )  # fmt: skip
    own = {paths.in_tree(path) for is_own, path in rows if is_own}
    # Where the writer is unknown, a path of the caller's counts as the caller's.
    others = {paths.in_tree(path) for is_own, path in rows if is_own is False}
    others |= {paths.in_tree(path) for is_own, path in rows if is_own is None} - own
    if not own:
        return
    if not others:
        draft.source, draft.returns_to_source, draft.is_worth_logging = start, True, True
        return
    shared = [path for path in others if paths.is_within(path, own)] + [p for p in own if paths.is_within(p, others)]
    if shared:
        raise ConflictError(
            f"Someone else has also changed {paths.spelled(min(shared))}, so the block's work was not taken back.",
            f"pgfs diff {spell(start)} shows all that changed, and pgfs restore {spell(start)} PATH takes it back",
        )
    await restore.restore(draft, start, own, None)
    draft.detail = Detail(base=tip_of(draft.view))
