"""A backup gives the trees that were backed up, or a clear error and no workspace."""

import hashlib
import io
import struct
import zlib
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import strategies as st

import pgfs
from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.api.handle import find
from pgfs.api.transfer import backups
from pgfs.model.progress import unseen
from pgfs.store.content.zstandard import zstd
from pgfs.transfer.backup.frames import MAGIC
from tests.support.fuzzing import MSGPACK, MUCH, altered, fuzz, mutated, outcome, values
from tests.support.handles import Workspace

encode = msgspec.msgpack.encode


class Sample(SimpleNamespace):
    __repr__ = object.__repr__  # a failure would print all of it


def framed(payloads):
    """As docs/internals/storage.md has it, with checksums that fit."""
    stream, checksum = MAGIC, hashlib.sha256(MAGIC).digest()
    for payload in payloads:
        checksum, length = hashlib.sha256(checksum + payload).digest(), len(payload).to_bytes(4)
        stream += length + zlib.crc32(length).to_bytes(4) + checksum + payload
    return stream


def unframed(stream):
    position, found = len(MAGIC), []
    while position < len(stream):
        start, (length,) = position + 40, struct.unpack_from(">I", stream, position)
        found.append(msgspec.msgpack.decode(zstd.decompress(stream[start : (position := start + length)])))
    return found


def stream_of(records):
    return framed(zstd.compress(record if isinstance(record, bytes) else encode(record)) for record in records)


def recounted(records):
    """With an end that fits the rows, where they can be counted."""
    counts = {}
    for page in records[1:-1]:
        if isinstance(page, dict) and isinstance(page.get("rows"), list) and isinstance(page.get("table"), str):
            counts[page["table"]] = counts.get(page["table"], 0) + len(page["rows"])
    return [*records[:-1], {"type": "end", "rows": counts}]


def files_of(connection, name):
    history = Workspace(connection, find(connection, name)).history()
    return {e.name: (e.mode, b"".join(history.cat("now", e.name))) for e in history.ls("now")}


@pytest.fixture(scope="module")
def sample(mounted_pair):
    pair = mounted_pair
    with pair.main.step("edit", {"a": 1}) as step:
        pair.ours.sh("echo one > a; echo two > b; mv b c")
        step.effect("sent", "true")
    pair.main.savepoint("s", metadata={"k": 1}, attachments={"note": b"text"})
    pair.main.backup(whole := io.BytesIO())
    pair.ours.sh("echo more >> a")
    pair.main.backup(increment := io.BytesIO(), since=io.BytesIO(whole.getvalue()))
    with ServerConnection(chosen_dsn(None)) as connection:
        streams = [whole.getvalue(), increment.getvalue()]
        yield Sample(
            connection=connection, streams=streams, records=[unframed(stream) for stream in streams],
            files=files_of(connection, pair.main.name), copy=f"{pair.main.name}-copy",
        )  # fmt: skip


def verified(stream):
    return outcome(pgfs.verify_backup, io.BytesIO(stream))


def restored(sample, *streams):
    """The error, or None."""
    sources = [io.BytesIO(stream) for stream in streams]
    result = outcome(backups.restore, sample.connection, sources, sample.copy, unseen, mib=400)
    if isinstance(result, pgfs.PgfsError):
        with pytest.raises(pgfs.PgfsError, match="no workspace"):
            find(sample.connection, sample.copy)
        return result
    with pgfs.open(name=sample.copy) as copy:
        assert files_of(sample.connection, sample.copy) == sample.files
        for report in (copy.savepoints, copy.steps, copy.branches, copy.effects):
            outcome(report)
        copy.delete(now=True)
    return None


def test_the_format_as_documented_is_restored(sample):
    assert restored(sample, *map(stream_of, sample.records)) is None


@fuzz(15, st.data())
def test_any_damage_is_found(sample, data):
    stream = data.draw(mutated(st.just(sample.streams[0])) | st.binary().map(MAGIC.__add__))
    assert isinstance(verified(stream), pgfs.PgfsError) == (stream != sample.streams[0])


