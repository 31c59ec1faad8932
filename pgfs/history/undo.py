"""Walks back and forth through one actor's rollbacks and edits, and takes back an actor's recent work."""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from pgfs.errors import ConflictError, PgfsError
from pgfs.history import restore
from pgfs.history.draft import Draft
from pgfs.history.merge import merging
from pgfs.history.survey import Survey
from pgfs.model import paths
from pgfs.model.edits import Detail, Side
from pgfs.model.reports import spell
from pgfs.model.versions import distance, tip_of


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
        elif kind != "init":  # one undo too many must not empty a project that was adopted
            stacks["undo"].append(_Action(version, kind, before, after))
            stacks["redo"].clear()
    return stacks


async def take_back(draft: Draft, start: int) -> None:
    """All that the caller's actor has done on the branch since a version.

    Its process counts too: a mount does not see a PGFS_ACTOR that was set after the process began.
    """
    rows = await draft.database.fetch(
        """
        select distinct o.actor = $5 or o.pid = $6, touched.path, o.inode, o.span is not null and o.source is not null
        from pgfs_data.segment s,
             lateral (select * from pgfs_data.operation
                      where workspace = $1 and version > $3 and version >= pgfs_data.first_version(s.number)
                        and version <= $4 and version < pgfs_data.first_version(s.number + 1)) o,
             unnest(array[o.path, o.old_path]) touched(path)
        where s.workspace = $1 and s.branch = $2 and touched.path is not null
          and (o.span is null or o.source is not null)
        """,
        draft.branch.workspace_id, draft.branch.id, start, tip_of(draft.view), draft.caller.actor, draft.caller.pid,
    )  # fmt: skip
    writes = [(is_own, paths.in_tree(path), inode) for is_own, path, inode, is_edit in rows if not is_edit]
    own = {path for is_own, path, _ in writes if is_own}
    # Where the writer is unknown, a path of the caller's counts as the caller's.
    others = {path for is_own, path, _ in writes if is_own is False}
    others |= {path for is_own, path, _ in writes if is_own is None} - own
    if not own:
        return
    if not others:
        draft.source, draft.returns_to_source, draft.is_worth_logging = start, True, True
        return
    own |= await _linked_names(draft, start, {inode for is_own, _, inode in writes if is_own})
    shared = [path for path in others if paths.is_within(path, own)] + [p for p in own if paths.is_within(p, others)]
    if shared:
        raise ConflictError(
            f"Someone else has also changed {paths.spelled(min(shared))}, so the block's work was not taken back.",
            f"pgfs diff {spell(start)} shows all that changed, and pgfs restore {spell(start)} PATH takes it back",
        )
    await restore.restore(draft, start, own, None)
    if any(is_own and is_edit for is_own, _, _, is_edit in rows):  # else the block's merges are others', and stand
        draft.detail = Detail(base=tip_of(draft.view))


async def _linked_names(draft: Draft, start: int, inodes: set[int]) -> set[bytes]:
    """A write is logged under one name, but changes the file under all."""
    survey, views = Survey(draft.database, draft.branch.workspace_id), [await draft.trees.view(start), draft.view]
    await survey.narrow(views)
    then, _ = await survey.take(await survey.roots(views))
    return {path for path, n in then.items() if n.inode in inodes and n.attributes.nlink > 1 and not n.is_directory}
