"""Who wrote each line. It replays the writes of a file and of its ancestors, and compares each version to the last."""

import stat
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from pgfs.errors import DamageError, PgfsError
from pgfs.history import files
from pgfs.history.blame_ancestry import Ancestry, File, Heritage, ancestry
from pgfs.history.blame_lines import MAX_BYTES, MAX_LINES, Stamp, Text, Write
from pgfs.model import paths
from pgfs.model.blocks import BLOCK_BITS
from pgfs.model.clock import as_microseconds
from pgfs.model.log import BlameLine
from pgfs.model.similarity import is_binary
from pgfs.model.text import count
from pgfs.model.versions import View, segment_of, tip_of
from pgfs.store import slices
from pgfs.store.database import Database, Row
from pgfs.store.slices import HOLE, Slice
from pgfs.store.trees import Trees

_FILES_PER_QUERY = 100
_CHUNKS_PER_QUERY = 256
_STAMPS_PER_QUERY = 10_000


class _Part(NamedTuple):
    generation: int
    offset: int
    """Of its block."""
    slice: Slice


class _Version(NamedTuple):
    stamp: Stamp
    size: int


class _Horizon(NamedTuple):
    """All lines so far are of history that gc has thinned."""

    version: int
    size: int
    generation: int


class _End(NamedTuple):
    file: File


_Step = _Part | _Version | _Horizon | Heritage | _End


async def blame(
    database: Database, workspace: int, view: View, path: str, ref: str, first: int, last: int | None
) -> list[BlameLine]:
    trees = Trees(database, workspace)
    inode, content = await _read(trees, view, path, ref)
    lines = content.removesuffix(b"\n").split(b"\n") if content else []
    if first > max(len(lines), 1):
        raise PgfsError(f"{path} has only {count(len(lines), 'line')}.", "ask for earlier ones")
    text = await _replayed(database, workspace, File(inode, tip_of(view)))
    if text.content.removesuffix(b"\n") != content.removesuffix(b"\n"):
        raise DamageError(f"The logged writes of {path} do not add up to its content.", "pgfs check")
    versions = [stamp.version for stamp in text.stamps[first - 1 : last]]
    distinct = list(set(versions))
    writers: dict[int, tuple[Any, ...]] = {}
    for start in range(0, len(distinct), _STAMPS_PER_QUERY):
        rows = await database.fetch(
            """
            select wanted, o.* from unnest($2::bigint[]) wanted, lateral (
                select version::text, at, actor, process, pid, step, pgfs_data.branch_name_of($1, version), path
                from pgfs_data.operation where workspace = $1 and version = wanted limit 1) o
            """,
            workspace, distinct[start : start + _STAMPS_PER_QUERY],
        )  # fmt: skip
        writers |= {row[0]: row[1:] for row in rows}

    def line(number: int, stamp: Stamp) -> BlameLine:
        found = BlameLine(number, paths.as_text(lines[number - 1]), *writers[stamp.version])
        unknown = dict.fromkeys(("actor", "process", "pid", "step"))
        return found if stamp.microseconds else replace(found, path=path, older=True, **unknown)

    return [line(*each) for each in enumerate(text.stamps[first - 1 : last], first)]


async def _read(trees: Trees, view: View, path: str, ref: str) -> tuple[int, bytes]:
    inode, attributes = await files.locate(trees, view, path, ref)
    hint = "pgfs log PATH shows who changed it"
    if not stat.S_ISREG(attributes.mode):
        raise PgfsError(f"{path} is a {files.kind_of(attributes.mode)}, which has no lines.", hint)
    if attributes.size > MAX_BYTES:
        raise PgfsError(f"{path} has {attributes.size:,} bytes, and blame takes at most {MAX_BYTES >> 20} MiB.", hint)
    content = b"".join([piece async for piece in files.named_content(trees, view, inode, attributes, path)])
    if is_binary(content):
        raise PgfsError(f"{path} is binary, so it has no lines.", hint)
    if content.count(b"\n", 0, -1) >= MAX_LINES:
        raise PgfsError(f"{path} has more than the {MAX_LINES:,} lines that blame takes.", hint)
    return inode, content


