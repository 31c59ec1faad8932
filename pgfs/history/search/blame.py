"""Finds who wrote each line of a file.

It replays the file's writes, and diffs each version against the one before. A file may have taken over lines from its
*ancestors*: the files that it replaced, or was merged or restored from. Those are replayed first.
"""

import stat
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from pgfs.errors import DamageError, PgfsError
from pgfs.history.trees import tree_reader
from pgfs.history.trees.line_diff import matches
from pgfs.model import paths
from pgfs.model.blocks import BLOCK_BITS
from pgfs.model.clock import as_microseconds
from pgfs.model.git.similarity import is_binary
from pgfs.model.history import BlameLine
from pgfs.model.versions import View, segment_of, tip_of
from pgfs.store import file_history
from pgfs.store.content import slices
from pgfs.store.content.slices import HOLE, Slice
from pgfs.store.pg.database import Database, Row
from pgfs.store.trees import Trees
from pgfs.util.text import count

MAX_BYTES = 16 << 20
MAX_LINES = 500_000
_FILES_PER_QUERY = 100
_CHUNKS_PER_QUERY = 256
_WRITES_PER_QUERY = 10_000


class WriteId(NamedTuple):
    """Identifies a write. It sorts by time, since version numbers on different branches do not give an order."""

    microseconds: int
    version: int


class Write(NamedTuple):
    start: int
    end: int
    write_id: WriteId


class Text(NamedTuple):
    """A version of a file, with the write that produced each of its lines."""

    content: bytes = b""
    """Its last line always ends in a newline, so that adding one does not make a new line of it."""
    write_ids: list[WriteId] = []  # noqa: RUF012

    def followed_by(self, content: bytes, writes: Sequence[Write], write_id: WriteId) -> "Text":
        """The next version. Each new line is credited to the last write that touched it, or else to `write_id`.

        Binary or overlong content gives an empty Text.
        """
        if content and not content.endswith(b"\n"):
            content += b"\n"
        if is_binary(content):
            return Text()
        head = _common_head(self.content, content)
        kept = len(self.write_ids) - self.content.count(b"\n", head)
        lines = content[head:].split(b"\n", MAX_LINES + 1)[:-1]
        if kept + len(lines) > MAX_LINES:
            return Text()
        tail: list[WriteId] = [write_id] * len(lines)
        old = self.write_ids[kept:]
        new: list[int] = []
        done = 0
        for old_first, first, length in matches(self.content[head:], content[head:], len(lines)):
            tail[first : first + length] = old[old_first : old_first + length]
            new += range(done, first)
            done = first + length
        starts, ends = _spans(lines, new, head)
        for start, end, own in writes:
            for index in new[bisect_right(ends, start) : bisect_left(starts, end)]:
                tail[index] = own
        return Text(content, self.write_ids[:kept] + tail)

    def credited_to(self, other: "Text") -> "Text":
        """This text, with each line that `other` has too credited to whoever wrote it first."""
        if not other.content or not self.content:
            return self
        write_ids = self.write_ids.copy()
        for theirs, first, length in matches(other.content, self.content, len(write_ids)):
            write_ids[first : first + length] = map(
                min, write_ids[first : first + length], other.write_ids[theirs : theirs + length]
            )
        return Text(self.content, write_ids)


class InodeVersion(NamedTuple):
    """An inode, as it was at a version."""

    inode: int
    tip: int


class Ancestor(NamedTuple):
    version: int
    """When the descendant took it over."""
    is_origin: bool
    """True if an edit made the descendant from it, and false if the descendant only replaced it."""
    file: InodeVersion


Ancestors = dict[InodeVersion, list[Ancestor]]


class _BlamePart(NamedTuple):
    """One slice that was written to the file."""

    generation: int
    offset: int
    """Where its block starts in the file."""
    slice: Slice


class _Version(NamedTuple):
    """Marks a finished version of the file, such as a close."""

    write_id: WriteId
    size: int


class _Horizon(NamedTuple):
    """Marks the end of thinned history. The writers of all lines before it are unknown."""

    version: int
    size: int
    generation: int


class _End(NamedTuple):
    file: InodeVersion


_Event = _BlamePart | _Version | _Horizon | Ancestor | _End


