"""Reads each format by docs/internals/storage.md alone, so it shares no code with pgfs."""

import hashlib
import io
import os
import re
import stat
import struct
import zlib
from collections import defaultdict
from datetime import datetime, timedelta

from msgspec import msgpack

from pgfs.store.content.zstandard import zstd

_HISTORY = {
    "operation": ["version"],
    "inode_version": ["inode", "version"],
    "entry_version": ["directory", "name", "version"],
    "block_version": ["inode", "generation", "block", "version"],
}
_FIELDS = (
    "mode", "uid", "gid", "nlink", "size", "allocated", "generation", "rdev",
    "atime", "atime_ns", "mtime", "mtime_ns", "ctime", "ctime_ns",
)  # fmt: skip
_KINDS = (
    "create", "mkdir", "mknod", "symlink", "link", "unlink", "write", "truncate", "close", "flush",
    "chmod", "chown", "utimes", "setxattr", "removexattr",
)  # fmt: skip
_FROM_TEXT = {
    "boolean": "true".__eq__,
    "timestamp with time zone": datetime.fromisoformat,
    "bigint[]": lambda text: list(map(int, text[1:-1].split(","))),
    "bytea[]": lambda text: list(map(bytes.fromhex, re.findall("x([0-9a-f]*)", text))),
}


def sha256(data):
    return hashlib.sha256(data).digest()


def frames(content):
    stream = io.BytesIO(content)
    checksum = sha256(line := stream.readline())
    assert line == b"pgfs backup 1\n"
    while length := stream.read(4):
        assert stream.read(4) == zlib.crc32(length).to_bytes(4)
        expected, payload = stream.read(32), stream.read(int.from_bytes(length))
        assert (checksum := sha256(checksum + payload)) == expected
        yield msgpack.decode(zstd.decompress(payload))


def tables_of(*backups):
    """Of a full backup and its increments."""
    tables = defaultdict(list)
    for backup in backups:
        header, *pages, _ = frames(backup)
        for name in header["tables"].keys() - {*_HISTORY, "batch", "chunk"}:
            tables[name] = []
        for page in pages:
            columns = header["tables"][page["table"]]
            tables[page["table"]] += [
                {
                    name: _FROM_TEXT[kind](value) if value is not None and kind in _FROM_TEXT else value
                    for (name, kind), value in zip(columns, row, strict=True)
                }
                for row in page["rows"]
            ]
    return tables


def verify(tables):
    """Digests, chains and seals. Returns how many batches the digests vouch for, and how many the seals."""
    segments = {row["number"]: row for row in tables["segment"]}
    batches, total = sorted(tables["batch"], key=lambda row: row["last_version"]), 0
    for batch in batches:
        first, last = batch["first_version"], batch["last_version"]
        segment = segments[first >> 36] if first % (1 << 36) == 0 else {}
        rows = {
            name: sorted((r for r in tables[name] if first <= r["version"] <= last), key=lambda r: [r[k] for k in key])
            for name, key in _HISTORY.items()
        }
        rows["operation"] = [{k: v for k, v in r.items() if (k, v) != ("earlier", None)} for r in rows["operation"]]
        if batch["digest"] is None:
            hashed = [
                [name, *row.values()] for name, own in (rows | {"segment": [segment]}).items() for row in own if row
            ]
            total += sum(int.from_bytes(hashlib.shake_128(msgpack.encode(row)).digest(256)) for row in hashed)
            continue
        array = [[*segment.values()], *([[*row.values()] for row in own] for own in rows.values())]
        assert sha256(msgpack.encode(array)) == batch["digest"]
        before = segment["replaced"] or segment["base"] if segment else first - 1
        previous = next(b["chain"] for b in batches if b["last_version"] >= before) if before else bytes(32)
        assert sha256(previous + batch["digest"]) == batch["chain"]
    chain = bytes(32)
    for seal in (seals := sorted(tables["seal"], key=lambda row: row["id"])):
        chain = sha256(chain + msgpack.encode([seal[name] for name in ("id", "at", "kind", "actor", "total")]))
        assert chain == seal["chain"]
    assert seals[-1]["total"] == (total % 2**2048).to_bytes(256)
    sealed = sum(batch["digest"] is None for batch in batches)
    return len(batches) - sealed, sealed


