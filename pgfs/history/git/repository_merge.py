"""Merges a `.git` three ways, by its parts. docs/guides/git.md gives the rules."""

import re
import stat
from collections import defaultdict
from contextlib import closing

from pgfs.history.edits.draft import Draft
from pgfs.history.edits.file_copier import Copier
from pgfs.history.git import objects
from pgfs.history.git.advice import Advice
from pgfs.history.git.git_files import STORES, GitFiles, common_of, owner
from pgfs.history.git.objects import Commits
from pgfs.history.git.ref_merge import RefMerge, Saved
from pgfs.history.merge.text_merge import AdjacentLineMerger
from pgfs.history.trees.nodes import Node
from pgfs.model import paths
from pgfs.model.git import config, git_index, refs
from pgfs.model.git.refs import HEAD

_REFS = re.compile(rb"/(HEAD|packed-refs|refs/.*)", re.DOTALL)
_INDEX = re.compile(rb"/(index|sharedindex\.\w+)")
_OF_CHECKOUT = re.compile(rb"/([A-Z_]+|(rebase-merge|rebase-apply|sequencer|refs)/.*)", re.DOTALL)
"""The state of a merge, a rebase or a bisection that is under way. A rebase's list can name programs to run."""
_OPERATIONS = (b"/rebase-", b"/sequencer")
_MADE_ON_DEMAND = re.compile(rb"/(refs/|logs|rebase-|sequencer)")
_SETTINGS = re.compile(rb"/(config|config\.worktree|hooks/.*(?<!\.sample)|info/(attributes|exclude|sparse-checkout))")
_BY_PRODUCTS = re.compile(rb"/(FETCH_HEAD|ORIG_HEAD|COMMIT_EDITMSG|gc\.(log|pid)|info/refs|logs/.*)", re.DOTALL)
_INERT = re.compile(
    rb"/(HEAD|packed-refs|index|sharedindex\.\w+|shallow|description|gitdir|locked|hooks/[^/]+\.sample"
    rb"|info/(exclude|sparse-checkout)|(refs|logs)/.*)",
    re.DOTALL,
)


