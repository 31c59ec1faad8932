"""A repository's objects, read from the database: which of them another tree lacks, and how commits descend."""

import heapq
import re
import zlib
from collections.abc import Sequence

from pgfs.history.edits.draft import Draft
from pgfs.history.edits.file_copier import Copier
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Node, Tree
from pgfs.model import paths
from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, block_count
from pgfs.model.git import packs, refs
from pgfs.model.git.packs import PackIndex
from pgfs.store.trees import Trees

_LOOSE = re.compile(rb"/([0-9a-f]{2})/([0-9a-f]{38}|[0-9a-f]{62})")
_PACK = re.compile(rb"(/pack/\w+-([0-9a-f]{40}|[0-9a-f]{64}))\.\w+")
_DERIVED = re.compile(rb".*/(\.?tmp[-_].*|multi-pack-index.*|commit-graphs?(/.*)?|packs|.*\.(lock|bitmap))", re.DOTALL)
"""Temporary files, and caches that describe one repository's set of packs."""
_MOST_COMMITS, _LARGEST_COMMIT, _LONGEST_CHAIN, _CACHED_BLOCKS = 5000, 256 << 10, 100, 16


async def add_lacking(draft: Draft, subtrees: ChangedSubtrees, path: bytes, ours: Node | None, theirs: Node) -> None:
    """Copies into the store at `path` what only theirs has, and mends what ours has overwritten."""
    subtrees = subtrees.unnarrowed()
    if ours:
        await subtrees.narrow([ours.view, theirs.view])
    present, other = await subtrees.load([n and subtrees.node(n.view, n.inode, n.attributes) for n in (ours, theirs)])
    damaged = {(present[p], node) for p, node in other.items() if p in present and _is_named_by_content(p)}
    damaged = {(a, b) for a, b in damaged if a.inode == b.inode or not a.attributes.size}
    damaged -= await subtrees.contents.same(damaged)
    wanted = {p: node for p, node in other.items() if p not in present and not _DERIVED.fullmatch(p)}
    if ours and any(map(_is_named_by_content, wanted)) and not damaged:
        wanted = await _unless_packed(subtrees, ours, wanted)
    wanted |= {p: node for p, node in other.items() if (present.get(p), node) in damaged}
    holding = {paths.split(p)[0] for p in wanted}
    await subtrees.contents.load(wanted.values())
    copier = Copier(draft, subtrees)
    for name, node in wanted.items():
        is_needed = name in holding or len(paths.split(name)[1]) != 2 or not node.is_directory
        if is_needed and (name in present or not await draft.find(path + name)):
            await copier.put(path + name, node, node.attributes, node.inode)


def _is_named_by_content(path: bytes) -> bool:
    return bool(_LOOSE.fullmatch(path) or (_PACK.fullmatch(path) and path.endswith((b".pack", b".idx"))))


