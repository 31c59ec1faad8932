"""Cuts a source's content into chunks, and stores them in background threads while the source is still being read."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from pgfs.model.blocks import BLOCK_SIZE
from pgfs.store.content.ciphers import Cipher
from pgfs.store.content.file_content import Body, Buffer, cut
from pgfs.transfer.tally import Tally

Store = Callable[[dict[bytes, Buffer], bool], None]
"""Stores chunks, given by hash. The second argument says whether they belong to large files, which go to the bucket."""

_BYTES_PER_LOAD, _CHUNKS_PER_LOAD, _CONCURRENT_LOADS = 8 << 20, 2000, 2


class Ingest:
    """A context manager. Once the `with` block has ended without an error, every chunk is stored.

    Storing chunks changes no tree. The files appear only when an edit that refers to those chunks is committed.
    """

    def __init__(self, cipher: Cipher, store: Store, tally: Tally, threshold: int | None = None) -> None:
        """A file of `threshold` bytes or more counts as large. It is None for a workspace without a bucket."""
        self._threshold = threshold
        self._cipher = cipher
        self.tally = tally
        self._store = store
        self._chunks: dict[bool, dict[bytes, Buffer]] = {False: {}, True: {}}
        self._sizes = {False: 0, True: 0}
        self._workers = ThreadPoolExecutor(_CONCURRENT_LOADS)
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

    def add_range(
        self, read: Callable[[int], bytes], start: int, end: int, size: int, body: Body, drop_zeros: bool = False
    ) -> bool:
        """Reads the bytes from `start` to `end` of a file of `size` bytes, and adds their slices to `body`.

        No chunk crosses the boundary of a block. With `drop_zeros`, a block of zeros becomes a hole. It returns False
        if the data ends early.
        """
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
        if len(self._loads) >= _CONCURRENT_LOADS:
            self._loads.popleft().result()
        self._loads.append(self._workers.submit(self._store, self._chunks[are_large], are_large))
        self._chunks[are_large], self._sizes[are_large] = {}, 0
