"""Chooses the times of the files that an edit creates, moves or links."""

import stat
from collections.abc import Collection

from pgfs.history.builds import rollback_times
from pgfs.history.builds.moved_sources import MovedSources
from pgfs.history.builds.new_times import NewTimes, mtime_of, with_mtime
from pgfs.history.builds.outputs import BuildOutputs, ReplacedFile, is_internal
from pgfs.history.edits.draft import Draft, DraftEntry
from pgfs.history.trees.nodes import Node, Tree
from pgfs.model import paths
from pgfs.model.operations import Attributes
from pgfs.model.versions import View, count_missing, not_in_all
from pgfs.store import name_history
from pgfs.store.content.file_content import FileContent

_MOST_DIFFERING = 1000
_NEVER = 1 << 96
"""Later than any file's time."""


async def choose_times(draft: Draft) -> None:
    """Sets `draft.new_times`. Until Draft.set_times() applies them, copied files have their original times."""
    if draft.kind == "init":
        return
    if draft.kind == "edit":  # a program's own writes, which are all new
        for inode in draft.bodies:
            attributes = await draft.attributes(inode)
            assert attributes
            draft.new_times.set_to_now(Node(inode, attributes, draft.view))
        return
    source = draft.view if draft.source is None else await draft.trees.view(draft.source)
    if draft.returns_to_source:
        draft.new_times = await rollback_times.times_for_rollback(draft.database, draft.branch, draft.view, source)
    elif draft.operations:
        draft.new_times = await _EditTimes(draft, source).new_times()