async def _replayed(database: Database, workspace: int, file: File) -> Text:
    kin = await ancestry(database, workspace, file)
    heirs = Counter(heritage.file for heritages in kin.values() for heritage in heritages)
    texts: dict[File, Text] = {}
    replay = _Replay()
    async for steps, chunks in _with_chunks(Trees(database, workspace), _steps(database, workspace, kin)):
        for step in steps:
            if isinstance(step, _Part):
                replay.write(step, chunks)
            elif isinstance(step, _Version):
                replay.finish_version(step)
            elif isinstance(step, _Horizon):
                replay.begin_at(step)
            elif isinstance(step, Heritage):
                heirs[step.file] -= 1
                replay.inherit(texts[step.file] if heirs[step.file] else texts.pop(step.file), step.is_origin)
            else:
                texts[step.file], replay = replay.text(), _Replay()
    return texts[file]


class _Replay:
    """One inode's life. A run of versions that only append is compared as one, or a log would take quadratic time."""

    def __init__(self) -> None:
        self._text = Text()
        self._forerunner = Text()
        """What had its name before, while it has no lines of its own to compare."""
        self._data = bytearray()
        self._generation = 0
        self._latest = _Version(Stamp(0, 0), 0)
        self._uncompared: list[Write] | None = None
        """The writes that lead from `_text` to the latest version, if that is not compared yet."""
        self._open: list[tuple[int, int, int]] = []
        """(start, end, version) of each write since the latest version."""
        self._has_only_grown = True

    def write(self, part: _Part, chunks: dict[bytes, bytes]) -> None:
        version, start, length, skip, chunk = part.slice
        start, data = start + part.offset, self._data
        if part.generation != self._generation:
            self._before_changing(0)
            self._generation, self._open = part.generation, []
            data.clear()
        if chunk == HOLE:
            self._before_changing(start)
            data[start : start + length] = bytes(length) if start + length < len(data) else b""
            return
        written = chunks[chunk][skip : skip + length]
        # A row that stands alone repeats the older slices under its own version.
        if not data.startswith(written, start):
            self._before_changing(start)
            data += bytes(max(start - len(data), 0))
            data[start : start + length] = written
            self._open.append((start, start + length, version))

    def finish_version(self, version: _Version) -> None:
        self._before_changing(version.size)
        writes = self._uncompared or []
        writes += [Write(start, end, Stamp(version.stamp.microseconds, own)) for start, end, own in self._open]
        self._latest, self._uncompared, self._open = version, writes, []
        if not self._has_only_grown or not self._text.content:
            self.text()
        self._has_only_grown = True

    def begin_at(self, horizon: _Horizon) -> None:
        if horizon.generation != self._generation:
            self._generation = horizon.generation
            self._data.clear()
        self._open = []
        self.finish_version(_Version(Stamp(0, horizon.version), horizon.size))

    def inherit(self, other: Text, is_origin: bool) -> None:
        own = self.text()
        if is_origin and other.content == own.content:
            self._text = other
        elif own.content:
            self._text = own.credited_to(other)
        elif not is_origin:
            self._forerunner = other

    def text(self) -> Text:
        """Of the latest version."""
        if self._uncompared is not None:
            stamp, size = self._latest
            content = bytes(self._data[:size]).ljust(size, b"\0") if size <= MAX_BYTES else b""
            earlier = self._forerunner if self._forerunner.content else self._text
            self._text, self._uncompared = earlier.followed_by(content, self._uncompared, stamp), None
            if content:
                self._forerunner = Text()
        return self._text

    def _before_changing(self, start: int) -> None:
        if start < self._latest.size:
            self.text()
            self._has_only_grown = False


