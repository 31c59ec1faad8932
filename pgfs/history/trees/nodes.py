"""Node, a file or directory of some tree, and Contents, which reads and compares the content of nodes."""

import asyncio
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from pgfs.model import database_files
from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, block_count
from pgfs.model.operations import Attributes
from pgfs.model.versions import View, advanced, segment_of, tip_of
from pgfs.store.content import slices
from pgfs.store.content.file_content import Body, FileContent, has_lost

_BYTES_AT_ONCE = 16 << 20
_LARGEST_SIDE_FILE = 128 << 20


@dataclass(eq=False, slots=True)
class Node:
    """An inode as one tree has it. Nodes are compared by identity, so use Contents.same() to compare their content."""

    inode: int
    attributes: Attributes
    view: View
    is_shared: bool = False
    """The node and everything below it are the same in all the compared trees that have it."""
    is_pruned: bool = False
    """A Pruner stopped here, so nothing below the node was loaded."""
    body: Body | None = None
    """The slices of its content, once Contents.load() has fetched them."""
    data: bytes | None = None
    """Content that is not stored yet, such as the result of a merge."""
    side_files: "dict[bytes, Node] | None" = None
    """For a database, its WAL, journal and shared memory files, by suffix. None for any other file.

    They count as a part of the database's content, and have no entries of their own in a Tree.
    """
    is_directory: bool = field(init=False)
    is_file: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_directory, self.is_file = stat.S_ISDIR(mode := self.attributes.mode), stat.S_ISREG(mode)

    @property
    def parts(self) -> "list[Node]":
        """The node itself, and those of its side files that hold data."""
        sides = (self.side_files or {}).items()
        return [self, *(node for suffix, node in sides if suffix != database_files.SHM and node.attributes.size)]

    @property
    def has_opaque_log(self) -> bool:
        """Whether it has a DuckDB WAL, which only DuckDB can apply."""
        return (self.side_files or {}).get(database_files.DUCKDB_WAL) in self.parts

    def is_known_same(self, other: "Node") -> bool:
        """Whether the two are known to have the same content without reading it."""
        is_stored = self.data is None and other.data is None
        return is_stored and self.inode == other.inode and (self.is_shared or tip_of(self.view) == tip_of(other.view))


Tree = dict[bytes, Node]
"""Nodes by path, parents first. The top's path is empty."""


def have_same_attributes(a: Attributes, b: Attributes) -> bool:
    """Times do not count."""
    if a.mode != b.mode or a.uid != b.uid or a.gid != b.gid:
        return False
    return a.xattrs == b.xattrs or a.xattrs_by_name() == b.xattrs_by_name()


