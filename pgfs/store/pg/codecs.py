"""Tells asyncpg the built-in types that queries use, since it takes four round trips to look types up.

An int8multirange is a View here. asyncpg's own codec takes milliseconds for a view with many rollbacks in it.
"""

import struct
from functools import lru_cache
from typing import Any

from pgfs.model.versions import View

_INT8MULTIRANGE = 4536
_ARRAYS = {"_bytea": (1001, 17), "_int4": (1007, 23), "_int8": (1016, 20), "_record": (2287, 2249)}
"""The fixed OIDs of each array type and of its elements."""
_COUNT = struct.Struct(">i")
_RANGE = struct.Struct(">iBiqiq")  # its length, its flags, and each bound after its length
_LOWER_IS_INCLUDED = 2


def register(connection: Any) -> None:
    """set_type_codec() ends in these same calls, but refuses arrays and multiranges, and costs a query."""
    settings = connection.get_settings()
    settings.add_python_codec(_INT8MULTIRANGE, "int8multirange", "pg_catalog", [], "scalar", encode, decode, "binary")
    common = {"ns": "pg_catalog", "elemdelim": b",", "range_subtype": None, "attrtypoids": None, "basetype": None}
    settings.register_data_types(
        [{"name": name, "oid": oid, "elemtype": element, **common} for name, (oid, element) in _ARRAYS.items()]
    )


def encode(view: View) -> bytes:
    return _COUNT.pack(len(view)) + _packed_before(view[:-1]) + _packed(view[-1:])


def decode(data: bytes) -> View:
    return tuple((lower, upper - 1) for _, _, _, lower, _, upper in _RANGE.iter_unpack(data[_COUNT.size :]))


def _packed(ranges: View) -> bytes:
    return b"".join([_RANGE.pack(_RANGE.size - 4, _LOWER_IS_INCLUDED, 8, first, 8, last + 1) for first, last in ranges])


_packed_before = lru_cache(8)(_packed)