class RepositoryMerge:
    """Applies differences to our `.git`, one after another, and then drafts the result.

    A merge takes another side's work, and is wary of it. Otherwise work is being taken back, and all of it counts.
    """

    def __init__(self, draft: Draft, ours: GitFiles, is_merge: bool) -> None:
        self._draft, self._original, self._is_merge = draft, ours, is_merge
        self._subtrees = ours.reader.subtrees
        self._sources: list[GitFiles] = []
        self.result = ours.copy()
        self.advice = Advice(is_merge)
        self.kept: set[bytes] = set()
        """The git directories that stay as they are, although the other side has changed or deleted them."""
        self.added: set[bytes] = set()
        """Those that only the other side has."""

    @property
    def has_changes(self) -> bool:
        return self.result.nodes != self._original.nodes

    async def apply(self, base: GitFiles, theirs: GitFiles) -> None:
        """Applies the difference from `base` to `theirs`."""
        ours = self.result.copy()
        directories = base.git_directories() | ours.git_directories() | theirs.git_directories()
        changed = await _changed(base, theirs, directories)
        merged: list[bytes] = []
        for directory in sorted(directories):
            is_open = not directory or owner(directory, directories) in merged
            if is_open and await self._is_merged_by_parts(directory, base, ours, theirs):
                merged.append(directory)
        for common in [directory for directory in merged if common_of(directory) == directory]:
            present = self.result.git_directories() | set(merged)
            worktrees = [each for each in sorted(present) if common_of(each) == common and each in ours.nodes]
            stores = [node for side in (ours, theirs) if (node := side.nodes.get(common + STORES[0]))]
            commits = Commits(self._subtrees, stores)
            merge = RefMerge(base, ours, theirs, common, worktrees, commits)
            await merge.apply(self.result, self._is_merge)
            self.advice.note_saved(common, merge.saved)
            for directory in (each for each in worktrees if each in merged):
                unstaged = await self._merge_index(directory, base, theirs, changed[directory])
                await self._merge_files(directory, base, theirs, changed[directory], directory in merge.followed)
                await self.advice.note_checkout(directory, base, self.result, theirs, commits, unstaged)
        self._merge_directories(base, theirs, directories, merged)

    def needs_objects_of(self, source: GitFiles) -> None:
        self._sources.append(source)

    async def leave_out(self, worktree: bytes) -> None:
        """Drops a linked worktree that has been added, but not the commits that only its HEAD leads to."""
        if refs.is_id(head := (await self.result.read(worktree + b"/HEAD")).strip()):
            saved = Saved.of(HEAD, head)
            self.result.write(common_of(worktree) + b"/" + saved.saved_as, head + b"\n")
            self.advice.note_saved(common_of(worktree), [saved])
        self.result.put(worktree, None)

    def finish(self) -> None:
        """Call after the last difference. A git directory that stays must not be taken back in part."""
        for directory in self.kept:
            self.result.put(directory, None)
            if top := self._original.nodes.get(directory):
                self.result.put(directory, top)
                self.result.nodes |= {path: self._original.nodes[path] for path in self._original.below(directory)}

    async def draft(self, top: bytes) -> None:
        """`top` is where our `.git` is in the draft, or an empty directory if we have none."""
        draft, result = self._draft, self.result
        if not result.nodes:
            await draft.remove(top)
            return
        present, wanted = self._original.stored, await result.to_store(self._original)
        for path in paths.topmost(present.keys() - wanted.keys()):
            await draft.remove(top + path)
        new = {path: node for path, node in sorted(wanted.items()) if present.get(path) is not node}
        await self._subtrees.contents.load(new.values())
        copier = Copier(draft, self._subtrees)
        for path, node in new.items():
            there = await draft.find(top + path) if node.is_directory else None
            if not (there and stat.S_ISDIR(there.attributes.mode)):
                await copier.put(top + path, node, node.attributes, node.inode or None)
        for store in (directory + name for directory in sorted(result.git_directories()) for name in STORES):
            ours = self._original.nodes.get(store)
            sources = [result, *self._sources] if store in result.nodes and not ours else self._sources
            for theirs in dict.fromkeys(filter(None, (source.nodes.get(store) for source in sources))):
                if theirs.is_directory and theirs.view and await draft.find(paths.split(top + store)[0]):
                    await objects.add_lacking(draft, self._subtrees, top + store, ours, theirs)
        draft.git_notes += await self.advice.worded(result, top, draft.mount)

    async def _is_merged_by_parts(self, directory: bytes, base: GitFiles, ours: GitFiles, theirs: GitFiles) -> bool:
        """Otherwise this adds, removes or keeps the git directory as a whole."""
        if directory not in theirs.nodes:
            if directory in base.nodes and directory in ours.nodes:
                if await are_alike(base, ours, directory):
                    self.result.put(directory, None)
                else:
                    self.kept.add(directory)
        elif directory not in ours.nodes:
            if directory not in base.nodes:
                await self._add(directory, theirs)
            elif self._is_merge and not await are_alike(base, theirs, directory):
                self.kept.add(directory)
        else:
            return True
        return False

    async def _add(self, directory: bytes, theirs: GitFiles) -> None:
        directories = theirs.git_directories()
        self.added.update(each for each in directories if paths.is_within(each, [directory]))
        for path in (directory, *sorted(theirs.below(directory))):
            node, name = theirs.nodes[path], path.removeprefix(owner(path, directories))
            is_plain = node.is_directory or (node.is_file and _INERT.fullmatch(name))
            if not self._is_merge or (is_plain and not name.startswith(_OPERATIONS)):
                self.result.put(path, node)
            elif name in (b"/config", b"/commondir") and node.is_file:
                data = await theirs.read(path)
                safe = config.inert(data) if name == b"/config" else b"../..\n"
                self.result.write(path, safe, like=node)
                self.advice.settings_left += [path] * (safe != data)
            elif _SETTINGS.fullmatch(name):
                self.advice.settings_left.append(path)

    async def _merge_index(
        self, directory: bytes, base: GitFiles, theirs: GitFiles, changed: list[bytes]
    ) -> list[bytes]:
        """Returns the paths that both sides have staged differently."""
        files = [path for path in changed if _INDEX.fullmatch(path, len(directory))]
        if not files:
            return []
        old, mine, new = [await side.index(directory) for side in (base, self.result, theirs)]
        if not (old and mine and new):
            for path in files if new else ():
                await self._take(path, base, theirs)
            return []
        index, contested = git_index.merged(old, mine, new)
        if index:
            if self._is_merge and (unmerged := sorted(index.unmerged() - mine.unmerged())):
                self.advice.unmerged[directory] = unmerged
            path = directory + b"/" + git_index.NAME
            if not index.entries and path not in theirs.nodes:
                self.result.put(path, None)
            else:  # it keeps its time, by which git tells which entries it cannot trust
                self.result.write(path, git_index.serialised(index))
            for name, tree in git_index.new_trees(index, mine).items():
                self.result.write(b"%s/objects/%s/%s" % (common_of(directory), name[:2], name[2:]), tree)
        return contested

    async def _merge_files(
        self, directory: bytes, base: GitFiles, theirs: GitFiles, changed: list[bytes], is_followed: bool
    ) -> None:
        now, new = await self.result.own_refs(directory), await theirs.own_refs(directory)
        for path in changed:
            name = path[len(directory) :]
            if name.startswith(b"/logs/"):
                ref = name.removeprefix(b"/logs/")
                is_ours = not is_followed if ref == HEAD else now.get(ref) != new.get(ref)
                if ref in now and ref != refs.STASH and not (self._is_merge and is_ours):
                    await self._merge_log(path, base, theirs)
            elif name == b"/shallow":
                await self._merge_shallow(path, theirs, is_exact=now == new)
            elif _SETTINGS.fullmatch(name):
                await self._merge_setting(path, base, theirs)
            elif not (self._is_merge or _is_merged_elsewhere(directory, name)) and (
                is_followed or not _OF_CHECKOUT.fullmatch(name)
            ):
                await self._take(path, base, theirs)

    async def _merge_setting(self, path: bytes, base: GitFiles, theirs: GitFiles) -> None:
        if self._is_merge:
            is_done = await self.result.read(path) == await theirs.read(path)
        else:
            is_done = await self._take(path, base, theirs) or await self._merge_text(path, base, theirs)
        self.advice.settings_left += [path] * (not is_done)

    async def _take(self, path: bytes, base: GitFiles, theirs: GitFiles) -> bool:
        """Gives the file their state. False if ours has changed it too."""
        old, mine, new = (side.nodes.get(path) for side in (base, self.result, theirs))
        if await self._are_same(mine, new):
            return True
        if is_as_base := await self._are_same(old, mine):
            self.result.put(path, new)
        return is_as_base

    async def _are_same(self, one: Node | None, other: Node | None) -> bool:
        if not (one and other):
            return one is other
        return one.attributes.mode == other.attributes.mode and bool(await self._subtrees.contents.same([(one, other)]))

    async def _merge_text(self, path: bytes, base: GitFiles, theirs: GitFiles) -> bool:
        sides = (base, self.result, theirs)
        if not all(path in side.nodes and side.nodes[path].is_file for side in sides):
            return False
        old, mine, new = [await side.read(path) for side in sides]
        with closing(AdjacentLineMerger()) as texts:
            if (merged := texts.merge(old, mine, new)) is not None:
                self.result.write(path, merged)
        return merged is not None

    async def _merge_log(self, path: bytes, base: GitFiles, theirs: GitFiles) -> None:
        old, mine, new = [await side.read(path) for side in (base, self.result, theirs)]
        if (log := refs.merged_log(old, mine, new, removes=not self._is_merge)) == new and log != mine:
            self.result.put(path, theirs.nodes.get(path))
        elif log != mine:
            self.result.write(path, log)

    async def _merge_shallow(self, path: bytes, theirs: GitFiles, is_exact: bool) -> None:
        """It lists the commits whose parents are missing. One too many does no harm, but one too few does."""
        mine, new = [set((await side.read(path)).splitlines(True)) for side in (self.result, theirs)]
        if is_exact and not self._is_merge:
            self.result.put(path, theirs.nodes.get(path))
        elif new - mine:
            self.result.write(path, b"".join(sorted(mine | new)))

    def _merge_directories(
        self, base: GitFiles, theirs: GitFiles, directories: set[bytes], merged: list[bytes]
    ) -> None:
        """git needs some empty directories, and takes others to mean that an operation is under way."""
        for path in sorted(base.nodes.keys() ^ theirs.nodes.keys(), reverse=True) if not self._is_merge else ():
            directory, there, wanted = owner(path, directories), self.result.nodes.get(path), theirs.nodes.get(path)
            name = path[len(directory) :]
            if directory not in merged or path in directories or _is_in_store(path, directory):
                continue
            if wanted and wanted.is_directory and not (there or _MADE_ON_DEMAND.match(name)):
                self.result.put(path, wanted)
            is_empty = there and there.is_directory and not (there.is_pruned or any(self.result.below(path)))
            if is_empty and not wanted and name != b"/refs":
                self.result.put(path, None)


