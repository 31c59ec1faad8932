"""Chooses the times of the files that a rollback changes. It compares the trees' rows, since gc thins the log."""

from collections import Counter
from functools import partial
from posixpath import commonpath

from msgspec.structs import replace

from pgfs.history import thinning
from pgfs.history.builds.moved_sources import MOST_RETURNING, MovedSources
from pgfs.history.builds.new_times import NewTimes, mtime_of
from pgfs.history.builds.outputs import BY_EDITOR, BuildOutputs, ReplacedFile, find_stored, is_internal
from pgfs.history.trees.nodes import Node
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.clock import file_time
from pgfs.model.operations import Attributes
from pgfs.model.versions import View, count_missing, from_on, last_shared, missing_from, view_within
from pgfs.store import tree_differences
from pgfs.store.pg.database import Database
from pgfs.util.ranges import Ranges

_MOST_COMPARED = 1000
"""How many files are compared by content. The others count as changed, which costs at most a needless build."""
_FEW_OPERATIONS = 1024
_ONLY_DELETIONS = """
    select t.first & ~511 as low from unnest($2::int8multirange) stretch,
         lateral (select * from pgfs_data.tally
                  where workspace = $1 and first >= lower(stretch) and first < upper(stretch) offset 0) t
    where t.first & ~511 >= lower(stretch) and t.first | 511 < upper(stretch) - 1
    group by 1 having sum(t.changes) = sum(t.deletions)
"""
"""The first version of each block of 512 in which, by its tally, no file was written or moved."""
_WRITTEN_PATHS = f"""
    select distinct o.path, o.mode >> 12 = 4
    from (select coalesce(range_agg(int8range(low, low + 512)), '{{}}') from ({_ONLY_DELETIONS}) d) skipped(versions),
         pgfs_data.log_in($1, $2::int8multirange - skipped.versions) o
    where o.change <> 'deleted' and (not $3 or {BY_EDITOR})
"""


async def times_for_rollback(database: Database, branch: Branch, old: View, new: View) -> NewTimes:
    """The new times for a return from the tree `old` to the tree `new`."""
    return await _Rollback(database, branch, old, new).new_times()


