"""Runs the stages of a merge, from finding its bases to drafting its operations."""

import dataclasses
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise, product

from pgfs.errors import PgfsError, UsageError
from pgfs.history import thinning
from pgfs.history.databases.timeline import DatabaseTimeline
from pgfs.history.edits import log_files
from pgfs.history.edits.draft import Draft
from pgfs.history.edits.file_copier import Copier
from pgfs.history.git import git_files
from pgfs.history.merge import dependencies
from pgfs.history.merge.applier import Applier
from pgfs.history.merge.drivers import RULES_FILE, Drivers
from pgfs.history.merge.file_merge import LARGEST_MERGED, FileMerger
from pgfs.history.merge.gitignore import GitPruner, IgnoredPaths
from pgfs.history.merge.items import MergeItem, confine, gather
from pgfs.history.merge.matching import InodeIdentities, Matching, left_to_theirs, saved_in_place
from pgfs.history.merge.merge_base import Ancestry, Base, VirtualBase, graft, versions_in
from pgfs.history.merge.placement import Placement, paths_in
from pgfs.history.merge.repositories import Repositories
from pgfs.history.merge.text_merge import AdjacentLineMerger, TextMerger
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Node, Tree, have_same_attributes
from pgfs.model import databases, paths
from pgfs.model.edits import Detail, Side
from pgfs.model.limits import DATABASES, LAYER
from pgfs.model.versions import View, not_in_all, segment_of, spell, tip_of

_LAYER, _DATABASES = LAYER.encode(), DATABASES.encode()
_SMALL_SIDE = 4
"""A side is small if it has made less than one in so many of the operations. A shortcut for it then costs little."""


@dataclass(frozen=True)
class MergeOptions:
    preferred: Side | None = None
    includes_ignored: bool = False
    paths: Collection[bytes] = ()
    drivers: Drivers = field(default_factory=lambda: Drivers({}))
    reads_rules: bool = True
    """Whether the drivers in the tree's .pgfsmerge apply."""
    reshape: Callable[[Tree, Tree], tuple[Tree, Tree]] | None = None
    """Given ours and theirs, returns the base and the theirs to merge instead. `pgfs replay` uses it."""
    texts: type[TextMerger] = TextMerger
    choices: Mapping[str, Side] = field(default_factory=dict)
    """The side that wins at each of these paths, spelled as in a Conflict. `preferred` settles the other conflicts."""


async def merge(draft: Draft, source: int, options: MergeOptions) -> None:
    ancestry = await Ancestry.load(draft.database, draft.branch.workspace_id)
    bases = ancestry.bases(tip_of(draft.view), source)
    await _draft(draft, source, {path: await _as_taken(draft, source, base) for path, base in bases.items()}, options)
    draft.warnings += await dependencies.advice(draft) + ([] if options.paths else await _databases_left(draft, source))


async def _databases_left(draft: Draft, source: int) -> list[str]:
    database, workspace = draft.database, draft.branch.workspace_id
    if not (timeline := await DatabaseTimeline.load(database, workspace)).names:
        return []
    view, notes = await draft.trees.view(source), []
    branch, is_head = await database.row(
        "select b.name, b.head = $2 and b.deleted_at is null from pgfs_data.segment s join pgfs_data.branch b"
        " on b.workspace = $1 and b.id = s.branch where s.workspace = $1 and s.number = pgfs_data.segment_of($2)",
        workspace, source,
    ) or ("", False)  # fmt: skip
    ref = branch if is_head else spell(source)
    for name in timeline.names:
        if await timeline.is_ahead(name, view, draft.view):
            if await draft.trees.find(view, databases.directory_of(name)):
                way = f"To take its database in place of this branch's: pgfs db restore {name} {ref}"
                notes.append(f"{ref} has changed database {name}, which a merge leaves alone. {way}")
            elif await draft.trees.find(draft.view, databases.directory_of(name)):
                notes.append(f"{ref} has removed database {name}, which a merge leaves alone.")
    return notes


async def _as_taken(draft: Draft, source: int, base: Base) -> Base:
    """The base as a side really got it.

    A fork or a rollback to a tree with thinned files starts by removing them. The merge must not treat those removals
    as that side's deletions, so the base becomes the version after them.
    """
    if isinstance(base, int) and await thinning.is_partial(draft.database, draft.branch.workspace_id, ((base, base),)):
        for view in (await draft.trees.view(source), draft.view):
            for (_, last), (first, _) in pairwise(view):
                if last == base:
                    return first
    return base


