"""Rename detection for merges: finds where each of the base's files and directories is on one side."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from pgfs.history.trees.nodes import Contents, Node, Tree
from pgfs.model import paths
from pgfs.model.git.similarity import pair_similar

_LARGEST_COMPARED = 4 << 20
_BYTES_COMPARED = 128 << 20


class InodeIdentities:
    """Which inodes are versions of the same file, according to the log."""

    def __init__(self, descents: Iterable[tuple[int, int | None, int | None]]) -> None:
        self._origins: dict[int, int] = {}
        self._successors: defaultdict[int, list[int]] = defaultdict(list)
        for inode, origin, replaced in descents:
            if origin:
                self._origins[inode] = origin
            if replaced:
                self._successors[replaced].append(inode)
        self._originals = set(self._origins.values())

    def identity(self, node: Node) -> int:
        """The original inode, if this one is a copy that a merge or a restore made."""
        inode = node.inode
        while inode in self._origins:
            inode = self._origins[inode]
        return inode

    def is_copied(self, node: Node) -> bool:
        """Whether it is a copy, or has one."""
        return node.inode in self._origins or node.inode in self._originals

    def successors(self, node: Node) -> list[int]:
        """The inodes that replaced this one, as an editor's save does, and those that replaced them in turn."""
        found, seen = [node.inode], {node.inode}
        for inode in found:  # it grows as it is read
            found += [successor for successor in self._successors.get(inode, ()) if successor not in seen]
            seen.update(self._successors.get(inode, ()))
        return found[1:]


class Matching:
    """Pairs the base's paths with one side's paths.

    A new inode in a file's place counts as a new version of that file. Other files are followed by inode, and
    follow_copies() then follows the remaining ones by content.
    """

    def __init__(self, base: Tree, side: Tree, identities: InodeIdentities) -> None:
        self.base, self.side = base, side
        self.pairs = {b"": b""}
        """Maps a path in the base to its path on the side."""
        self._identities = identities
        self._identity = identities.identity
        self._taken = {b""}
        self._old = {self._identity(node) for node in base.values()}
        self._holders: defaultdict[int, list[bytes]] = defaultdict(list)
        for path in sorted(side, reverse=True):
            self._holders[self._identity(side[path])].append(path)
        self._match()

    def gone(self) -> list[bytes]:
        return [path for path in self.base if path not in self.pairs]

    def added(self) -> list[bytes]:
        return [path for path in self.side if path not in self._taken]

    async def follow_copies(self, other: "Matching", contents: Contents) -> None:
        """Finds files that were moved by copying and deleting. That reads content, so it tries only the files that
        matter.
        """
        if wanted := _within_budget(self.base, self._worth_following(other)):
            sizes = [self.base[path].attributes.size for path in wanted]
            least, most = min(sizes) / 2, max(sizes) * 2
            names = {paths.split(path)[1] for path in wanted}
            likely = sorted(self.added(), key=lambda path: paths.split(path)[1] not in names)
            possible = _within_budget(self.side, (p for p in likely if least <= self.side[p].attributes.size <= most))
            if possible:
                thinned = await contents.thinned([*(self.base[p] for p in wanted), *(self.side[p] for p in possible)])
                wanted = [path for path in wanted if self.base[path] not in thinned]
                possible = [path for path in possible if self.side[path] not in thinned]
                gone = dict(zip(wanted, await contents.read([self.base[path] for path in wanted]), strict=True))
                added = dict(zip(possible, await contents.read([self.side[path] for path in possible]), strict=True))
                for old, (new, _) in pair_similar(gone, added).items():
                    self._pair(old, new)
        if self._infer_directories():
            self._match()

    def _worth_following(self, other: "Matching") -> list[bytes]:
        """Paths that are gone here, and that the other side changed or moved, or whose directory it added to."""
        gone = self.gone()
        before = {new: old for old, new in other.pairs.items()}
        filled = {before.get(paths.split(path)[0]) for path in other.side if other._is_new_there(path, before)}
        emptied = {path for path in filled if path is not None and path not in self.pairs}
        return [
            path
            for path in gone
            if paths.is_within(path, emptied)
            or (
                path in other.pairs
                and (other.pairs[path] != path or not self.base[path].is_known_same(other.side[other.pairs[path]]))
            )
        ]

    def _is_new_there(self, path: bytes, before: Mapping[bytes, bytes]) -> bool:
        return path not in before or (bool(path) and self._place(before[path]) != path)

    def _match(self) -> None:
        """Tries the strongest evidence first. Directories go before files, since a file's place depends
        on its parent.
        """
        gone = sorted(self.gone())
        for path in gone:
            if self.base[path].is_directory and not self._by_place(path, any_occupant=False):
                self._by_identity(path)
        for path in self.gone():
            self._by_place(path, any_occupant=False)
        for path in sorted(self.gone()):
            self._by_identity(path)
        for path in sorted(self.gone()):
            self._by_place(path, any_occupant=True)
        added = {self.side[path].inode: path for path in self.added()}
        for path in sorted(self.gone()):
            for successor in self._identities.successors(self.base[path]):
                if successor in added and self._pair(path, added[successor]):
                    break

    def _place(self, path: bytes) -> bytes | None:
        """The path on the side, if only the directories above it have moved."""
        parent, name = paths.split(path)
        return self.pairs[parent] + b"/" + name if parent in self.pairs else None

    def _by_place(self, path: bytes, any_occupant: bool) -> bool:
        place = self._place(path)
        if place is None or place not in self.side:
            return False
        occupant = self._identity(self.side[place])
        is_other = occupant in self._old and occupant != self._identity(self.base[path])
        return (any_occupant or not is_other) and self._pair(path, place)

    def _by_identity(self, path: bytes) -> None:
        holders = self._holders[self._identity(self.base[path])]
        while holders and not self._pair(path, holders.pop()):
            pass

    def _infer_directories(self) -> bool:
        """Pairs a directory that is gone with the new one that holds most of its entries. Returns
        whether it found any.
        """
        children: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for path in self.base:
            children[paths.split(path)[0]].append(path)
        count = len(self.pairs)
        for directory in sorted(self.gone(), reverse=True):
            homes = Counter(paths.split(self.pairs[path])[0] for path in children[directory] if path in self.pairs)
            for home, votes in homes.most_common(1):
                if 2 * votes > len(children[directory]):
                    self._pair(directory, home)
        return len(self.pairs) > count

    def _pair(self, old: bytes, new: bytes) -> bool:
        if new in self._taken or _kind(self.base[old]) != _kind(self.side[new]):
            return False
        self.pairs[old] = new
        self._taken.add(new)
        return True


