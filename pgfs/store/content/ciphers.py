"""How a workspace's bytes become chunks, and come back. Whatever makes or reads a chunk goes through a Cipher."""

import hashlib
from collections.abc import Iterator
from typing import NoReturn

from pyfastcdc import FastCDC

from pgfs.errors import DamageError, LockedError
from pgfs.store.content.keys import Key

Buffer = bytes | bytearray | memoryview

_SMALLEST_CHUNK, _USUAL_CHUNK, _LARGEST_CHUNK = 8 << 10, 32 << 10, 64 << 10
CHECKSUM_BYTES = 8


class Cipher:
    """This one is for a workspace that is not encrypted."""

    is_encrypted = False
    key: Key | None = None

    def __init__(self, seed: int = 0) -> None:
        self._cutter = FastCDC(_USUAL_CHUNK, min_size=_SMALLEST_CHUNK, max_size=_LARGEST_CHUNK, seed=seed)

    def pieces(self, data: Buffer) -> Iterator[tuple[bytes, memoryview]]:
        """The chunks that the data is cut into, each after its hash."""
        small = len(data) <= _SMALLEST_CHUNK
        for piece in [memoryview(data)] if small else (chunk.data for chunk in self._cutter.cut_buf(data)):
            yield self.hash(piece), piece

    def hash(self, data: Buffer) -> bytes:
        return hashlib.sha256(data).digest()

    def encode(self, digest: bytes, data: Buffer) -> Buffer:
        """What the chunk's row holds."""
        return data

    def decode(self, digest: bytes, stored: bytes | None) -> bytes:
        """Verified: what comes back is what was written."""
        if stored is None or hashlib.sha256(stored).digest() != digest:
            raise damage(digest, stored)
        return stored

    def require_key(self) -> None:
        """For work that should fail before it has begun."""


class LockedCipher(Cipher):
    """For an encrypted workspace whose key is not at hand. Only what needs content fails."""

    is_encrypted = True

    def __init__(self, error: LockedError, is_mistake: bool) -> None:
        super().__init__()
        self._error = error
        self.is_mistake = is_mistake
        """Something was given as the key, and is not."""

    def hash(self, data: Buffer) -> NoReturn:
        self.require_key()

    def encode(self, digest: bytes, data: Buffer) -> NoReturn:
        self.require_key()

    def decode(self, digest: bytes, stored: bytes | None) -> NoReturn:
        self.require_key()

    def require_key(self) -> NoReturn:
        raise LockedError(self._error.cause, self._error.hint)


CLEAR = Cipher()


def damage(digest: bytes, stored: bytes | None) -> DamageError:
    return DamageError(f"Chunk {digest.hex()} is {'missing' if stored is None else 'damaged'}.", "pgfs check")


def checksum(digest: bytes, rest: Buffer) -> bytes:
    """What an encrypted chunk starts with. It lets whoever has no key find damage, though not forgery."""
    running = hashlib.sha256(digest)
    running.update(rest)
    return running.digest()[:CHECKSUM_BYTES]


def length(stored: Buffer, is_encrypted: bool) -> int:
    """Of the content in a chunk's row. pgfs_data.chunk_length is the same in SQL."""
    return int.from_bytes(stored[CHECKSUM_BYTES + 1 : CHECKSUM_BYTES + 5]) if is_encrypted else len(stored)


def is_intact(digest: bytes, stored: bytes, is_encrypted: bool) -> bool:
    """Of a chunk's row, without any key. pgfs_data.is_intact is the same in SQL."""
    if is_encrypted:
        return stored[:CHECKSUM_BYTES] == checksum(digest, memoryview(stored)[CHECKSUM_BYTES:])
    return hashlib.sha256(stored).digest() == digest
