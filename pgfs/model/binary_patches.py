"""git's binary patches, made from a stream."""

import base64
import hashlib
import zlib
from collections.abc import Iterable, Iterator

_LINE_BYTES, _LINE_CHARACTERS = 52, 65
_LENGTH_MARKS = b" ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


def blob_id(size: int, pieces: Iterable[bytes]) -> bytes:
    digest = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest().encode()


def literal(size: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The lines of a hunk that holds a whole file."""
    yield b"literal %d\n" % size
    compressor, waiting = zlib.compressobj(zlib.Z_BEST_SPEED), b""
    for piece in pieces:
        waiting += compressor.compress(piece)
        whole = len(waiting) - len(waiting) % _LINE_BYTES
        yield from _lines(waiting[:whole])
        waiting = waiting[whole:]
    yield from _lines(waiting + compressor.flush())
    yield b"\n"


def _lines(data: bytes) -> Iterator[bytes]:
    encoded = base64.b85encode(data, pad=True)
    for number, first in enumerate(range(0, len(encoded), _LINE_CHARACTERS)):
        length = min(len(data) - number * _LINE_BYTES, _LINE_BYTES)
        yield b"%c%s\n" % (_LENGTH_MARKS[length], encoded[first : first + _LINE_CHARACTERS])