def operations(tables):
    """One row for each."""
    for row in tables["operation"]:
        yield row
        for back, bits in enumerate(row.get("earlier") or (), 1):
            yield row | {
                "version": row["version"] - back,
                "kind": _KINDS[bits % 16 - 1],
                "mode": row["mode"] ^ (bits >> 4) % 2**12,
                "at": row["at"] - timedelta(microseconds=(bits >> 16) % 2**22),
                "size": row["size"] ^ bits >> 38,
                "change": None,
            }


class Tree:
    def __init__(self, tables, version):
        assert not any(gap["first"] <= version <= gap["last"] and not gap["partly"] for gap in tables["thinned"])
        bases, self._tips = {row["number"]: row["base"] for row in tables["segment"]}, {}
        while version:
            self._tips[version >> 36] = version
            version = bases[version >> 36]
        self._chunks = {row["hash"]: row["data"] for row in tables["chunk"]}
        self._rows = {
            name: sorted((row for row in tables[name] if self._has(row["version"])), key=lambda row: row["version"])
            for name in _HISTORY
        }

    def walk(self, path="/", inode=1):
        """(path, inode, state, content) of everything."""
        state = self._state(inode)
        yield path, inode, state, self._content(inode, state) if stat.S_ISREG(state["mode"]) else None
        entries = {row["name"]: row["inode"] for row in self._rows["entry_version"] if row["directory"] == inode}
        for name, child in entries.items():
            if child is not None:
                yield from self.walk(os.path.join(path, os.fsdecode(name)), child)

    def _has(self, version):
        return version <= self._tips.get(version >> 36, -1)

    def _state(self, inode):
        *_, row = (row for row in self._rows["inode_version"] if row["inode"] == inode)
        if self._has(row["last_version"]):
            return row
        stream, fields = io.BytesIO(row["earlier"]), {}
        count = int.from_bytes(stream.read(4))
        while head := stream.read(1):
            number, form = divmod(head[0], 16)
            if form == 0:
                fields[number] = fields[stream.read(1)[0]] if number else range(count)
            elif form == 13:
                same, other = struct.unpack(">Bq", stream.read(9))
                fields[number] = [value ^ other for value in fields[same]]
            elif form == 14:
                rising, step, start, own = struct.unpack(">iiqq", stream.read(24))
                fields[number] = [(start + n * step) ^ own for n in range(rising)] + [0] * count
            elif form <= 8:
                fields[number] = [int.from_bytes(stream.read(form), signed=True) for _ in range(count)]
            else:
                fields[number] = []
                for _ in range(stream.read(1)[0]):
                    fields[number] += stream.read(1)[0] * [int.from_bytes(stream.read(2 ** (form - 9)), signed=True)]
                fields[number] += [0] * count
        last = max(index for index, after in enumerate(fields.pop(0)) if self._has(row["version"] + after))
        return row | {_FIELDS[n - 1]: row[_FIELDS[n - 1]] ^ values[last] for n, values in fields.items()}

    def _content(self, inode, state):
        blocks, content = defaultdict(list), bytearray(state["size"] + (1 << 20))
        for row in self._rows["block_version"]:
            if (row["inode"], row["generation"]) == (inode, state["generation"]) and row["block"] << 20 < state["size"]:
                blocks[row["block"]].append(row)
        for block, rows in blocks.items():
            for row in rows[-rows[-1]["depth"] - 1 :]:
                for after, start, length, skip, chunk in struct.iter_unpack(">IIII32s", row["slices"]):
                    if self._has(row["version"] + after):
                        at = (block << 20) + start
                        content[at : at + length] = (
                            self._chunks[chunk][skip : skip + length] if any(chunk) else bytes(length)
                        )
        return bytes(content[: state["size"]])


def chunk_in(pack, start, size, length):
    piece = pack[start : start + size]
    return zstd.decompress(piece) if size < length else piece


def patched(base, patch):
    source, count = base + patch, int.from_bytes(patch[:3])
    numbers = [int.from_bytes(patch[at : at + 3]) for at in range(3, 3 + 6 * count, 3)]
    return b"".join(source[start : start + length] for start, length in zip(numbers[::2], numbers[1::2], strict=True))


def spooled(content):
    """(operation, data) for each record of a spool's file."""
    stream = io.BytesIO(content)
    assert stream.read(13) == b"pgfs spool 1\n"
    assert zlib.crc32(stream.read(9)).to_bytes(4) == stream.read(4)
    while (header := stream.read(12)).strip(b"\xff"):
        length, data_length, checksum = struct.unpack(">III", header)
        operation, data = stream.read(length), stream.read(data_length)
        assert zlib.crc32(operation + data) == checksum
        yield msgpack.decode(operation), data
