"""A View in the binary format of int8multirange. asyncpg's own codec takes milliseconds for a view of many ranges."""

import struct
from functools import lru_cache

from pgfs.model.versions import View

_COUNT = struct.Struct(">i")
_RANGE = struct.Struct(">iBiqiq")  # its length, its flags, and each bound after its length
_LOWER_IS_INCLUDED = 2


def encode(view: View) -> bytes:
    return _COUNT.pack(len(view)) + _packed_before(view[:-1]) + _packed(view[-1:])


def decode(data: bytes) -> View:
    return tuple((lower, upper - 1) for _, _, _, lower, _, upper in _RANGE.iter_unpack(data[_COUNT.size :]))


def _packed(ranges: View) -> bytes:
    return b"".join([_RANGE.pack(_RANGE.size - 4, _LOWER_IS_INCLUDED, 8, first, 8, last + 1) for first, last in ranges])


_packed_before = lru_cache(8)(_packed)