async def blame(
    database: Database, workspace: int, view: View, path: str, ref: str, first: int, last: int | None
) -> list[BlameLine]:
    trees = Trees(database, workspace)
    inode, content = await _read(trees, view, path, ref)
    lines = content.removesuffix(b"\n").split(b"\n") if content else []
    if first > max(len(lines), 1):
        raise PgfsError(f"{path} has only {count(len(lines), 'line')}.", "ask for earlier ones")
    text = await _replayed(database, workspace, InodeVersion(inode, tip_of(view)))
    if text.content.removesuffix(b"\n") != content.removesuffix(b"\n"):
        raise DamageError(f"The logged writes of {path} do not add up to its content.", "pgfs check")
    versions = [write_id.version for write_id in text.write_ids[first - 1 : last]]
    distinct = list(set(versions))
    writers: dict[int, tuple[Any, ...]] = {}
    for start in range(0, len(distinct), _WRITES_PER_QUERY):
        rows = await database.fetch(
            """
            select wanted, version::text, at, actor, process, pid, step, pgfs_data.branch_name_of($1, version), path
            from unnest($2::bigint[]) wanted, pgfs_data.log_at($1, wanted)
            """,
            workspace, distinct[start : start + _WRITES_PER_QUERY],
        )  # fmt: skip
        writers |= {row[0]: row[1:] for row in rows}

    def line(number: int, write_id: WriteId) -> BlameLine:
        found = BlameLine(number, paths.as_text(lines[number - 1]), *writers[write_id.version])
        unknown = dict.fromkeys(("actor", "process", "pid", "step"))
        return found if write_id.microseconds else replace(found, path=path, older=True, **unknown)

    return [line(*each) for each in enumerate(text.write_ids[first - 1 : last], first)]


async def _read(trees: Trees, view: View, path: str, ref: str) -> tuple[int, bytes]:
    inode, attributes = await tree_reader.locate(trees, view, path, ref)
    hint = "pgfs log PATH shows who changed it"
    if not stat.S_ISREG(attributes.mode):
        raise PgfsError(f"{path} is a {tree_reader.kind_of(attributes.mode)}, which has no lines.", hint)
    if attributes.size > MAX_BYTES:
        raise PgfsError(f"{path} has {attributes.size:,} bytes, and blame takes at most {MAX_BYTES >> 20} MiB.", hint)
    content = b"".join([piece async for piece in tree_reader.named_content(trees, view, inode, attributes, path)])
    if is_binary(content):
        raise PgfsError(f"{path} is binary, so it has no lines.", hint)
    if content.count(b"\n", 0, -1) >= MAX_LINES:
        raise PgfsError(f"{path} has more than the {MAX_LINES:,} lines that blame takes.", hint)
    return inode, content


async def _replayed(database: Database, workspace: int, file: InodeVersion) -> Text:
    ancestors = await _ancestors(database, workspace, file)
    uses_left = Counter(ancestor.file for own_ancestors in ancestors.values() for ancestor in own_ancestors)
    texts: dict[InodeVersion, Text] = {}
    replay = _Replay()
    async for events, chunks in _with_chunks(Trees(database, workspace), _events(database, workspace, ancestors)):
        for event in events:
            if isinstance(event, _BlamePart):
                replay.write(event, chunks)
            elif isinstance(event, _Version):
                replay.finish_version(event)
            elif isinstance(event, _Horizon):
                replay.begin_at(event)
            elif isinstance(event, Ancestor):
                uses_left[event.file] -= 1
                replay.inherit(texts[event.file] if uses_left[event.file] else texts.pop(event.file), event.is_origin)
            else:
                texts[event.file], replay = replay.text(), _Replay()
    return texts[file]


async def _ancestors(database: Database, workspace: int, file: InodeVersion) -> Ancestors:
    """The file and all its ancestors, each with its direct ones. A file comes after all of its own ancestors."""
    rows = await file_history.ancestors(database, workspace, *file)
    found: defaultdict[InodeVersion, list[Ancestor]] = defaultdict(list)
    for descendant, descendant_tip, version, is_origin, inode, tip in rows:
        found[InodeVersion(descendant, descendant_tip)].append(Ancestor(version, is_origin, InodeVersion(inode, tip)))
    # Depth first, so that few texts have to stay in memory for their descendants.
    ordered: Ancestors = {}
    waiting = [file]
    while waiting:
        missing = next((h.file for h in found[waiting[-1]] if h.file not in ordered), None)
        if missing:
            waiting.append(missing)
        else:
            done = waiting.pop()
            ordered[done] = found[done]
    return ordered


async def _events(database: Database, workspace: int, ancestors: Ancestors) -> AsyncIterator[_Event]:
    """The events to replay, file by file, in the order of their versions."""
    waiting = iter(ancestors)
    while some := list(islice(waiting, _FILES_PER_QUERY)):
        for file, row in zip(some, await file_history.writes(database, workspace, some, MAX_BYTES), strict=True):
            ordered: list[tuple[int, int, _Event]] = [(h.version, 2, h) for h in ancestors[file]]
            if row["size"] is not None:
                ordered += _events_of_inode(row, file)
            for _, _, event in sorted(ordered, key=lambda item: item[:2]):
                yield event
            yield _End(file)


