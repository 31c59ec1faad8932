"""Files and directories of several trees at once, and what they hold."""

import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE
from pgfs.model.operations import Attributes
from pgfs.model.versions import View, tip_of
from pgfs.store.bodies import Bodies, Body

_BYTES_AT_ONCE = 16 << 20


@dataclass(eq=False, slots=True)
class Node:
    inode: int
    attributes: Attributes
    view: View
    is_shared: bool = False
    """It, and all below it, is the same in each of the surveyed trees that has it."""
    is_closed: bool = False
    """The survey did not look inside."""
    body: Body | None = None
    data: bytes | None = None
    """Content that is not stored anywhere yet."""

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.attributes.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.attributes.mode)

    def is_surely(self, other: "Node") -> bool:
        is_stored = self.data is None and other.data is None
        return is_stored and self.inode == other.inode and (self.is_shared or tip_of(self.view) == tip_of(other.view))


Tree = dict[bytes, Node]
"""By path, parents first."""


def have_same_attributes(a: Attributes, b: Attributes) -> bool:
    """Times do not count."""
    return (a.mode, a.uid, a.gid, a.xattrs_by_name()) == (b.mode, b.uid, b.gid, b.xattrs_by_name())


class Contents:
    def __init__(self, bodies: Bodies) -> None:
        self._bodies = bodies

    async def load(self, nodes: Iterable[Node]) -> None:
        """Gives each stored file its body."""
        by_tip: defaultdict[int, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.is_file and node.body is None and node.data is None:
                by_tip[tip_of(node.view)].append(node)
        for files in by_tip.values():
            bodies = await self._bodies.load(files[0].view, [(node.inode, node.attributes) for node in files])
            for node, body in zip(files, bodies, strict=True):
                node.body = body

    async def read(self, files: Sequence[Node]) -> list[bytes]:
        await self.load(files)
        stored = iter(await self._bodies.read([(n.body or {}, n.attributes.size) for n in files if n.data is None]))
        return [next(stored) if node.data is None else node.data for node in files]

    async def same(self, pairs: Iterable[tuple[Node, Node]]) -> set[tuple[Node, Node]]:
        """Those pairs that are of one kind and hold the same bytes. What is in a directory is not its content."""
        alike = [(a, b) for a, b in pairs if _outline(a) == _outline(b)]
        doubtful = [(a, b) for a, b in alike if a.is_file and not a.is_surely(b)]
        await self.load(node for pair in doubtful for node in pair)
        same = set(alike)
        for pair in doubtful:
            if (pair[0].data is not None or pair[1].data is not None) and len(set(await self.read(pair))) > 1:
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


def _outline(node: Node) -> tuple[object, ...]:
    a = node.attributes
    return stat.S_IFMT(a.mode), node.is_file and a.size, a.target, a.rdev


def _blocks_cut_differently(a: Node, b: Node) -> Iterator[int]:
    if a.body is not None and b.body is not None:
        yield from (n for n in sorted(a.body.keys() | b.body.keys()) if a.body.get(n) != b.body.get(n))


def _block_alone(node: Node, number: int) -> tuple[Body, int]:
    return {0: (node.body or {}).get(number, [])}, min(node.attributes.size - (number << BLOCK_BITS), BLOCK_SIZE)