@st.composite
def forged(draw, sample, which):
    """One frame is changed, at one of its layers."""
    records = list(sample.records[which])
    index = draw(st.sampled_from([0, 0, 0, *range(len(records))]))
    layer = draw(st.sampled_from(["values"] * 6 + ["msgpack", "zstd", "order"]))
    if layer == "values":
        records[index] = draw(altered(st.just(records[index]), values(b"", b"\xff")))
        return stream_of(recounted(records) if index < len(records) - 1 else records)
    if layer == "msgpack":
        records[index] = draw(mutated(st.just(encode(records[index])), MSGPACK))
    elif layer == "order":
        records.insert(
            draw(st.integers(0, len(records) - 1)), records[index] if draw(st.booleans()) else records.pop(index)
        )
        records = recounted(records)
    else:
        payloads = [zstd.compress(encode(record)) for record in records]
        payloads[index] = draw(mutated(st.just(payloads[index])))
        return framed(payloads)
    return stream_of(records)


@fuzz(15, st.data())
def test_anything_behind_the_checksums_is_verified(sample, data):
    stream = data.draw(forged(sample, 0))
    result = verified(stream)
    assert isinstance(result, pgfs.PgfsError) or result[0].bytes == len(stream)


@fuzz(4, st.data())
def test_anything_behind_the_checksums_is_restored_rightly_or_not_at_all(sample, data):
    streams, which = list(sample.streams), data.draw(st.sampled_from([0, 0, 1]))
    streams[which] = data.draw(forged(sample, which))
    restored(sample, *streams)


def spliced(record, raw):
    return encode(record).replace(encode("HERE"), raw)


def test_a_few_bytes_cannot_ask_for_gigabytes(sample):
    header, *rest = sample.records[0]
    count = 8 << 20
    maps = b"\xdd" + count.to_bytes(4) + b"\x80" * count
    for records in (
        [header, spliced({"type": "rows", "table": "chunk", "rows": [["HERE", b""]]}, maps)],
        [header, spliced({"type": "rows", "table": "chunk", "rows": "HERE"}, maps[:5] + b"\x92\xc0\xc0" * count)],
        [header, spliced({"type": "rows", "table": "chunk", "rows": "HERE"}, MSGPACK[0])],
        [spliced(header | {"workspace": {"policy": "HERE"}}, maps), *rest],
        [spliced(header | {"heads": "HERE"}, maps[:5] + b"\x92\x00\xc4\x00" * count), *rest],
        [spliced(header | {"more": "HERE"}, b"\x91" * MUCH + b"\xc0"), *rest],
    ):
        assert "is damaged in the frame" in verified(stream_of(records)).cause


def with_value(records, table, column, value):
    index = [name for name, _ in records[0]["tables"][table]].index(column)
    return [
        each | {"rows": [[*row[:index], value, *row[index + 1 :]] for row in each["rows"]]}
        if each.get("table") == table else each
        for each in records
    ]  # fmt: skip


def test_what_no_backup_could_hold_is_damage(sample):
    records = header, *rest = sample.records[0]
    tables = header["tables"]
    for wrong in (
        with_value(records, "chunk", "data", "text"),
        with_value(records, "chunk", "data", None),
        with_value(records, "operation", "actor", ["a", "b"]),
        [header | {"tables": {name: columns for name, columns in tables.items() if name != "workspace"}}, *rest],
        [header | {"tables": tables | {"chunk": [["hash", "bytea"], ["hash", "bytea"]]}}, *rest],
        [encode(header).replace(b"0001_", b"0001\xff"), *rest],
    ):
        assert isinstance(verified(stream_of(wrong)), pgfs.DamageError)
    for table, column, value in (("operation", "at", "never"), ("operation", "pid", 2**40), ("branch", "name", None)):
        assert isinstance(restored(sample, stream_of(with_value(records, table, column, value))), pgfs.DamageError)