class _EditTimes:
    def __init__(self, draft: Draft, source: View) -> None:
        self._draft, self._source = draft, source
        self._database, self._workspace = draft.database, draft.branch.workspace_id
        self._outputs = BuildOutputs(self._database, self._workspace, self._find, draft.chunks)
        self._origins = {op.inode: op.origin for op in draft.operations if op.origin}

    async def new_times(self) -> NewTimes:
        draft, new_times = self._draft, NewTimes()
        named = {path: found for path, found in draft.named().items() if not is_internal(path)}
        used = await self._used(named) if draft.kind == "import" else named.keys()
        made = {path for path, found in named.items() if draft.has_made(found.inode)}
        new_files = [path for path in made if not stat.S_ISDIR(named[path].attributes.mode)]
        stored = await draft.find_stored(path for path in named if path in used)
        olds = {path: Node(*entry, draft.view) for path, entry in stored.items()}
        changes = {path: ReplacedFile(path, self._node(found), olds.get(path)) for path, found in named.items()}

        moved_sources = MovedSources(self._database, self._workspace, draft.view, draft.view, self._outputs)
        await moved_sources.add([c for c in changes.values() if c.path not in made and not _is_as_before(c)])
        written = await self._outputs.sources(changes[path] for path in new_files if path in used)
        merged = await self._merged([path for path in new_files if draft.is_merged(named[path].inode)])
        sources = list(moved_sources.sources)
        for path, _, old in written:
            inode, attributes = named[path]
            # A merged file is in no build yet, so it ranks after all others.
            rank = with_mtime(attributes, _NEVER) if path in merged else attributes
            sources.append(ReplacedFile(path, Node(inode, rank, draft.view), old))
            if path.endswith(b".py") and (theirs := merged.get(path)):
                new_times.avoid_second_of(sources[-1].new, theirs)
        for change in sources:
            new_times.set_to_now(change.new)
        await new_times.outdate_bytecode(self._database, self._workspace, sources, self._source)

        fresh = {change.path for change in written}
        rest = [changes[path] for path in new_files if path not in fresh]
        if bound := await self._output_time_limit(rest):
            kept = {change.path for change in await self._outputs.sources(c for c in rest if c.path not in used)}
            _backdate(new_times, [named[change.path] for change in rest if change.path not in kept], bound)
        for path, theirs in merged.items():
            if path not in fresh and theirs and mtime_of(theirs) < mtime_of(named[path].attributes):
                _backdate(new_times, [named[path]], min(mtime_of(theirs) + 1, bound or _NEVER))
        return new_times

    async def _merged(self, merged: list[bytes]) -> dict[bytes, Attributes | None]:
        """For each file whose content was merged from both sides, its attributes in the source tree."""
        theirs = await self._draft.trees.find_all(self._source, merged) if merged else {}
        return {path: theirs[path][1] if path in theirs else None for path in merged}

    async def _used(self, named: dict[bytes, DraftEntry]) -> set[bytes]:
        """The paths that this branch has used before: another inode has been at the path, or at a
        directory above it.
        """
        draft, places = self._draft, {}
        for path in {above for each in named for above in paths.upwards(each) if above}:
            parent, name = paths.split(path)
            directory, own = named.get(parent) or await draft.find(parent), named.get(path) or await draft.find(path)
            if directory and own and not draft.has_made(directory.inode):
                places[path] = (directory.inode, name, own.inode)
        if not places:
            return set()
        reused = await name_history.reused(self._database, draft.branch, draft.view, list(places.values()))
        tops = {path for index, path in enumerate(places) if index in reused}
        return {path for path in named if paths.is_within(path, tops)} if tops else set()

    async def _output_time_limit(self, outputs: list[ReplacedFile]) -> int | None:
        """The time before which outputs that were built in another tree must be dated, if there is one.

        It is the time of the oldest source that differs between the trees and stays, so that a build sees those outputs
        as out of date.
        """
        draft = self._draft
        if not outputs:
            return None
        times = [mtime_of(change.new.attributes) for change in outputs]
        if draft.kind == "import":
            first, last = min(times), max(times)
            kept = ((mtime_of(own), mtime_of(theirs)) for own, theirs in draft.found_equal)
            return min((own for own, theirs in kept if own <= last and theirs > first), default=None)
        if not count_missing(self._source, draft.view):
            return None
        rows = await self._database.fetch(
            """
            select (select pgfs_data.paths_at($1, inode, $2) limit 1), oldest.* from (
                select inode, a.*
                from (select pgfs_data.stamped_inodes($1, $3) except select unnest($4::bigint[])) s(inode),
                     pgfs_data.inode_at($1, inode, $2) a
                where a.nlink > 0 and a.mode >> 12 = 8 and pgfs_data.readable($1, $2)
                order by a.mtime, a.mtime_ns limit $5) oldest
            """,
            self._workspace, draft.view, not_in_all([draft.view, self._source]),
            list(draft.displaced()), _MOST_DIFFERING,
        )  # fmt: skip
        differing = [
            ReplacedFile(row[0], Node(row[1], Attributes(*row[2:]), draft.view), None) for row in rows if row[0]
        ]
        sources = await self._outputs.sources(differing)
        unseen = differing[-1:] if len(rows) == _MOST_DIFFERING else []
        return min((mtime_of(change.new.attributes) for change in sources + unseen), default=None)

    def _node(self, found: DraftEntry) -> Node:
        """A file that the draft has created gets its origin's inode, since the log knows only who wrote the origin."""
        inode, attributes = found
        if not self._draft.has_made(inode):
            return Node(inode, attributes, self._draft.view)
        return Node(self._origins.get(inode, inode), attributes, self._source, body=self._draft.bodies.get(inode))

    async def _find(self, wanted: Collection[bytes]) -> Tree:
        draft, tree = self._draft, {}
        for path in wanted:
            if not (found := await draft.find(path)):
                continue
            node = tree[path] = self._node(found)
            if draft.is_merged(found.inode) and node.body is not None:
                files = [(node.body, found.attributes.size)]
                (node.data,) = await FileContent(self._database, self._workspace).read(files, draft.chunks)
        return tree


def _is_as_before(change: ReplacedFile) -> bool:
    return change.old is not None and change.old.inode == change.new.inode


def _backdate(new_times: NewTimes, files: list[DraftEntry], bound: int) -> None:
    """Dates the files just before the bound, in their existing order. A file that is old enough keeps its time."""
    times = sorted({mtime_of(attributes) for _, attributes in files}, reverse=True)
    latest = {old: bound - rank for rank, old in enumerate(times, 1)}
    for inode, attributes in files:
        if latest[mtime_of(attributes)] < mtime_of(attributes):
            new_times.set_to(inode, with_mtime(attributes, latest[mtime_of(attributes)]))