async def _steps(database: Database, workspace: int, kin: Ancestry) -> AsyncIterator[_Step]:
    waiting = iter(kin)
    while some := list(islice(waiting, _FILES_PER_QUERY)):
        for file, row in zip(some, await _lives(database, workspace, some), strict=True):
            ordered: list[tuple[int, int, _Step]] = [(h.version, 2, h) for h in kin[file]]
            if row["size"] is not None:
                ordered += _life(row, file)
            for _, _, step in sorted(ordered, key=lambda item: item[:2]):
                yield step
            yield _End(file)


def _life(row: Row, file: File) -> Iterator[tuple[int, int, _Step]]:
    """(version, rank among the steps of that version, step)."""
    reach = {segment_of(first): last for first, last in row["view"]}
    for generation, block, version, packed in row["blocks"]:
        for part in slices.unpack(version, packed):
            if part.version <= reach[segment_of(version)] and not slices.is_lost(part.chunk):
                yield part.version, 0, _Part(generation, block << BLOCK_BITS, part)
    if row["size_then"] is not None:
        yield row["horizon"], 1, _Horizon(row["horizon"], row["size_then"], row["generation_then"])
    for version, at, size in row["versions"]:
        if version > (row["horizon"] or 0):
            yield version, 1, _Version(Stamp(as_microseconds(at), version), size)
    # It may still be open, and it may have been emptied without a write since.
    yield file.tip, 3, _Part(row["generation"], MAX_BYTES, Slice(file.tip, 0, 0, 0, HOLE))
    yield file.tip, 4, _Version(Stamp(as_microseconds(row["at"]), row["last"]), row["size"])


async def _lives(database: Database, workspace: int, some: list[File]) -> list[Row]:
    return await database.fetch(
        """
        select v.view, a.size, a.generation, horizon, was.size as size_then, was.generation as generation_then,
               (select at from pgfs_data.operation where workspace = $1 and version = f.tip) as at,
               (select least(i.last_version, f.tip) from pgfs_data.inode_version i
                where i.workspace = $1 and i.inode = f.inode and i.version <@ v.view
                order by i.version desc limit 1) as last,
               array(select (b.generation, b.block, b.version, b.slices) from pgfs_data.block_version b
                     where b.workspace = $1 and b.inode = f.inode and b.block < $4 and b.version <@ v.view
                     order by b.version) as blocks,
               array(select (o.version, o.at, o.size) from pgfs_data.operation o
                     where o.inode = f.inode and o.workspace = $1 and o.change is not null
                       and o.version <@ v.view) as versions
        from unnest($2::bigint[], $3::bigint[]) with ordinality f(inode, tip, n)
        cross join pgfs_data.view_of($1, f.tip) v(view)
        left join pgfs_data.inode_at($1, f.inode, v.view) a on pgfs_data.kind_of(a.mode) = 'file'
        cross join pgfs_data.horizon($1, f.inode, v.view) horizon
        left join pgfs_data.inode_at($1, f.inode, pgfs_data.view_of($1, horizon)) was on true
        where pgfs_data.readable($1, v.view)
        order by n
        """,
        workspace, *zip(*some, strict=True), MAX_BYTES >> BLOCK_BITS,
    )  # fmt: skip


async def _with_chunks(
    trees: Trees, steps: AsyncIterator[_Step]
) -> AsyncIterator[tuple[list[_Step], dict[bytes, bytes]]]:
    """Runs of steps, each with the chunks that it needs."""
    run: list[_Step] = []
    needed: set[bytes] = set()
    held: dict[bytes, bytes] = {}

    async def fetched() -> dict[bytes, bytes]:
        return {h: held[h] for h in needed & held.keys()} | await trees.chunks(needed - held.keys())

    async for step in steps:
        run.append(step)
        if isinstance(step, _Part) and step.slice.chunk != HOLE:
            needed.add(step.slice.chunk)
        if len(needed) == _CHUNKS_PER_QUERY:
            held = await fetched()
            yield run, held
            run, needed = [], set()
    yield run, await fetched()
