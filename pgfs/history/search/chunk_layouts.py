"""Finds the pieces of chunks that make up each version of a file, for many in one query. It reads no content."""

import stat
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from pgfs.history.search.file_versions import FileVersion, VersionPage
from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, block_count
from pgfs.model.versions import View, advanced, first_version, segment_of
from pgfs.store import file_history
from pgfs.store.content import slices
from pgfs.store.content.slices import HOLE, Slice
from pgfs.store.pg.database import Database
from pgfs.util.lru_cache import LruCache

_BLOCKS_PER_QUERY = 200
_REMEMBERED_FILES = 20_000
_VIEW_AT_TIP = "lateral (select $2::int8multirange * int8multirange(int8range(0, tip, '[]')) offset 0) v(view)"


class Piece(NamedTuple):
    chunk: bytes
    """HOLE for zeros, and for content that gc has removed."""
    skip: int
    length: int


class FilePieces(NamedTuple):
    """The next pieces of a file, in order and without gaps. A large file comes as several of these."""

    file: FileVersion
    pieces: list[Piece]
    is_last: bool


class Prefix(NamedTuple):
    """A version that is the beginning of the same inode's previous version in the listing, as in a log file."""

    file: FileVersion
    size: int
    view: View


class _State(NamedTuple):
    version: int
    size: int
    generation: int
    has_holes: bool


class _BlockLayout(NamedTuple):
    file: FileVersion
    generation: int
    number: int
    begins: int
    """Where the block before it ended: holes may lie between."""
    ends: int
    is_last: bool


async def file_pieces(
    database: Database, workspace: int, pages: AsyncIterator[VersionPage]
) -> AsyncIterator[list[FilePieces | Prefix]]:
    """Yields the files' pieces in batches. Skips files that are empty, unlinked or not regular."""
    latest: LruCache[int, _State] = LruCache(_REMEMBERED_FILES)
    async for page in pages:
        async for batch in page_pieces(database, workspace, page, latest):
            yield batch


async def page_pieces(
    database: Database, workspace: int, page: VersionPage, latest: LruCache[int, _State] | None = None
) -> AsyncIterator[list[FilePieces | Prefix]]:
    """`latest` has each inode's last listed state. Without it, the result has no Prefix."""
    if not page.files:
        return
    view = advanced(page.view, max(file.version for file in page.files))
    states = await _states(database, workspace, view, page.files)
    prefixes = await _prefixes(database, workspace, states, latest) if latest else set()
    waiting: list[_BlockLayout | Prefix] = []
    for index, (file, state) in enumerate(states):
        if index in prefixes:
            waiting.append(Prefix(file, state.size, view))
            continue
        async for block in _blocks(database, workspace, file, state):
            waiting.append(block)
            if len(waiting) >= _BLOCKS_PER_QUERY:
                yield await _laid_out(database, workspace, view, waiting)
                waiting = []
    if waiting:
        yield await _laid_out(database, workspace, view, waiting)


async def _states(
    database: Database, workspace: int, view: View, files: list[FileVersion]
) -> list[tuple[FileVersion, _State]]:
    rows = await database.fetch(
        f"""
        select n - 1, a.mode, tip, a.size, a.generation, a.allocated < a.size
        from unnest($3::bigint[], $4::bigint[]) with ordinality wanted(inode, tip, n), {_VIEW_AT_TIP},
             pgfs_data.inode_at($1, wanted.inode, v.view) a
        where a.nlink > 0 and a.size > 0 order by n
        """,
        workspace, view, [file.inode for file in files], [file.version for file in files],
    )  # fmt: skip
    return [(files[index], _State(*state)) for index, mode, *state in rows if stat.S_ISREG(mode)]


async def _prefixes(
    database: Database, workspace: int, states: list[tuple[FileVersion, _State]], latest: LruCache[int, _State]
) -> set[int]:
    """The indexes of the states whose bytes stayed as they were, up to the inode's previous state in the listing."""
    candidates: dict[int, file_history.Interval] = {}
    for index, (file, state) in enumerate(states):
        newer = latest.get(file.inode)
        latest.put(file.inode, state, 1)
        if (
            newer
            and first_version(segment_of(newer.version)) <= state.version <= newer.version
            and (state.generation, state.has_holes) == (newer.generation, False)
            and state.size <= newer.size
        ):
            candidates[index] = file_history.Interval(file.inode, state.generation, state.version, newer.version)
    offsets = await file_history.first_changes(database, workspace, list(candidates.values()))
    return {index for index, interval in candidates.items() if offsets[interval] >= states[index][1].size}


async def _blocks(database: Database, workspace: int, file: FileVersion, state: _State) -> AsyncIterator[_BlockLayout]:
    _, size, generation, _ = state
    last, begins = block_count(size) - 1, 0
    numbers = []
    if last:
        numbers = await database.value(
            "select array(select n from pgfs_data.written_blocks($1, $2, $3) n where n < $4 order by n)",
            workspace, file.inode, generation, last,
        )  # fmt: skip
    for number in (*numbers, last):
        ends = min((number << BLOCK_BITS) + BLOCK_SIZE, size)
        yield _BlockLayout(file, generation, number, begins, ends, number == last)
        begins = ends


async def _laid_out(
    database: Database, workspace: int, view: View, waiting: list[_BlockLayout | Prefix]
) -> list[FilePieces | Prefix]:
    blocks = [each for each in waiting if isinstance(each, _BlockLayout)]
    pieces = iter(await _pieces_of(database, workspace, view, blocks) if blocks else ())
    return [each if isinstance(each, Prefix) else next(pieces) for each in waiting]


async def _pieces_of(database: Database, workspace: int, view: View, blocks: list[_BlockLayout]) -> list[FilePieces]:
    keys = [(block.file.inode, block.file.version, block.generation, block.number) for block in blocks]
    rows = await database.fetch(
        f"""
        select n - 1, r.version, r.slices
        from unnest($3::bigint[], $4::bigint[], $5::bigint[], $6::bigint[])
                 with ordinality wanted(inode, tip, generation, block, n), {_VIEW_AT_TIP},
             pgfs_data.block_rows($1, wanted.inode, wanted.generation, wanted.block, v.view) r
        order by r.version
        """,
        workspace, view, *zip(*keys, strict=True),
    )  # fmt: skip
    reach = {segment_of(last): last for _, last in view}
    layers: list[list[tuple[int, bytes]]] = [[] for _ in blocks]
    for index, version, packed in rows:
        layers[index].append((version, packed))
    result = []
    for block, own in zip(blocks, layers, strict=True):
        parts: list[Slice] = []
        for version, packed in own:
            last = min(reach[segment_of(version)], block.file.version)
            parts += [part for part in slices.unpack(version, packed) if part.version <= last]
        result.append(FilePieces(block.file, list(_pieces(block, slices.visible(parts))), block.is_last))
    return result


def _pieces(block: _BlockLayout, parts: list[Slice]) -> Iterator[Piece]:
    position = block.begins
    for part in parts:
        start = (block.number << BLOCK_BITS) + part.start
        if start > position:
            yield Piece(HOLE, 0, start - position)
        yield Piece(HOLE, 0, part.length) if slices.is_lost(part.chunk) else Piece(part.chunk, part.skip, part.length)
        position = start + part.length
    if position < block.ends:
        yield Piece(HOLE, 0, block.ends - position)
