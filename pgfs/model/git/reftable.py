"""Reads a stack of reftables, and writes a table to put on top of it. libgit2 can do neither.

The format is in git's Documentation/technical/reftable. A reflog is given as the lines that its file would have.
"""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from pgfs.model.git.git_index import offset_at
from pgfs.model.git.refs import SYMBOLIC, Refs, is_id

_DELETED, _ID, _PEELED, _SYMBOLIC = range(4)
_LOGGED = re.compile(rb"([0-9a-f]{40,64}) ([0-9a-f]{40,64}) (.*?) ?<(.*?)> (\d+) ([-+]\d{1,4})\t?(.*\n)", re.DOTALL)
_LAST_INDEX = (1 << 64) - 1
_FOOTER_FIELDS, _RECORDS_PER_BLOCK = struct.Struct(">5Q"), 200


@dataclass
class Stack:
    refs: Refs = field(default_factory=dict)
    entries: dict[bytes, dict[int, bytes]] = field(default_factory=dict)
    """Each ref's log, by update index."""
    last_index: int = 0

    def logs(self) -> dict[bytes, bytes]:
        logs = {name: b"".join(lines[index] for index in sorted(lines)) for name, lines in self.entries.items()}
        return {name: log for name, log in logs.items() if log}


def read(tables: Iterable[bytes]) -> Stack | None:
    """The oldest comes first. None if one is damaged."""
    stack = Stack()
    try:
        for table in tables:
            _Table(table).apply(stack)
    except (ValueError, IndexError, struct.error, zlib.error):
        return None
    return stack


class _Table:
    def __init__(self, data: bytes) -> None:
        self._data, self._header = data, 24 if data[4] == 1 else 28
        self._hash_size = 32 if data[24 : self._header] == b"s256" else 20
        self._end = len(data) - self._header - _FOOTER_FIELDS.size - 4
        if data[:4] != b"REFT" or zlib.crc32(data[self._end : -4]).to_bytes(4) != data[-4:]:
            raise ValueError

    def apply(self, stack: Stack) -> None:
        stack.last_index = int.from_bytes(self._data[16:24])
        for block in self._blocks(b"r", 0):
            self._apply_refs(block, stack.refs)
        for block in self._blocks(b"g", _FOOTER_FIELDS.unpack_from(self._data, self._end + self._header)[3]):
            self._apply_log(block, stack.entries)

    def _blocks(self, kind: bytes, start: int) -> Iterator[bytes]:
        """The records of each. The first block's length counts the file's header too."""
        data = self._data
        while (at := start or self._header) < self._end and data[at : at + 1] == kind:
            if kind == b"g":
                body = (stream := zlib.decompressobj()).decompress(data[at + 4 :])
                start = len(data) - len(stream.unused_data)
            else:
                body = data[at + 4 : (start := start + int.from_bytes(data[at + 1 : at + 4]))]
                start = len(data) - len(data[start:].lstrip(b"\0"))
            yield body[: -2 - 3 * int.from_bytes(body[-2:])]

    def _apply_refs(self, block: bytes, refs: Refs) -> None:
        name, at = b"", 0
        while at < len(block):
            name, kind, at = _key_at(block, at, name)
            _, at = offset_at(block, at)
            if kind == _SYMBOLIC:
                target, at = _text_at(block, at)
                refs[name] = SYMBOLIC + target
            elif kind == _DELETED:
                refs.pop(name, None)
            else:
                refs[name], at = block[at : at + self._hash_size].hex().encode(), at + kind * self._hash_size

    def _apply_log(self, block: bytes, entries: dict[bytes, dict[int, bytes]]) -> None:
        key, at, size = b"", 0, self._hash_size
        while at < len(block):
            key, kind, at = _key_at(block, at, key)
            lines, index = entries.setdefault(key[:-9], {}), _LAST_INDEX - int.from_bytes(key[-8:])
            if kind == _DELETED:
                lines.pop(index, None)
                continue
            ids = block[at : at + 2 * size]
            name, at = _text_at(block, at + 2 * size)
            email, at = _text_at(block, at)
            time, at = offset_at(block, at)
            zone, (message, at) = int.from_bytes(block[at : at + 2], signed=True), _text_at(block, at + 2)
            fields = ids.hex(" ", size).encode(), name, email, time, zone, message.rstrip(b"\n")
            lines[index] = b"%s %s <%s> %d %+05d\t%s\n" % fields if any(ids) else b""  # or it marks an empty log


