"""What a rollback or a fork removes in its segment's first operation: thinned files, and git's lock files."""

import stat

from msgspec.structs import replace

from pgfs.errors import ThinnedError
from pgfs.history.builds.outputs import find_stored
from pgfs.history.databases import timeline
from pgfs.history.edits.draft import Draft
from pgfs.history.git import locks
from pgfs.history.trees import thinned_files
from pgfs.history.trees.diff import Comparison
from pgfs.history.trees.tree_reader import kind_of
from pgfs.model import databases, paths
from pgfs.model.branches import Branch
from pgfs.model.changes import Difference
from pgfs.model.left_out import Removals
from pgfs.model.operations import Caller
from pgfs.model.versions import View, spell, tip_of
from pgfs.store.pg.database import Database


async def for_tree(database: Database, branch: Branch, view: View, present: View | None) -> Removals:
    """For a rollback from `present` to this tree, or with None for a fork of it."""
    workspace = branch.workspace_id
    left, locked = (
        await thinned_files.of_tree(database, workspace, view),
        await locks.in_tree(database, workspace, view),
    )
    if present and (names := sorted(set(filter(None, map(databases.of_state, left.files))))):
        raise ThinnedError(
            f"gc has thinned database {names[0]} as it was then, so nothing was changed.",
            f"savepoints keep it; to take back only the files: pgfs restore {spell(tip_of(view))} .",
        )
    if not (left or locked):
        return Removals()
    draft, doomed = Draft(database, branch, view, "rollback", Caller()), {*left.files, *left.directories}
    for path in await locks.without_owner(database, workspace, locked, present):
        await draft.remove(path)
    for top in left.directories.keys() & left.tracked:
        found = await draft.find(top)
        assert found
        async for page in draft.trees.walk(view, found.inode, top):
            doomed.update(path for path, _, _ in page)
    for path in paths.topmost(path for path in doomed if path in left):
        await draft.remove(path)
    states = {inode: state for operation in draft.operations for inode, state in operation.states}
    for operation in draft.operations:
        if operation.path in left.files and stat.S_ISREG((state := states[operation.inode]).mode) and not state.nlink:
            # A program may have the file open, and must not be left with content that is gone.
            states[operation.inode] = replace(state, size=0, allocated=0, generation=state.generation + 1)
    entries = tuple(entry for operation in draft.operations for entry in operation.entries)
    return Removals(left, {operation.path for operation in draft.operations}, states, entries, bool(locked))


async def changes(database: Database, workspace: int, old: View, new: View, removals: Removals) -> list[Difference]:
    """What a rollback from `old` to `new` would change, including its removals."""
    found = await Comparison(database, workspace, old, new).differences()
    found += await timeline.differences(database, workspace, old, new)
    if not removals.paths:
        return found
    present = await find_stored(database, workspace, old, removals.paths)
    parents = {paths.split(path)[0] for path in present}
    found = [each for each in found if paths.in_tree(each.path) not in removals.paths]
    for path in present.keys() - parents:
        found.append(Difference(paths.spelled(path), "deleted", kind_of(present[path].attributes.mode)))
    return sorted(found, key=lambda each: paths.in_tree(each.path))
