"""`pgfs restore`: makes chosen paths as they are in another tree."""

import shlex
import stat
from collections.abc import Collection

from pgfs.errors import PgfsError, UsageError
from pgfs.history.edits.draft import Draft
from pgfs.history.edits.file_copier import Copier
from pgfs.history.edits.work_choice import WorkChoice, first_of_another
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Tree
from pgfs.model import databases, paths
from pgfs.model.limits import DATABASES, LAYER
from pgfs.model.versions import View, distance, missing_from
from pgfs.store.content import slices

_OPERATIONS_WORTH_READING = 20_000


async def restore(
    draft: Draft, source: int, wanted: Collection[bytes], ref: str | None, skips_thinned: bool = False
) -> None:
    """If `ref`, the source's name, is given, a path that neither tree has is an error."""
    draft.source, view = source, await draft.trees.view(source)
    for path in wanted:
        if paths.is_within(path, [DATABASES.encode()]) or (
            path == LAYER.encode() and any([await draft.trees.find(each, DATABASES) for each in (view, draft.view)])
        ):
            raise UsageError(
                "The files of a database work only together, so they are not restored by path.",
                f"pgfs db restore {databases.name_in(path) or 'NAME'} {shlex.quote(ref or 'REF')}",
            )
    subtrees = ChangedSubtrees(draft.database, draft.branch.workspace_id, lists_layer=False, on_listed=draft.remember)
    if b"" in wanted or distance(draft.view, view) < _OPERATIONS_WORTH_READING:
        await subtrees.narrow([draft.view, view])
    wanted, (then, now) = await subtrees.find_with_databases([view, draft.view], wanted)
    tops = paths.topmost(wanted)
    then = (
        await subtrees.find(view, list({above for path in wanted for above in paths.upwards(path)} - then.keys()))
        | then
    )
    for path in wanted:
        if ref is not None and path not in then and path not in now:
            raise PgfsError(
                f"There is nothing at {paths.spelled(path)}, neither in {ref} nor now.",
                "pgfs log --deleted lists what was removed, and pgfs ls REF what was there",
            )
    copier = Copier(draft, subtrees, skips_thinned)
    for top in tops:
        if top in then:
            await _make_parents(draft, copier, top, then)
        await copier.mirror(top, now.get(top), then.get(top))
    if draft.left_out and not skips_thinned and all(top in draft.left_out for top in tops):
        raise slices.thinned(
            paths.spelled(min(draft.left_out.files)), "take it from a later ref; --skip-thinned restores what is left"
        )


async def _make_parents(draft: Draft, copier: Copier, path: bytes, then: Tree) -> None:
    for above in reversed(list(paths.upwards(path))[1:]):
        there = await draft.find(above)
        if there is None:
            await copier.put(above, then[above], then[above].attributes, then[above].inode)
        elif not stat.S_ISDIR(there.attributes.mode):
            raise PgfsError(
                f"Cannot restore {paths.spelled(path)}, since {paths.spelled(above)} is no longer a directory.",
                f"move {paths.spelled(above)} away, or restore all of it",
            )


async def overwritten(draft: Draft, source: View, changed: list[str]) -> tuple[str, str] | None:
    """The actor and the path of an operation by someone else, since the source, that restoring these
    paths would undo.
    """
    above = {paths.spelled(each) for path in changed for each in paths.upwards(paths.in_tree(path))}
    return await first_of_another(
        draft.database, draft.branch.workspace_id, missing_from(draft.view, source),
        WorkChoice(actor=draft.caller.actor),
        "(o.path = any($10) or o.inode = any($11) or o.old_path is not null and array[o.path, o.old_path] && $12)",
        changed, list(draft.displaced()), list(above),
    )  # fmt: skip
