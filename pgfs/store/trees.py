"""Reads the tree that a view describes."""

import hashlib
import stat
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import NamedTuple

from pgfs.errors import DamageError
from pgfs.model import paths
from pgfs.model.blocks import Block
from pgfs.model.operations import Attributes
from pgfs.model.versions import View, not_in_all, segment_of
from pgfs.store import slices
from pgfs.store.database import Database, as_multirange
from pgfs.store.slices import Slice

_DIRECTORIES_PER_QUERY = 200


class InodeChange(NamedTuple):
    inode: int
    attributes: Attributes | None
    """In the new view, if it is there at all."""
    entries: list[tuple[bytes, int | None, int | None]]
    """(name, old inode, new inode)."""


class Trees:
    """The trees of one workspace."""

    def __init__(self, database: Database, workspace: int) -> None:
        self._database = database
        self._workspace = workspace

    async def view(self, version: int) -> View:
        ranges = await self._database.value("select pgfs_data.view_of($1, $2)", self._workspace, version)
        return tuple((span.lower, span.upper - 1) for span in ranges)

    async def attributes(self, view: View, inodes: Sequence[int]) -> dict[int, Attributes]:
        rows = await self._database.fetch(
            "select wanted, a.* from unnest($2::bigint[]) wanted, pgfs_data.inode_at($1, wanted, $3) a",
            self._workspace, inodes, as_multirange(view),
        )  # fmt: skip
        return {row[0]: Attributes(*row[1:]) for row in rows}

    async def listing(self, view: View, directory: int) -> list[tuple[bytes, int, Attributes]]:
        return (await self.listings(view, [directory]))[directory]

    async def listings(self, view: View, directories: Sequence[int]) -> dict[int, list[tuple[bytes, int, Attributes]]]:
        found: dict[int, list[tuple[bytes, int, Attributes]]] = {directory: [] for directory in directories}
        for first in range(0, len(directories), _DIRECTORIES_PER_QUERY):
            rows = await self._database.fetch(
                "select d, e.name, e.inode, a.* from unnest($2::bigint[]) d"
                " cross join pgfs_data.entries_at($1, d, $3) e left join pgfs_data.inode_at($1, e.inode, $3) a on true",
                self._workspace, directories[first : first + _DIRECTORIES_PER_QUERY], as_multirange(view),
            )  # fmt: skip
            for row in rows:
                if row[3] is None:
                    raise DamageError(f"Directory {row[0]} names an inode that is not stored.", "pgfs check")
                found[row[0]].append((row[1], row[2], Attributes(*row[3:])))
        return found

    async def walk(self, view: View, top: int, path: bytes = b"") -> AsyncIterator[list[tuple[bytes, int, Attributes]]]:
        """All that lies below a directory, parents first."""
        waiting = deque([(path, top)])
        while waiting:
            taken = [waiting.popleft() for _ in range(min(len(waiting), _DIRECTORIES_PER_QUERY))]
            listings = await self.listings(view, [directory for _, directory in taken])
            found = [(at + b"/" + name, inode, a) for at, directory in taken for name, inode, a in listings[directory]]
            waiting.extend((at, inode) for at, inode, a in found if stat.S_ISDIR(a.mode))
            yield found

    async def find_all(self, view: View, wanted: Sequence[bytes]) -> dict[bytes, tuple[int, Attributes]]:
        """Those of the paths at which there is something."""
        rows = await self._database.fetch(
            "select path, inode, a.* from unnest($2::text[]) path, pgfs_data.find($1, path, $3) inode,"
            " pgfs_data.inode_at($1, inode, $3) a",
            self._workspace, [paths.as_text(path) for path in wanted], as_multirange(view),
        )  # fmt: skip
        return {paths.as_bytes(row[0]): (row[1], Attributes(*row[2:])) for row in rows}

    async def find(self, view: View, path: str) -> int | None:
        found: int | None = await self._database.value(
            "select pgfs_data.find($1, $2, $3)", self._workspace, path, as_multirange(view)
        )
        return found

    async def places(self, view: View, inode: int) -> list[tuple[int, bytes]]:
        """(directory, name) for each name that the inode has."""
        rows = await self._database.fetch(
            "select * from pgfs_data.places_at($1, $2, $3)", self._workspace, inode, as_multirange(view)
        )
        return [(row[0], row[1]) for row in rows]

    async def changes(self, old: View, new: View, among: Sequence[int] | None) -> list[InodeChange]:
        """The inodes that may differ between two views. Give `among` where that is the shorter list."""
        candidates = (
            "pgfs_data.stamped_inodes($1, d.versions) inode where $4::bigint[] is null"
            if among is None
            else "unnest($4::bigint[]) inode where pgfs_data.is_stamped($1, inode, d.versions)"
        )
        rows = await self._database.fetch(
            f"""
            select c.inode,
                   array(select (e.name, e.old, e.new)
                         from pgfs_data.changed_entries($1, c.inode, $2, $3, d.versions) e
                         where a.mode is null or pgfs_data.kind_of(a.mode) = 'directory'),
                   a.*
            from (select pgfs_data.difference($2, $3) offset 0) d(versions)
            cross join lateral (select inode from {candidates} offset 0) c
            left join pgfs_data.inode_at($1, c.inode, $3) a on true
            """,
            self._workspace, as_multirange(old), as_multirange(new), among,
        )  # fmt: skip
        return [InodeChange(row[0], None if row[2] is None else Attributes(*row[2:]), row[1]) for row in rows]

    async def touched(self, views: Sequence[View]) -> set[int]:
        """The inodes that may differ among these trees, and the directories above them in the first."""
        rows = await self._database.fetch(
            """
            with recursive up(inode) as (
                select * from pgfs_data.stamped_inodes($1, $2)
                union
                select p.directory from up, pgfs_data.places_at($1, up.inode, $3) p
            )
            select inode from up
            """,
            self._workspace, as_multirange(not_in_all(views)), as_multirange(views[0]),
        )  # fmt: skip
        return {row[0] for row in rows}

    async def descents(self, views: Sequence[View]) -> list[tuple[int, int | None, int | None]]:
        """(inode, the one that an edit made it from, the one whose place it took), for what only some trees have."""
        rows = await self._database.fetch(
            """
            select o.* from unnest($2::int8multirange) stretch,
                 lateral (select inode, origin, case when kind <> 'exchange' then replaced end from pgfs_data.operation
                          where workspace = $1 and version >= lower(stretch) and version < upper(stretch)
                            and coalesce(origin, replaced) is not null offset 0) o
            """,
            self._workspace, as_multirange(not_in_all(views)),
        )  # fmt: skip
        return [(row[0], row[1], row[2]) for row in rows]

    async def written_blocks(self, inode: int, generation: int, first: int = 0) -> list[int]:
        """Those that any view has data in. All others are holes."""
        rows = await self._database.fetch(
            "select n from pgfs_data.written_blocks($1, $2, $3) n where n >= $4 order by n",
            self._workspace, inode, generation, first,
        )  # fmt: skip
        return [row[0] for row in rows]

    async def slices(self, view: View, inode: int, generation: int, blocks: Sequence[int]) -> dict[int, list[Slice]]:
        """The visible slices of each block."""
        rows = await self._database.fetch(
            "select n, r.version, r.slices"
            " from unnest($4::bigint[]) n, pgfs_data.block_rows($1, $2, $3, n, $5) r order by r.version",
            self._workspace, inode, generation, blocks, as_multirange(view),
        )  # fmt: skip
        reach = {segment_of(last): last for _, last in view}
        layers: dict[int, list[Slice]] = {block: [] for block in blocks}
        for block, version, packed in rows:
            last = reach[segment_of(version)]
            layers[block] += [s for s in slices.unpack(version, packed) if s.version <= last]
        return {block: slices.visible(oldest_first) for block, oldest_first in layers.items()}

    async def blocks(self, view: View, inode: int, generation: int, blocks: Sequence[int]) -> dict[int, Block]:
        visible = await self.slices(view, inode, generation, blocks)
        chunks = await self.chunks({part.chunk for parts in visible.values() for part in parts})
        return {block: assemble(parts, chunks) for block, parts in visible.items()}

    async def chunks(self, hashes: set[bytes]) -> dict[bytes, bytes]:
        """Verified: what comes back is what was written."""
        if not hashes:
            return {}
        rows = await self._database.fetch(
            "select wanted, (select data from pgfs_data.chunk where workspace = $1 and hash = wanted)"
            " from unnest($2::bytea[]) wanted",
            self._workspace, list(hashes),
        )  # fmt: skip
        for wanted, data in rows:
            if data is None or hashlib.sha256(data).digest() != wanted:
                raise DamageError(f"Chunk {wanted.hex()} is {'missing' if data is None else 'damaged'}.", "pgfs check")
        return {row[0]: row[1] for row in rows}


def assemble(parts: Iterable[Slice], chunks: dict[bytes, bytes]) -> Block:
    block = Block()
    for _, start, length, skip, chunk in parts:
        if skip + length > len(chunks[chunk]):
            raise DamageError(f"A slice reaches beyond chunk {chunk.hex()}.", "pgfs check")
        block.write(start, memoryview(chunks[chunk])[skip : skip + length])
    return block