class Contents:
    """Reads and compares nodes, many in one query. An SQLite database counts with its WAL or journal applied."""

    def __init__(self, bodies: FileContent) -> None:
        self._bodies = bodies
        self._pendings: dict[Node, database_files.Pending] = {}

    async def load(self, nodes: Iterable[Node]) -> None:
        """Gives each stored file its body."""
        by_segment: defaultdict[int, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.body is None and node.data is None and node.is_file:
                by_segment[segment_of(tip_of(node.view))].append(node)
        for files in by_segment.values():
            tips = [tip_of(node.view) for node in files]
            longest = advanced(files[0].view, max(tips))
            bodies = await self._bodies.load(longest, [(node.inode, node.attributes) for node in files], tips)
            for node, body in zip(files, bodies, strict=True):
                node.body = body

    async def thinned(self, nodes: Iterable[Node]) -> set[Node]:
        """The nodes whose content gc has removed, wholly or in part."""
        parts = {part: node for node in nodes for part in node.parts}
        await self.load(parts)
        return {node for part, node in parts.items() if has_lost(part.body)}

    async def read(self, files: Sequence[Node]) -> list[bytes]:
        """Each file's bytes. For a database, the bytes that it would have with its WAL or journal applied."""
        found = await self._read(files)
        for index, node in enumerate(files):
            if len(node.parts) > 1:
                pending = await self._pending(node)
                found[index] = bytes(pending.applied(found[index], 0, pending.size))
        return found

    async def of_databases(self, nodes: Sequence[Node]) -> set[Node]:
        """The nodes that start with the signature of a database, or of one of its side files."""
        starts = await self.starts(nodes, database_files.SIGNATURE_BYTES)
        return {node for node, start in starts.items() if database_files.has_signature(start)}

    async def starts(self, nodes: Sequence[Node], size: int) -> dict[Node, bytes]:
        """The first bytes of each regular file. Leaves out the files that gc has thinned."""
        starts = {node: _cut_to(node, size) for node in nodes if node.is_file}
        await self.load(starts.values())
        kept = {node: start for node, start in starts.items() if not has_lost(start.body)}
        return dict(zip(kept, await self._read(list(kept.values())), strict=True))

    async def begins_with(self, file: Node, start: Node) -> bool:
        if file.data is not None or start.data is not None:
            whole, part = await self._read([file, start])
            return whole.startswith(part)
        size = start.attributes.size
        await self.load(pair := (_cut_to(file, size), _cut_to(start, size)))
        return not any(has_lost(node.body) for node in pair) and bool(await self._same_bytes([pair]))

    async def _read(self, files: Sequence[Node]) -> list[bytes]:
        await self.load(files)
        stored = iter(await self._bodies.read([(n.body or {}, n.attributes.size) for n in files if n.data is None]))
        return [next(stored) if node.data is None else node.data for node in files]

    async def same(self, pairs: Iterable[tuple[Node, Node]]) -> set[tuple[Node, Node]]:
        """The pairs that have the same kind and the same bytes. Any two directories count as the same."""
        plain, databases = list[tuple[Node, Node]](), list[tuple[Node, Node]]()
        for a, b in pairs:
            has_sides = (a.side_files or b.side_files) and a.is_file and b.is_file
            (databases if has_sides and len(a.parts + b.parts) > 2 else plain).append((a, b))
        same = await self._same_bytes(plain)
        same |= await self._of_lmdb_locks([pair for pair in plain if pair not in same])
        return same | {pair for pair in databases if await self._is_same_database(*pair)}

    async def _of_lmdb_locks(self, pairs: list[tuple[Node, Node]]) -> set[tuple[Node, Node]]:
        """The pairs of LMDB lock files. They hold no data, so any two count as the same.

        A lock file is all zeros until its memory mapping is first written back.
        """
        pairs = [
            (a, b)
            for a, b in pairs
            if a.attributes.size in database_files.LMDB_LOCK_SIZES and _are_alike(a, b)
            and a.data is None and b.data is None
        ]  # fmt: skip
        if not pairs:
            return set()
        starts = await self.starts([node for pair in pairs for node in pair], database_files.SIGNATURE_BYTES)
        locks = {node for node, start in starts.items() if database_files.is_lmdb_lock(start)}
        pairs = [pair for pair in pairs if not locks.isdisjoint(pair)]
        others = [node for pair in pairs for node in pair if node not in locks and not has_lost(node.body)]
        locks |= {node for node, data in zip(others, await self._read(others), strict=True) if not any(data)}
        return {pair for pair in pairs if locks.issuperset(pair)}

    async def _is_same_database(self, a: Node, b: Node) -> bool:
        if len(a.parts) == len(b.parts):
            pairs = set(zip(a.parts, b.parts, strict=True))
            if await self._same_bytes(pairs) == pairs:
                return True
        if a.has_opaque_log or b.has_opaque_log:
            return False
        await self.load(a.parts + b.parts)
        sides = a.parts[1:] + b.parts[1:]
        if any(has_lost(n.body) for n in (a, b, *sides)) or any(n.attributes.size > _LARGEST_SIDE_FILE for n in sides):
            return False
        one, other = await self._pending(a), await self._pending(b)
        if one.size != other.size:
            return False
        if a.data is not None or b.data is not None:
            return len(set(await self.read([a, b]))) == 1
        blocks = {offset >> BLOCK_BITS for offset in (*one.pages, *other.pages)}.union(_blocks_cut_differently(a, b))
        for block in sorted(block for block in blocks if block < block_count(one.size)):
            x, y = await self._bodies.read([_block_alone(a, block), _block_alone(b, block)])
            start, end = block << BLOCK_BITS, min((block + 1) << BLOCK_BITS, one.size)
            if one.applied(x, start, end) != other.applied(y, start, end):
                return False
        return True

    async def _pending(self, node: Node) -> database_files.Pending:
        if node not in self._pendings:
            sides = {suffix: side for suffix, side in (node.side_files or {}).items() if side in node.parts}
            read = dict(zip(sides, await self._read(list(sides.values())), strict=True))
            wal, journal = read.get(database_files.WAL, b""), read.get(database_files.JOURNAL, b"")
            self._pendings[node] = await asyncio.to_thread(database_files.pending, node.attributes.size, wal, journal)
        return self._pendings[node]

    async def _same_bytes(self, pairs: Iterable[tuple[Node, Node]]) -> set[tuple[Node, Node]]:
        """Reads only the blocks whose slices differ, since equal slices mean equal bytes."""
        alike = [(a, b) for a, b in pairs if _are_alike(a, b)]
        doubtful = [(a, b) for a, b in alike if a.is_file and not a.is_known_same(b)]
        await self.load(node for pair in doubtful for node in pair)
        same = set(alike)
        unreadable = {pair for pair in doubtful if has_lost(pair[0].body) or has_lost(pair[1].body)}
        same -= {(a, b) for a, b in unreadable if _as_lost(a) != _as_lost(b)}
        doubtful = [pair for pair in doubtful if pair not in unreadable]
        for pair in doubtful:
            if (pair[0].data is not None or pair[1].data is not None) and len(set(await self._read(pair))) > 1:
                same.remove(pair)
        batch: list[tuple[tuple[Node, Node], int]] = []
        size = 0
        for pair in doubtful:
            for block in _blocks_cut_differently(*pair):
                if pair not in same:
                    break
                batch.append((pair, block))
                size += min(pair[0].attributes.size, BLOCK_SIZE)
                if size >= _BYTES_AT_ONCE:
                    same -= await self._differing(batch)
                    batch, size = [], 0
        return same - await self._differing(batch)

    async def _differing(self, blocks: list[tuple[tuple[Node, Node], int]]) -> set[tuple[Node, Node]]:
        data = await self._bodies.read([_block_alone(node, number) for pair, number in blocks for node in pair])
        return {pair for (pair, _), a, b in zip(blocks, data[::2], data[1::2], strict=True) if a != b}


def _as_lost(node: Node) -> Body:
    """The node's slices with every chunk marked as lost. Thinned content can be compared only in this form."""
    return {n: [s._replace(chunk=slices.lost(s.chunk)) for s in parts] for n, parts in (node.body or {}).items()}


def _cut_to(node: Node, size: int) -> Node:
    return Node(node.inode, replace(node.attributes, size=min(node.attributes.size, size)), node.view)


def _are_alike(one: Node, other: Node) -> bool:
    """Whether they can differ only in the bytes of a file."""
    a, b = one.attributes, other.attributes
    if one.is_file:
        return other.is_file and a.size == b.size
    return (stat.S_IFMT(a.mode), a.target, a.rdev) == (stat.S_IFMT(b.mode), b.target, b.rdev)


def _blocks_cut_differently(a: Node, b: Node) -> Iterator[int]:
    if a.body is not None and b.body is not None:
        yield from (n for n in sorted(a.body.keys() | b.body.keys()) if a.body.get(n) != b.body.get(n))


def _block_alone(node: Node, number: int) -> tuple[Body, int]:
    return {0: (node.body or {}).get(number, [])}, max(
        0, min(node.attributes.size - (number << BLOCK_BITS), BLOCK_SIZE)
    )
