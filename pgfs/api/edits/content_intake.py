"""Takes in the data that a program gives to write(), and cuts it into chunks."""

import io
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from typing import IO

from pgfs.api.handle import WorkspaceHandle
from pgfs.api.limits.disk_limit import DiskLimit
from pgfs.api.limits.ingestion import ingest_for, store_for
from pgfs.errors import UsageError
from pgfs.history.edits.file_calls import Content
from pgfs.model.blocks import BLOCK_SIZE
from pgfs.model.progress import unseen
from pgfs.store.content import keyring
from pgfs.store.content.file_content import Body, Buffer, cut
from pgfs.transfer.tally import Tally

Data = bytes | bytearray | memoryview | str | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]

_LARGEST_HELD, _MOST_HELD = 256 << 10, 8 << 20
_BLOCKS_READ_AHEAD = 8


class ContentIntake:
    """Small files wait in `chunks`, to be stored with the commit. Others are stored while they are read."""

    def __init__(self, workspace: WorkspaceHandle, resources: ExitStack) -> None:
        """`resources` must stay open until the commit, since it keeps gc from deleting what has been stored."""
        self._workspace, self._resources = workspace, resources
        self.chunks: dict[bytes, Buffer] = {}
        self._held_bytes = 0
        self._is_pinned = False

    def take(self, data: Data, after: Content | None = None) -> Content:
        """`after` is the file's content so far, in whole blocks. It is extended in place."""
        connection, number = self._workspace.connection, self._workspace.branch.workspace_id
        blocks, body = _blocks(data), Body()
        first = next(blocks, b"")
        if after or len(first) > _LARGEST_HELD:
            return self._stream(chain([first], blocks), *after or (body, 0))
        cipher = connection.database.ciphers.get(number) or connection.call(
            keyring.unlocked(connection.database, number)
        )
        cut(cipher, first, 0, body, self.chunks)
        self._held_bytes += len(first)
        if self._held_bytes > _MOST_HELD:
            with self._storing() as limit:
                store_for(self._workspace, limit)(self.chunks, False)
            self.chunks, self._held_bytes = {}, 0
        return Content(body, len(first))

    def _stream(self, blocks: Iterator[bytes], body: Body, size: int) -> Content:
        with self._storing() as limit, ingest_for(self._workspace, Tally("Writing", unseen), limit) as ingest:
            # The size decides whether a file goes to the bucket, and a stream tells it only by being read.
            while ahead := list(islice(blocks, _BLOCKS_READ_AHEAD)):
                known = size + sum(map(len, ahead))
                ingest.add_range(partial(_next_block, iter(ahead)), size, known, known, body)
                size = known
        return Content(body, size)

    @contextmanager
    def _storing(self) -> Iterator[DiskLimit]:
        connection = self._workspace.connection
        if not self._is_pinned:
            self._resources.enter_context(connection.pinning(self._workspace.branch.workspace_id, None))
            self._is_pinned = True
        yield DiskLimit(connection, "The write")


def is_small(data: Data) -> bool:
    return isinstance(data, bytes | str) and len(data) <= _LARGEST_HELD


def _next_block(blocks: Iterator[bytes], _size: int) -> bytes:
    return next(blocks)


def _blocks(data: Data) -> Iterator[bytes]:
    """The data in whole blocks, except for the last."""
    buffer = bytearray()
    for piece in _pieces(data):
        try:
            view = memoryview(piece)
        except TypeError:
            hint = "give bytes, a str, a file that is open in binary mode, or an iterable of bytes"
            raise UsageError(f"A file cannot be written from {type(piece).__name__}.", hint) from None
        with view, view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes()) as flat:
            position = 0
            while len(flat) - position >= (wanted := BLOCK_SIZE - len(buffer)):
                yield bytes(buffer) + flat[position : position + wanted]
                position += wanted
                buffer.clear()
            buffer += flat[position:]
    if buffer:
        yield bytes(buffer)


def _pieces(data: Data) -> Iterator[bytes | bytearray | memoryview]:
    if isinstance(data, str):
        for start in range(0, len(data), BLOCK_SIZE):
            try:
                yield data[start : start + BLOCK_SIZE].encode()
            except UnicodeEncodeError:
                raise UsageError("The text has half a character, which UTF-8 cannot hold.", "give bytes") from None
    elif isinstance(data, AsyncIterable):
        yield from _awaited(data)
    elif hasattr(data, "read"):
        if isinstance(data, io.TextIOBase):
            raise UsageError("The file to write from is open in text mode.", 'open it with "rb"')
        yield from iter(partial(data.read, BLOCK_SIZE), b"")
    elif isinstance(data, bytes | bytearray | memoryview) or not isinstance(data, Iterable):
        yield data
    else:
        yield from data


def _awaited(data: AsyncIterable[bytes]) -> Iterator[bytes]:
    """pgfs.aio makes its calls in a thread, from which the event loop is asked for each piece."""
    import anyio
    import anyio.from_thread

    pieces = aiter(data)

    async def following() -> list[bytes]:
        async for piece in pieces:
            return [piece]
        return []

    try:
        while found := anyio.from_thread.run(following):
            yield found[0]
    except anyio.NoEventLoopError:
        raise UsageError("Only pgfs.aio can write from an async iterable.", "give an ordinary iterable") from None