async def are_alike(one: GitFiles, other: GitFiles, top: bytes = b"") -> bool:
    """Whether nobody has worked in a git directory. `git status`, `git fetch` and `git gc` do not count."""
    directories = one.git_directories() | other.git_directories()
    for directory, changed in (await _changed(one, other, directories)).items():
        if not paths.is_within(directory, [top]):
            continue
        names = {path[len(directory) :] for path in changed}
        if any(not (_REFS.fullmatch(n) or _INDEX.fullmatch(n) or _BY_PRODUCTS.fullmatch(n)) for n in names):
            return False
        if any(map(_INDEX.fullmatch, names)):
            a, b = await one.index(directory), await other.index(directory)
            if not (a and b and a.staged() == b.staged()):
                return False
    for directory in (each for each in directories if paths.is_within(each, [top])):
        if await _own_work(one, directory) != await _own_work(other, directory):
            return False
    return True


async def _own_work(files: GitFiles, directory: bytes) -> object:
    own = {
        name: value for name, value in (await files.own_refs(directory)).items() if not name.startswith(refs.REMOTES)
    }
    stash = refs.merged_stash(b"", await files.read(directory + b"/logs/" + refs.STASH), b"")[0]
    return own, refs.resolved(await files.refs(directory), HEAD), stash


async def _changed(one: GitFiles, other: GitFiles, directories: set[bytes]) -> dict[bytes, list[bytes]]:
    """For each git directory, the files that differ, except objects."""
    pairs = {path: (one.nodes[path], other.nodes[path]) for path in one.nodes.keys() & other.nodes.keys()}
    same = await one.reader.contents.same(pairs.values())
    found: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for path in sorted(one.nodes.keys() | other.nodes.keys()):
        nodes = [node for side in (one, other) if (node := side.nodes.get(path))]
        is_same = pairs.get(path) in same and nodes[0].attributes.mode == nodes[1].attributes.mode
        directory = owner(path, directories)
        if not (is_same or all(node.is_directory for node in nodes) or _is_in_store(path, directory)):
            found[directory].append(path)
    return found


def _is_in_store(path: bytes, directory: bytes) -> bool:
    return path.startswith(tuple(directory + store + b"/" for store in STORES))


def _is_merged_elsewhere(directory: bytes, name: bytes) -> bool:
    is_ref = _REFS.fullmatch(name) and (common_of(directory) == directory or name == b"/HEAD")
    return bool(is_ref or _INDEX.fullmatch(name))
