"""An int8multirange is a View here. asyncpg's own codec takes milliseconds for a view with many rollbacks in it."""

import struct
from functools import lru_cache
from typing import Any

from pgfs.model.versions import View

_OID = 4536
_COUNT = struct.Struct(">i")
_RANGE = struct.Struct(">iBiqiq")  # its length, its flags, and each bound after its length
_LOWER_IS_INCLUDED = 2


def register(connection: Any) -> None:
    """set_type_codec() ends in this same call, but refuses multiranges, and costs a query."""
    connection.get_settings().add_python_codec(
        _OID, "int8multirange", "pg_catalog", [], "scalar", encode, decode, "binary"
    )


def encode(view: View) -> bytes:
    return _COUNT.pack(len(view)) + _packed_before(view[:-1]) + _packed(view[-1:])


def decode(data: bytes) -> View:
    return tuple((lower, upper - 1) for _, _, _, lower, _, upper in _RANGE.iter_unpack(data[_COUNT.size :]))


def _packed(ranges: View) -> bytes:
    return b"".join([_RANGE.pack(_RANGE.size - 4, _LOWER_IS_INCLUDED, 8, first, 8, last + 1) for first, last in ranges])


_packed_before = lru_cache(8)(_packed)
