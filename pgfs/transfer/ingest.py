"""Cuts a source's content into chunks, and stores them while more is read."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from pgfs.model.blocks import BLOCK_SIZE
from pgfs.store.content.ciphers import Cipher
from pgfs.store.content.file_content import Body, Buffer, cut
from pgfs.transfer.tally import Tally

Store = Callable[[dict[bytes, Buffer], bool], None]
"""Also takes whether they are those of large files."""

_BYTES_PER_LOAD, _CHUNKS_PER_LOAD, _LOADS_UNDER_WAY = 8 << 20, 2000, 2


class Ingest:
    """When its block ends without an error, every chunk is stored."""

    def __init__(self, cipher: Cipher, store: Store, tally: Tally, threshold: int | None = None) -> None:
        """A file of `threshold` bytes or more is large."""
        self._threshold = threshold
        self._cipher = cipher
        self.tally = tally
        self._store = store
        self._chunks: dict[bool, dict[bytes, Buffer]] = {False: {}, True: {}}
        self._sizes = {False: 0, True: 0}
        self._workers = ThreadPoolExecutor(_LOADS_UNDER_WAY)
        self._loads: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                self._send(False)
                self._send(True)
                for load in self._loads:
                    load.result()
        finally:
            self._workers.shutdown(cancel_futures=True)

    def take(
        self, read: Callable[[int], bytes], start: int, end: int, size: int, body: Body, drop_zeros: bool = False
    ) -> bool:
        """Adds a stretch to the body of a file of that size. No chunk crosses a block. False if `read` ran dry."""
        is_large = self._threshold is not None and size >= self._threshold
        while start < end:
            data = read(min(end - start, BLOCK_SIZE - start % BLOCK_SIZE))
            if not data:
                return False
            if not (drop_zeros and data == bytes(len(data))):
                cut(self._cipher, data, start, body, self._chunks[is_large])
                self._sizes[is_large] += len(data)
            start += len(data)
            self.tally.add_bytes(len(data))
            if self._sizes[is_large] >= _BYTES_PER_LOAD or len(self._chunks[is_large]) >= _CHUNKS_PER_LOAD:
                self._send(is_large)
        return True

    def _send(self, are_large: bool) -> None:
        if len(self._loads) >= _LOADS_UNDER_WAY:
            self._loads.popleft().result()
        self._loads.append(self._workers.submit(self._store, self._chunks[are_large], are_large))
        self._chunks[are_large], self._sizes[are_large] = {}, 0