def saved_in_place(base: Tree, side: Tree, identities: InodeIdentities) -> list[Node] | None:
    """The side's files that have a new inode, if that is all by which its names differ from the base's. Otherwise None.

    If no part of the base has those inodes, a Matching pairs each path with itself, whatever lies outside these trees.
    A hard link or a database's side file may lie outside, so either gives None.
    """
    if base.keys() != side.keys():
        return None
    saved = []
    for path, node in side.items():
        old = base[path]
        if _kind(old) != _kind(node) or not (_stands_alone(old) and _stands_alone(node)):
            return None
        if identities.identity(old) != identities.identity(node):
            if node.is_directory or identities.is_copied(node):
                return None
            saved.append(node)
    return saved


def left_to_theirs(base: Tree, ours: Tree, theirs: Tree, identities: InodeIdentities) -> set[bytes]:
    """The files that ours is known not to have changed, and that no side has moved, linked or copied.

    A Matching pairs each with itself, and pairs the other paths the same with or without them.
    """
    uses = Counter([identities.identity(node) for tree in (base, ours, theirs) for node in tree.values()])
    found, unmoved = set(), {b""}
    for path, mine in ours.items():
        old, new = base.get(path), theirs.get(path)
        if mine.is_pruned or not (old and new and old.inode == mine.inode and paths.split(path)[0] in unmoved):
            continue
        if mine.is_directory:
            unmoved.update([path] * (new.inode == mine.inode))
        elif mine.is_file and new.is_file and old.is_known_same(mine) and old.attributes == mine.attributes:
            before, after = identities.identity(mine), identities.identity(new)
            if _stands_alone(mine) and _stands_alone(new) and uses[before] + (after != before) * uses[after] == 3:
                found.add(path)
    return found


def _stands_alone(node: Node) -> bool:
    return node.is_directory or (node.attributes.nlink == 1 and node.side_files is None)


def _kind(node: Node) -> tuple[bool, bool]:
    return node.is_directory, node.is_pruned


def _within_budget(tree: Tree, candidates: Iterable[bytes]) -> list[bytes]:
    chosen, left = [], _BYTES_COMPARED
    for path in candidates:
        if tree[path].is_file and 0 < (size := tree[path].attributes.size) <= min(left, _LARGEST_COMPARED):
            chosen.append(path)
            left -= size
    return chosen