async def _unless_packed(subtrees: ChangedSubtrees, store: Node, wanted: Tree) -> Tree:
    """Leaves out the objects, and the whole packs, that our packs hold. So a `git gc` is not undone."""
    own = [index for index, _ in await _packs_of(subtrees, store)]
    held = set[bytes]()
    for path, node in wanted.items():
        if loose := _LOOSE.fullmatch(path):
            ids = [bytes.fromhex((loose[1] + loose[2]).decode())]
        elif own and (pack := _PACK.fullmatch(path)) and path.endswith(b".idx"):
            ids = PackIndex((await subtrees.contents.read([node]))[0], len(pack[2]) // 2).ids()
        else:
            continue
        if ids and all(any(index.offset_of(each) is not None for index in own) for each in ids):
            held.add(path.removesuffix(b".idx"))
    return {path: node for path, node in wanted.items() if path.partition(b".")[0] not in held}


async def _packs_of(subtrees: ChangedSubtrees, store: Node) -> list[tuple[PackIndex, Node]]:
    files = await _listing(subtrees.trees, (await _listing(subtrees.trees, store)).get(b"pack"))
    pairs = [
        (index, len(match[2]) // 2, pack)
        for name, index in files.items()
        if name.endswith(b".idx") and (match := _PACK.fullmatch(b"/pack/" + name))
        if (pack := files.get(name.removesuffix(b".idx") + b".pack")) and pack.is_file and index.is_file
    ]
    found = await subtrees.contents.read([index for index, _, _ in pairs])
    return [(PackIndex(data, size), pack) for data, (_, size, pack) in zip(found, pairs, strict=True)]


async def _listing(trees: Trees, directory: Node | None) -> dict[bytes, Node]:
    if not (directory and directory.is_directory and directory.view):
        return {}
    return {name: Node(i, a, directory.view) for name, i, a in await trees.listing(directory.view, directory.inode)}


class Commits:
    """The commits in some stores."""

    def __init__(self, subtrees: ChangedSubtrees, stores: Sequence[Node]) -> None:
        self._subtrees, self._stores = subtrees, stores
        self._known: dict[bytes, tuple[list[bytes], int]] = {}
        self._listings: dict[Node | None, dict[bytes, Node]] = {}
        self._packs: dict[Node, list[tuple[PackIndex, Node]]] = {}
        self._blocks: dict[tuple[Node, int], bytes] = {}

    async def contains(self, tip: bytes | None, commit: bytes | None) -> bool:
        """Whether the commit is the tip or one of its ancestors. False if they are too far apart to tell quickly."""
        if not (tip and commit and refs.is_id(tip) and refs.is_id(commit)) or tip == commit:
            return bool(commit) and tip == commit
        # Both histories are walked from the newest on, until all that is left of the tip's lies below the commit.
        is_below = {tip: False, commit: True}
        waiting = sorted([(-(await self._read(each))[1], each) for each in is_below])
        while len(is_below) < _MOST_COMMITS and not all(is_below[each] for _, each in waiting):
            _, child = heapq.heappop(waiting)
            for parent in (await self._read(child))[0]:
                if parent == commit:
                    return True
                if parent not in is_below or is_below[child] > is_below[parent]:
                    is_below[parent] = is_below[child]
                    heapq.heappush(waiting, (-(await self._read(parent))[1], parent))
        return False

    async def _read(self, commit: bytes) -> tuple[list[bytes], int]:
        if commit not in self._known:
            try:
                self._known[commit] = packs.parents_and_time(await self._object(commit))
            except (zlib.error, IndexError, ValueError):
                self._known[commit] = [], 0
        return self._known[commit]

    async def _object(self, name: bytes) -> bytes:
        """Empty if it is missing, as in a shallow clone."""
        for store in self._stores:
            if store not in self._packs:
                self._packs[store] = await _packs_of(self._subtrees, store)
            for index, pack in self._packs[store]:
                if (offset := index.offset_of(bytes.fromhex(name.decode()))) is not None:
                    return await self._packed(index, pack, offset, len(name) // 2)
            if node := await self._entry(await self._entry(store, name[:2]), name[2:]):
                return _inflated(await self._bytes(node, 0)).partition(b"\0")[2]
        return b""

    async def _entry(self, directory: Node | None, name: bytes) -> Node | None:
        if directory not in self._listings:
            self._listings[directory] = await _listing(self._subtrees.trees, directory)
        return self._listings[directory].get(name)

    async def _packed(self, index: PackIndex, pack: Node, offset: int | None, hash_size: int) -> bytes:
        chain: list[bytes] = []
        while offset is not None and len(chain) < _LONGEST_CHAIN:
            base, compressed = packs.object_at(await self._bytes(pack, offset), offset, hash_size)
            chain.append(_inflated(compressed))
            if base is None:
                data = chain.pop()
                for delta in reversed(chain):
                    data = packs.patched(data, delta)
                return data
            offset = index.offset_of(base) if isinstance(base, bytes) else base
        return b""

    async def _bytes(self, file: Node, start: int) -> bytes:
        end, parts = min(start + _LARGEST_COMMIT, file.attributes.size), []
        for number in range(start >> BLOCK_BITS, block_count(end)):
            if (file, number) not in self._blocks:
                found = await self._subtrees.trees.blocks(file.view, file.inode, file.attributes.generation, [number])
                self._blocks = dict(list(self._blocks.items())[-_CACHED_BLOCKS:])
                self._blocks[file, number] = bytes(found[number].data)
            origin = number * BLOCK_SIZE
            parts.append(self._blocks[file, number][max(start - origin, 0) : end - origin])
        return b"".join(parts)


def _inflated(compressed: bytes) -> bytes:
    return zlib.decompressobj().decompress(compressed, _LARGEST_COMMIT)