def _events_of_inode(row: Row, file: InodeVersion) -> Iterator[tuple[int, int, _Event]]:
    """Yields (version, rank among the events of that version, event)."""
    reach = {segment_of(first): last for first, last in row["view"]}
    for generation, block, version, packed in row["blocks"]:
        for part in slices.unpack(version, packed):
            if part.version <= reach[segment_of(version)] and not slices.is_lost(part.chunk):
                yield part.version, 0, _BlamePart(generation, block << BLOCK_BITS, part)
    if row["size_then"] is not None:
        yield row["horizon"], 1, _Horizon(row["horizon"], row["size_then"], row["generation_then"])
    for version, at, size in row["versions"]:
        if version > (row["horizon"] or 0):
            yield version, 1, _Version(WriteId(as_microseconds(at), version), size)
    # It may still be open, and it may have been emptied without a write since.
    yield file.tip, 3, _BlamePart(row["generation"], MAX_BYTES, Slice(file.tip, 0, 0, 0, HOLE))
    yield file.tip, 4, _Version(WriteId(as_microseconds(row["at"]), row["last"]), row["size"])


async def _with_chunks(
    trees: Trees, events: AsyncIterator[_Event]
) -> AsyncIterator[tuple[list[_Event], dict[bytes, bytes]]]:
    """Groups the events into batches, each with the chunks that it needs."""
    run: list[_Event] = []
    needed: set[bytes] = set()
    held: dict[bytes, bytes] = {}

    async def fetched() -> dict[bytes, bytes]:
        return {h: held[h] for h in needed & held.keys()} | await trees.chunks(needed - held.keys())

    async for event in events:
        run.append(event)
        if isinstance(event, _BlamePart) and event.slice.chunk != HOLE:
            needed.add(event.slice.chunk)
        if len(needed) == _CHUNKS_PER_QUERY:
            held = await fetched()
            yield run, held
            run, needed = [], set()
    yield run, await fetched()


class _Replay:
    """Replays one inode. Consecutive versions that only append are diffed as one, or a log file would take quadratic
    time.
    """

    def __init__(self) -> None:
        self._text = Text()
        self._predecessor = Text()
        """The text of the file that this one replaced. It is used until this one has lines of its own."""
        self._data = bytearray()
        self._generation = 0
        self._latest = _Version(WriteId(0, 0), 0)
        self._uncompared: list[Write] | None = None
        """The writes that lead from `_text` to the latest version, if that is not compared yet."""
        self._open: list[tuple[int, int, int]] = []
        """(start, end, version) of each write since the latest version."""
        self._has_only_grown = True

    def write(self, part: _BlamePart, chunks: dict[bytes, bytes]) -> None:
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
        # A block's row may repeat older slices under its own version. Those are not new writes.
        if not data.startswith(written, start):
            self._before_changing(start)
            data += bytes(max(start - len(data), 0))
            data[start : start + length] = written
            self._open.append((start, start + length, version))

    def finish_version(self, version: _Version) -> None:
        self._before_changing(version.size)
        writes = self._uncompared or []
        writes += [Write(start, end, WriteId(version.write_id.microseconds, own)) for start, end, own in self._open]
        self._latest, self._uncompared, self._open = version, writes, []
        if not self._has_only_grown or not self._text.content:
            self.text()
        self._has_only_grown = True

    def begin_at(self, horizon: _Horizon) -> None:
        if horizon.generation != self._generation:
            self._generation = horizon.generation
            self._data.clear()
        self._open = []
        self.finish_version(_Version(WriteId(0, horizon.version), horizon.size))

    def inherit(self, other: Text, is_origin: bool) -> None:
        own = self.text()
        if is_origin and other.content == own.content:
            self._text = other
        elif own.content:
            self._text = own.credited_to(other)
        elif not is_origin:
            self._predecessor = other

    def text(self) -> Text:
        """The text of the latest version."""
        if self._uncompared is not None:
            write_id, size = self._latest
            content = bytes(self._data[:size]).ljust(size, b"\0") if size <= MAX_BYTES else b""
            earlier = self._predecessor if self._predecessor.content else self._text
            self._text, self._uncompared = earlier.followed_by(content, self._uncompared, write_id), None
            if content:
                self._predecessor = Text()
        return self._text

    def _before_changing(self, start: int) -> None:
        if start < self._latest.size:
            self.text()
            self._has_only_grown = False


def _common_head(old: bytes, new: bytes) -> int:
    """The length of the whole lines with which both begin."""
    if new.startswith(old):
        return len(old)
    low, high, view = 0, min(len(old), len(new)), memoryview(old)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if new.startswith(view[low:middle], low) else (low, middle - 1)
    return new.rfind(b"\n", 0, low) + 1


def _spans(lines: list[bytes], chosen: list[int], offset: int) -> tuple[list[int], list[int]]:
    """The byte ranges of the chosen lines. A newline counts only in an empty line, since the next writer may add it."""
    starts, ends, passed = [], [], 0
    for index in chosen:
        offset += sum(map(len, lines[passed:index])) + index - passed
        starts.append(offset)
        ends.append(offset + max(len(lines[index]), 1))
        passed = index
    return starts, ends