async def replay(draft: Draft, before: int, after: int, preferred: Side | None) -> None:
    """Applies the difference between two versions. For an undo, `after` is the earlier of the two.

    The tree's drivers do not apply: one that picks a side would drop later work, or this change, without a conflict.
    """
    choices: dict[str, Side] = dict.fromkeys(draft.overruled, "theirs")
    options = MergeOptions(preferred, True, reads_rules=False, texts=AdjacentLineMerger, choices=choices)
    await _draft(draft, after, {b"": before}, options)
    draft.detail = Detail(base=before)


async def merge_reshaped(draft: Draft, start: int, source: int, options: MergeOptions) -> None:
    """Merges with the base that `options.reshape` builds. It may differ from the source only where `start` does."""
    await _draft(draft, source, {b"": start}, options)
    draft.detail = Detail()


async def _draft(draft: Draft, source: int, bases: Mapping[bytes, Base], options: MergeOptions) -> None:
    draft.source = source
    with closing(options.texts()) as texts:
        await _Merge(draft, source, bases, options, texts).run()


class _Merge:
    def __init__(
        self, draft: Draft, source: int, bases: Mapping[bytes, Base], options: MergeOptions, texts: TextMerger
    ) -> None:
        self._draft, self._source, self._bases, self._options, self._texts = draft, source, bases, options, texts
        self._subtrees = ChangedSubtrees(
            draft.database, draft.branch.workspace_id, draft.kind != "merge", draft.remember
        )
        self._views: dict[int, View] = {}
        self._trees: dict[Base, Tree] = {}
        self._ignored: dict[int, Tree] = {}
        self._identities = InodeIdentities(())

    async def run(self) -> None:
        draft, options, ours = self._draft, self._options, tip_of(self._draft.view)
        views = await self._prepare([ours, self._source, *(v for b in self._bases.values() for v in versions_in(b))])
        if not options.paths and _is_small([views[0], views[2]], views):
            await self._subtrees.pair(views[0], views[2])
        base = (
            await self._load_named_files(views)
            or await self._load_where_theirs_changed(views)
            or await self._load_changes(views)
        )
        theirs = self._trees[self._source]
        if options.reshape:
            base, theirs = options.reshape(self._trees[ours], theirs)
        trees = base, self._trees[ours], theirs
        plain = await self._plain_files(*trees)
        base, mine, other = ({path: node for path, node in tree.items() if path not in plain} for tree in trees)
        items = await self._items(base, mine, other, self._ignored[ours])
        wanted, _ = await self._subtrees.find_with_databases(list(self._views.values()), options.paths)
        covered = confine(items, wanted) if wanted and b"" not in wanted else []
        files = FileMerger(self._subtrees, self._texts, options.drivers, options.preferred, choices=options.choices)
        is_taking_back = draft.kind in ("undo", "redo")
        await files.mark_logs(items, lambda item: item.any_state.node.inode in draft.open_logs, is_taking_back)
        await files.decide(items)
        log_files.note_left(draft, files.logs_left)
        repositories = Repositories(draft, self._subtrees)
        await repositories.decide(items)
        draft.is_worth_logging = any(map(_is_changed_by_theirs, items))
        placement = Placement(items, options.preferred, options.choices)
        layout = placement.settle()

        ignored = [path for path in await self._skipped() if not covered or _overlaps(path, covered)]
        left = repositories.left
        draft.conflicts = sorted({*placement.conflicts, *files.conflicts}, key=lambda c: (c.path, c.kind, c.reason))
        draft.ignored = [paths.spelled(path) for path in ignored]
        draft.repositories_left = [paths.spelled(path) for path in sorted(left)]
        draft.detail = Detail(tuple(map(paths.spelled, covered)), tuple(map(paths.spelled, sorted({*left, *ignored}))))
        if not draft.conflicts:
            await Applier(draft, self._subtrees, items, layout).apply()
            old, new = ({path: node for path, node in tree.items() if path in plain} for tree in trees[1:])
            await Copier(draft, self._subtrees).replace(b"", old, new)
            await repositories.draft(paths_in(layout))

    async def _plain_files(self, base: Tree, ours: Tree, theirs: Tree) -> set[bytes]:
        """The files that simply become as in theirs. Items for them would slow a large undo by a third."""
        draft, options = self._draft, self._options
        if options.paths or options.reshape:
            return set()
        found = left_to_theirs(base, ours, theirs, self._identities)
        if found and await thinning.is_partial(draft.database, draft.branch.workspace_id, self._views[self._source]):
            return set()
        return {path for path in found if ours[path].inode not in draft.open_logs}

    async def _prepare(self, versions: list[int]) -> list[View]:
        """Checks the paths, reads the rules, and returns the views of `versions`: ours, theirs, and then the bases."""
        subtrees, options = self._subtrees, self._options
        self._views = {version: await subtrees.trees.view(version) for version in dict.fromkeys(versions)}
        views = [self._views[version] for version in [*versions[:3], *(set(versions) - set(versions[:3]))]]
        found = {path for view in self._views.values() for path in await subtrees.find(view, list(options.paths))}
        if missing := sorted(set(options.paths) - found):
            raise PgfsError(f"Neither side has {paths.spelled(missing[0])}.", "pgfs ls REF shows what is there")
        for path in sorted(options.paths):
            for above in list(paths.upwards(path))[1:]:
                if paths.split(above)[1] == git_files.NAME:
                    raise UsageError(
                        f"{paths.spelled(path)} is part of {paths.spelled(above)}, whose parts depend on each other.",
                        "name that directory, or copy the part with pgfs restore REF PATH",
                    )
        for rules in (await subtrees.find(views[0], [RULES_FILE])).values():
            if options.reads_rules and rules.is_file and rules.attributes.size <= LARGEST_MERGED:
                options.drivers.read_rules((await subtrees.contents.read([rules]))[0])
        return views

    async def _load_named_files(self, views: list[View]) -> Tree | None:
        """Loads only the files to which the merge is limited, and returns the base.

        None unless they are files that every tree has in the same place.
        """
        if not (wanted := self._options.paths):
            return None
        base = await self._load(views, ways={above for path in wanted for above in paths.upwards(path)})
        if not all(path in base and not base[path].is_directory for path in wanted):
            return None
        olds = [self._trees[tip_of(view)] for view in views[2:]]
        sides = [self._trees[tip_of(view)] for view in views[:2]]
        return base if await self._are_in_place(views, product(olds, sides)) else None

    async def _load_where_theirs_changed(self, views: list[View]) -> Tree | None:
        """Loads the trees only where theirs differs from a base, and returns the base. Elsewhere ours stays as it is.

        None if ours has added, removed or moved anything there. Only the whole trees can tell what became of it.
        """
        if self._options.reshape or not _is_small(views[1:], views):
            return None
        base = await self._load_changes(views, 1)
        if not await self._are_in_place(views, [(base, self._trees[tip_of(views[0])])]):
            return None
        await self._subtrees.widen(views, [node for tree in self._trees.values() for node in tree.values()])
        return base

    async def _are_in_place(self, views: list[View], pairs: Iterable[tuple[Tree, Tree]]) -> bool:
        """Whether each (base, side) has the same files at the same paths, whatever the rest of their trees holds."""
        pairs, trees = list(pairs), self._subtrees.trees
        if any(base[path].inode != side[path].inode for base, side in pairs for path in base.keys() & side.keys()):
            self._identities = InodeIdentities(await trees.descents(not_in_all(views)))
        saved = [saved_in_place(base, side, self._identities) for base, side in pairs]
        if None in saved:
            return False
        inodes = [node.inode for nodes in saved for node in nodes or ()]
        return not (inodes and any([await trees.attributes(view, inodes) for view in views[2:]]))

    async def _load_changes(self, views: list[View], first: int = 0) -> Tree:
        """Loads the trees where those from the `first` on differ, and returns the base."""
        await self._subtrees.narrow(views[first:])
        versions = _in_some(not_in_all(views), views[first:])
        self._identities = InodeIdentities(await self._subtrees.trees.descents(versions))
        return await self._load(views, first)

    async def _load(self, views: list[View], first: int = 0, ways: Container[bytes] | None = None) -> Tree:
        subtrees, self._trees = self._subtrees, {}
        pruner = GitPruner(subtrees) if self._options.includes_ignored else IgnoredPaths(subtrees, self._texts)
        trees = await subtrees.load(await subtrees.roots(views), pruner, first, ways, _DATABASES)
        if _LAYER in trees[-1] and await self._draft.find(_DATABASES):  # or the databases would go with it
            trees[1].setdefault(_LAYER, trees[-1][_LAYER])
        for view, tree in zip(views, trees, strict=True):
            ignored = {path: node for path, node in tree.items() if node.is_pruned and path not in pruner.repositories}
            self._ignored[tip_of(view)] = ignored
            self._trees[tip_of(view)] = {path: node for path, node in tree.items() if path not in ignored}
        return graft({path: await self._tree(base) for path, base in self._bases.items()})

    async def _tree(self, base: Base) -> Tree:
        """The tree of a base. A virtual base is merged in memory."""
        if base not in self._trees:
            assert isinstance(base, VirtualBase)
            items = await self._items(
                await self._tree(base.base), await self._tree(base.one), self._trees[base.other], {}
            )
            await FileMerger(self._subtrees, self._texts, self._options.drivers, None, is_virtual_base=True).decide(
                items
            )
            self._trees[base] = {
                path: dataclasses.replace(item.content, attributes=item.attributes)
                for item, path in paths_in(Placement(items, None, {}).settle()).items()
            }
        return self._trees[base]

    async def _items(self, base: Tree, ours: Tree, theirs: Tree, ignored: Tree) -> list[MergeItem]:
        mine, other = Matching(base, ours, self._identities), Matching(base, theirs, self._identities)
        await mine.follow_copies(other, self._subtrees.contents)
        await other.follow_copies(mine, self._subtrees.contents)
        return gather(mine, other, ignored)

    async def _skipped(self) -> list[bytes]:
        """The ignored paths that theirs may have changed."""
        theirs, skipped = self._ignored[self._source], set[bytes]()
        for version in {version for base in self._bases.values() for version in versions_in(base)} - {self._source}:
            base = self._ignored[version]
            ruled = [path for path in base.keys() | theirs.keys() if version in versions_in(self._base_of(path))]
            pairs = {path: (base[path], theirs[path]) for path in ruled if path in base and path in theirs}
            skipped.update(path for path in ruled if path not in pairs)
            if pairs:
                touched = await self._subtrees.trees.touched([self._views[version], self._views[self._source]])
                pairs = {path: (a, b) for path, (a, b) in pairs.items() if _may_differ(a, b, touched)}
                same = await self._subtrees.contents.same(pair for pair in pairs.values() if not pair[0].is_directory)
                skipped.update(
                    path
                    for path, (a, b) in pairs.items()
                    if (a, b) not in same or not have_same_attributes(a.attributes, b.attributes)
                )
        return sorted(skipped)

    def _base_of(self, path: bytes) -> Base:
        return next(self._bases[above] for above in paths.upwards(path) if above in self._bases)


def _is_small(some: list[View], views: list[View]) -> bool:
    """Whether few of the operations by which all the trees differ lie between these."""
    few, many = (sum(last - first + 1 for first, last in not_in_all(each)) for each in (some, views))
    return few * _SMALL_SIDE < many


def _in_some(versions: View, views: list[View]) -> View:
    """Those of the versions that any of the views has. Each of their stretches must lie within one segment."""
    reach = {segment_of(last): last for last in sorted(last for view in views for _, last in view)}
    return tuple((low, min(high, end)) for low, high in versions if (end := reach.get(segment_of(low), 0)) >= low)


def _may_differ(a: Node, b: Node, touched: set[int]) -> bool:
    return a.inode != b.inode or a.inode in touched or bool(a.side_files or b.side_files)


def _is_changed_by_theirs(item: MergeItem) -> bool:
    is_deleted = item.base is not None and item.theirs is None
    return not item.stays_ours and ("theirs" in item.changed_by or item.is_moved("theirs") or is_deleted)


def _overlaps(path: bytes, tops: list[bytes]) -> bool:
    return paths.is_within(path, tops) or any(paths.is_within(top, [path]) for top in tops)
