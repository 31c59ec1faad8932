"""Cuts bytes into chunks, and encodes, decodes and verifies those. Every chunk passes through a Cipher."""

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
    """The cipher of an unencrypted workspace, which stores content as it is, under its SHA-256.

    An encrypted workspace has an `encryption.KeyedCipher`, or a LockedCipher if its key is missing. `keyring.cipher()`
    returns the right one.
    """

    is_encrypted = False
    key: Key | None = None

    def __init__(self, seed: int = 0) -> None:
        self._cutter = FastCDC(_USUAL_CHUNK, min_size=_SMALLEST_CHUNK, max_size=_LARGEST_CHUNK, seed=seed)

    def pieces(self, data: Buffer) -> Iterator[tuple[bytes, memoryview]]:
        """Cuts the data into chunks, and yields (hash, content) for each."""
        small = len(data) <= _SMALLEST_CHUNK
        for piece in [memoryview(data)] if small else (chunk.data for chunk in self._cutter.cut_buf(data)):
            yield self.hash(piece), piece

    def hash(self, data: Buffer) -> bytes:
        return hashlib.sha256(data).digest()

    def encode(self, digest: bytes, data: Buffer) -> Buffer:
        """Returns the chunk's stored form, which goes into `chunk.data`."""
        return data

    def decode(self, digest: bytes, stored: bytes | None) -> bytes:
        """Returns the content of a stored chunk. Raises DamageError if the chunk is missing or was changed."""
        if stored is None or hashlib.sha256(stored).digest() != digest:
            raise damage(digest, stored)
        return stored

    def require_key(self) -> None:
        """Raises LockedError if the key is missing. Call it to fail before starting work that will need content."""


class LockedCipher(Cipher):
    """The cipher of an encrypted workspace without its key. Any use of content raises LockedError."""

    is_encrypted = True

    def __init__(self, error: LockedError, has_bad_key: bool) -> None:
        super().__init__()
        self._error = error
        self.has_bad_key = has_bad_key
        """True if a key was given but cannot be used, and False if there is no key."""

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
    """The first bytes of an encrypted chunk. They reveal damage without the key, but do not prevent forgery."""
    running = hashlib.sha256(digest)
    running.update(rest)
    return running.digest()[:CHECKSUM_BYTES]


def length(stored: Buffer, is_encrypted: bool) -> int:
    """The length of a stored chunk's content. pgfs_data.chunk_length computes the same in SQL."""
    return int.from_bytes(stored[CHECKSUM_BYTES + 1 : CHECKSUM_BYTES + 5]) if is_encrypted else len(stored)


def is_intact(digest: bytes, stored: bytes, is_encrypted: bool) -> bool:
    """Checks a stored chunk for damage, without needing a key. pgfs_data.is_intact does the same in SQL."""
    if is_encrypted:
        return stored[:CHECKSUM_BYTES] == checksum(digest, memoryview(stored)[CHECKSUM_BYTES:])
    return hashlib.sha256(stored).digest() == digest