class _Rollback:
    def __init__(self, database: Database, branch: Branch, old: View, new: View) -> None:
        self._database, self._branch, self._workspace = database, branch, branch.workspace_id
        self._old, self._new = old, new
        self._between = tuple(sorted((*missing_from(old, new), *missing_from(new, old))))
        """The versions that only one of the two trees has."""
        self._find = partial(find_stored, database, self._workspace)
        self._outputs = BuildOutputs(database, self._workspace, partial(self._find, new))

    async def new_times(self) -> NewTimes:
        staying, may_differ, stamped = await self._staying()
        sources = stamped + await self._outputs.sources(staying)
        directories = [change for change in staying if change.new.is_directory and change.new in may_differ]
        arrived = await self._moved_sources(directories, {change.path for change in sources})
        may_differ.update(change.new for change in arrived)
        sources += arrived
        same = await self._same([change for change in sources if change.new in may_differ])
        changed = [change for change in sources if change.new in may_differ and change.new not in same]

        new_times, second = NewTimes(), file_time()[0]
        for change in changed:
            new_times.set_to_now(change.new)
        for _, new, old in sources:
            # A source's time must not go back: the path may have held other content since the last build.
            if old and mtime_of(old.attributes) > mtime_of(new.attributes):
                if old.attributes.mtime > second + 2:
                    new_times.set_to_now(new)
                else:
                    new_times.set_to(new.inode, _with_times_of(new.attributes, old.attributes))
        await new_times.outdate_bytecode(self._database, self._workspace, changed, self._new)
        return new_times

    async def _staying(self) -> tuple[list[ReplacedFile], set[Node], list[ReplacedFile]]:
        """Sorts the inodes that both trees have.

        Returns those that are not classified yet, the nodes whose content may differ, and those that an earlier
        rollback gave a new time, and which are therefore known to be sources.
        """
        changes, may_differ, stamped = list[ReplacedFile](), set(), list[ReplacedFile]()
        removals = await self._removals(self._old, self._new) + await self._removals(self._new, self._old)
        for path, inode, differs, is_stamped, new, old in await tree_differences.staying(
            self._database, self._workspace, self._old, self._new, self._between, _without(self._between, removals)
        ):
            change = ReplacedFile(path, Node(inode, new, self._new), Node(inode, old, self._old))
            (stamped if is_stamped else changes).append(change)
            if differs:
                may_differ.add(change.new)
        return changes, may_differ, stamped

    async def _removals(self, view: View, other: View) -> View:
        """Version ranges that only emptied a directory which is gone. Skipping them keeps undoing `rm -rf` fast."""
        if count_missing(view, other) < _FEW_OPERATIONS:
            return ()
        rows = await self._database.fetch(
            "select low, (select path from pgfs_data.log_at($1, low)),"
            " (select path from pgfs_data.log_at($1, low + 512))"
            f" from ({_ONLY_DELETIONS}) d",
            self._workspace, missing_from(view, other),
        )  # fmt: skip
        tops = {low: paths.in_tree(commonpath([first, last])) for low, first, last in rows if first and last}
        staying = await self._find(view, set(tops.values()) - {b""})
        return tuple((low, low + 511) for low, top in tops.items() if top and top not in staying)

    async def _moved_sources(self, directories: list[ReplacedFile], sources: set[bytes]) -> list[ReplacedFile]:
        """The sources that arrive in these directories or below them, and edited files within
        directories of outputs.
        """
        moved_sources = MovedSources(self._database, self._workspace, self._old, self._new, self._outputs)
        moved_sources.output_directories += [change.path for change in directories if change.path not in sources]
        directories = [change for change in directories if change.path in sources]
        tops = await self._arriving(directories, MOST_RETURNING + 1)
        await moved_sources.add(tops)
        cut = Counter(paths.split(change.path)[0] for change in tops if not change.old)
        moved_sources.skipped += [path for path, count in cut.items() if count > MOST_RETURNING]
        if moved_sources.skipped:
            await self._add_reused_paths(moved_sources, directories)
        closed = {path for path in moved_sources.output_directories if not is_internal(path)}
        edited = await self._changes(await self._written(self._between, closed, by_editor=True))
        return moved_sources.sources + [
            each for each in edited if not (each.new.is_directory or is_internal(each.path))
        ]

    async def _arriving(self, directories: list[ReplacedFile], most_removals: int | None) -> list[ReplacedFile]:
        if not directories:
            return []
        entries = await tree_differences.arriving(
            self._database, self._workspace, self._old, self._new, self._between,
            [change.new.inode for change in directories], most_removals,
        )  # fmt: skip
        return [
            ReplacedFile(directories[index].path + b"/" + name, Node(*new, self._new), old and Node(*old, self._old))
            for index, name, new, old in entries
        ]

    async def _add_reused_paths(self, moved_sources: MovedSources, directories: list[ReplacedFile]) -> None:
        """Adds the skipped paths that have held other content. If gc has thinned the log, any of them may have."""
        old, new, base, skipped = self._old, self._new, last_shared(self._old, self._new), set(moved_sources.skipped)
        line = await self._database.value("select pgfs_data.timeline($1, $2)", self._workspace, self._branch.id)
        since, ahead = _without(from_on(line, base + 1) + self._between, new), missing_from(new, old)
        if await thinning.last_in(self._database, self._workspace, since + ahead):
            await moved_sources.add(await self._arriving(directories, None), is_bounded=False)
            return
        found = await self._written(since, skipped, by_editor=False)
        if written := await self._written(ahead, skipped, by_editor=False):
            found |= (await self._find(view_within(new, base) or new, written)).keys()
        await moved_sources.add(await self._changes(found), is_bounded=False)

    async def _changes(self, wanted: set[bytes]) -> list[ReplacedFile]:
        news = await self._find(self._new, wanted - {b""})
        olds = await self._find(self._old, news)
        return [
            ReplacedFile(path, node, olds.get(path))
            for path, node in news.items()
            if path not in olds or olds[path].inode != node.inode
        ]

    async def _written(self, versions: View, tops: set[bytes], by_editor: bool) -> set[bytes]:
        """The paths at or below `tops` that these versions wrote."""
        if not (versions and tops):
            return set()
        rows = await self._database.fetch(_WRITTEN_PATHS, self._workspace, versions, by_editor)
        found = {paths.in_tree(path) for path, _ in rows}
        # A directory that was moved onto a path has brought other content to all below it.
        moved = {paths.in_tree(path) for path, is_directory in rows if is_directory}
        return {path for path in found if paths.is_within(path, tops)} | {t for t in tops if paths.is_within(t, moved)}

    async def _same(self, changes: list[ReplacedFile]) -> set[Node]:
        """The nodes whose bytes do not change. The comparison needs no encryption key."""
        alike = [
            (new, old)
            for _, new, old in changes
            if old and not new.is_directory and old.attributes.size == new.attributes.size
        ][:_MOST_COMPARED]
        if not alike:
            return set()
        rows = await self._database.fetch(
            "select n - 1 from unnest($4::bigint[], $5::bigint[]) with ordinality f(old, new, n)"
            " where pgfs_data.same_content($1, old, $2, new, $3)",
            self._workspace, self._old, self._new, [old.inode for _, old in alike], [new.inode for new, _ in alike],
        )  # fmt: skip
        return {alike[row[0]][0] for row in rows}


def _with_times_of(attributes: Attributes, other: Attributes) -> Attributes:
    return replace(attributes, mtime=other.mtime, mtime_ns=other.mtime_ns, ctime=other.ctime, ctime_ns=other.ctime_ns)


def _without(versions: View, others: View) -> View:
    taken = Ranges((first, last + 1) for first, last in others)
    left = Ranges(gap for first, last in versions for gap in taken.gaps(first, last + 1))
    return tuple((start, end - 1) for start, end in left)
