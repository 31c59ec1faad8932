"""Packs the states that an inode had before its last in a batch, for the column `inode_version.earlier`.

docs/internals/storage.md describes the bytes, and pgfs_data.earlier_state reads them in SQL.
"""

import struct
from itertools import groupby

from msgspec.structs import astuple

from pgfs.model.operations import Attributes

Run = list[tuple[int, Attributes]]
"""(version, state) pairs, oldest first. All have the same target and xattrs."""

_NUMBERS = Attributes.__struct_fields__.index("target")
_FIELDS = range(16, 16 * _NUMBERS + 1, 16)
"""Each field's number, as the high half of its first byte."""
_FORMATS = {1: "b", 2: "h", 4: "i", 8: "q"}
_WIDTHS = (1, 2, 4, 4, 8, 8, 8, 8)
"""The width to store a number in, indexed by its bit length divided by 8."""
_REPEATED = {1: 9, 2: 10, 4: 11, 8: 12}
"""The form that lists each value once, with how many states have it, by width."""
_REPEATED_WIDTHS = {form: width for width, form in _REPEATED.items()}
_ONE_REPEAT = {width: struct.Struct(f">3B{code}").pack for width, code in _FORMATS.items()}
_MOST_REPEATS = 255
_COPY, _COPY_XOR, _EVEN_STEPS = 0, 13, 14
_STEPS = struct.Struct(">iiqq")
"""How many states rise evenly, by how much, from which value, and the row's own value."""


def pack(run: Run) -> bytes | None:
    if not (count := len(run) - 1):
        return None
    versions, states = zip(*run, strict=True)
    first, seen = versions[0], dict[tuple[int, ...], tuple[int, int]]()
    is_unbroken = versions[:-1] == tuple(range(first, first + count))
    parts = [count.to_bytes(4), b"\0" if is_unbroken else _listed(0, [version - first for version in versions[:-1]])]
    for field, values in zip(_FIELDS, zip(*map(astuple, states), strict=True), strict=False):
        if (unchanged := values.count(last := values[-1])) > count:
            continue
        same, its_last = seen.setdefault(values[:-1], (field, last))
        lead, changed = values.index(last), count + 1 - unchanged
        if same != field and its_last == last:
            parts.append(bytes((field + _COPY, same >> 4)))
        elif lead == changed == values.count(values[0]) <= _MOST_REPEATS:
            # Most fields change once. Unlike a difference, an XOR cannot overflow.
            width = _WIDTHS[max(bits := values[0] ^ last, ~bits).bit_length() >> 3]
            parts.append(_ONE_REPEAT[width](field + _REPEATED[width], 1, lead, bits))
        elif same != field and count > 2:
            parts.append(struct.pack(">2Bq", field + _COPY_XOR, same >> 4, last ^ its_last))
        elif lead == changed > 8 and _rises_evenly(values[:lead]):
            parts.append(bytes([field + _EVEN_STEPS]) + _STEPS.pack(lead, values[1] - values[0], values[0], last))
        else:
            parts.append(_shortest(field, [value ^ last for value in values[:-1]]))
    return b"".join(parts)


def unpack(first_version: int, packed: bytes | None, last: Attributes) -> Run:
    """The states that pack() stored, which are all but the last."""
    if packed is None:
        return []
    count, position = int.from_bytes(packed[:4]), 4
    fields: dict[int, list[int]] = {}
    while position < len(packed):
        (field, form), position = divmod(packed[position], 16), position + 1
        if form in _FORMATS:
            fields[field] = list(struct.unpack_from(f">{count}{_FORMATS[form]}", packed, position))
            position += count * form
        elif form == _COPY_XOR:
            same, other = struct.unpack_from(">Bq", packed, position)
            fields[field], position = [bits ^ other for bits in fields[same]], position + 9
        elif form == _EVEN_STEPS:
            (lead, step, start, own), position = _STEPS.unpack_from(packed, position), position + _STEPS.size
            fields[field] = [(start + n * step) ^ own if n < lead else 0 for n in range(count)]
        elif form != _COPY:
            width = _REPEATED_WIDTHS[form]
            start, position = position + 1, position + 1 + packed[position] * (1 + width)
            repeats = struct.iter_unpack(f">B{_FORMATS[width]}", packed[start:position])
            numbers = [number for times, number in repeats for _ in range(times)]
            fields[field] = numbers + [0] * (count - len(numbers))
        elif field:
            fields[field], position = fields[packed[position]], position + 1
        else:
            fields[field] = list(range(count))
    columns = [
        [value ^ bits for bits in fields[field]] if field in fields else [value] * count
        for field, value in enumerate(astuple(last), 1)
    ]
    return [(first_version + after, Attributes(*state)) for after, *state in zip(fields[0], *columns, strict=True)]


def _rises_evenly(values: tuple[int, ...]) -> bool:
    """As the size of a file does that is written through a buffer."""
    step = values[1] - values[0]
    return 0 < step < 1 << 31 and values == tuple(range(values[0], values[0] + len(values) * step, step))


def _shortest(field: int, numbers: list[int]) -> bytes:
    if 2 * len(set(numbers)) > len(numbers):
        return _listed(field, numbers)
    repeats: list[int] = []
    for number, equal in groupby(numbers):
        whole, rest = divmod(len(list(equal)), _MOST_REPEATS)
        repeats += (_MOST_REPEATS, number) * whole + (rest, number) * bool(rest)
    if (count := len(repeats) // 2) > min(_MOST_REPEATS, len(numbers) // 2):
        return _listed(field, numbers)
    width = _width(numbers)
    return struct.pack(f">2B{('B' + _FORMATS[width]) * count}", field + _REPEATED[width], count, *repeats)


def _listed(field: int, numbers: list[int]) -> bytes:
    width = _width(numbers)
    return struct.pack(f">B{len(numbers)}{_FORMATS[width]}", field + width, *numbers)


def _width(numbers: list[int]) -> int:
    return _WIDTHS[max(max(numbers), ~min(numbers)).bit_length() >> 3]