def next_table(stack: Stack, refs: Refs, logs: Mapping[bytes, bytes], hash_size: int) -> tuple[bytes, bytes] | None:
    """The name and the content of a table that gives the stack these refs and logs. None if it has them."""
    first = last = stack.last_index + 1
    changed = (name for name in stack.refs.keys() | refs.keys() if stack.refs.get(name) != refs.get(name))
    ref_records = {name: _ref_record(refs.get(name), hash_size) for name in changed}
    log_records: dict[bytes, tuple[int, bytes]] = {}
    present = stack.logs()
    for name in (name for name in present.keys() | logs.keys() if present.get(name) != logs.get(name)):
        entries = [match for line in logs.get(name, b"").splitlines(True) if (match := _LOGGED.fullmatch(line))]
        records = dict.fromkeys(stack.entries.get(name, ()), (_DELETED, b""))
        records |= {index: (_ID, _log_record(*entry.groups())) for index, entry in enumerate(entries, first)}
        log_records |= {name + b"\0" + (_LAST_INDEX - index).to_bytes(8): record for index, record in records.items()}
        last = max(last, first + len(entries) - 1)
    if not (ref_records or log_records):
        return None
    header = b"REFT%c\0\0\0%s" % (1 + (hash_size == 32), struct.pack(">2Q", first, last)) + b"s256" * (hash_size == 32)
    data = _with_blocks(header, len(header), b"r", ref_records)
    logs_at = len(data) if ref_records and log_records else 0
    footer = header + _FOOTER_FIELDS.pack(0, 0, 0, logs_at, 0)
    data = _with_blocks(data, len(header), b"g", log_records) + footer + zlib.crc32(footer).to_bytes(4)
    return b"0x%012x-0x%012x-%08x.ref" % (first, last, zlib.crc32(data[: -len(footer) - 4])), data


def _with_blocks(data: bytes, header_size: int, kind: bytes, records: Mapping[bytes, tuple[int, bytes]]) -> bytes:
    """Keys are stored whole, so each block needs only one restart point."""
    keys = sorted(records)
    for first in range(0, len(keys), _RECORDS_PER_BLOCK):
        start = 4 + header_size * (len(data) == header_size)
        body = b"".join(
            b"\0" + _number(len(key) << 3 | records[key][0]) + key + records[key][1]
            for key in keys[first : first + _RECORDS_PER_BLOCK]
        )
        body += start.to_bytes(3) + (1).to_bytes(2)
        data += kind + (start + len(body)).to_bytes(3) + (zlib.compress(body) if kind == b"g" else body)
    return data


def _ref_record(value: bytes | None, hash_size: int) -> tuple[int, bytes]:
    if value and value.startswith(SYMBOLIC):
        return _SYMBOLIC, b"\0" + _text(value.removeprefix(SYMBOLIC))
    if value and is_id(value) and len(value) == 2 * hash_size:
        return _ID, b"\0" + bytes.fromhex(value.decode())
    return _DELETED, b"\0"


def _log_record(old: bytes, new: bytes, name: bytes, email: bytes, time: bytes, zone: bytes, message: bytes) -> bytes:
    moment = _number(int(time)) + int(zone).to_bytes(2, signed=True)
    return bytes.fromhex((old + new).decode()) + _text(name) + _text(email) + moment + _text(message)


def _key_at(block: bytes, at: int, previous: bytes) -> tuple[bytes, int, int]:
    """The record's key and kind, and where its value begins."""
    shared, at = offset_at(block, at)
    number, at = offset_at(block, at)
    return previous[:shared] + block[at : at + (number >> 3)], number & 7, at + (number >> 3)


def _text_at(block: bytes, at: int) -> tuple[bytes, int]:
    length, at = offset_at(block, at)
    return block[at : at + length], at + length


def _text(text: bytes) -> bytes:
    return _number(len(text)) + text


def _number(number: int) -> bytes:
    digits = [number & 0x7F]
    while number := number >> 7:
        number -= 1
        digits.append(0x80 | number & 0x7F)
    return bytes(reversed(digits))
