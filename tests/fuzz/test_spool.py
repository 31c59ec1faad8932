"""Whatever a spool's directory holds, reading it gives a run of whole operations, and counts what it left."""

import shutil
import struct
import uuid
import zlib

import msgspec
import pytest
from hypothesis import strategies as st

from pgfs.model.branches import Branch
from pgfs.model.versions import first_version
from pgfs.store.local_files import NewerFormatError
from pgfs.store.log import writers
from pgfs.store.log.spool import OPENING_BYTES, SpoolReader, SpoolWriter, last_discarded, time_before
from pgfs.store.log.spool_label import SpoolLabel
from tests.support.fuzzing import MSGPACK, MUCH, altered, fuzz, mutated, outcome, values
from tests.support.operations import write

BASE = first_version(1)
WRITTEN = [write(data, BASE + number) for number, data in enumerate([b"one", b"", b"three", b"four", b"five"], 1)]
FIRST = f"{BASE + 1:020}"
BODY = msgspec.msgpack.encode(WRITTEN[1])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Of three operations, and of two."""
    writer = SpoolWriter(directory := tmp_path_factory.mktemp("whole"), 0)
    for operation in WRITTEN:
        writer.append(operation)
        if operation in (WRITTEN[2], WRITTEN[4]):
            writer.close()
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    directory = tmp_path_factory.mktemp("spool")

    def read():
        reader = SpoolReader(directory, BASE)
        found = [operation for batch in iter(reader.read, []) for operation in batch]
        assert [operation.version for operation in found] == list(range(BASE + 1, BASE + 1 + len(found)))
        assert [time_before(directory, each.version) for each in found[1:3]] == [each.at for each in found[:-1][:2]]
        assert last_discarded(directory) >= -1
        return found, reader.unread_bytes()

    def run(contents):
        shutil.rmtree(directory)
        directory.mkdir()
        for name, content in contents.items():
            (directory / name).write_bytes(content)
        return outcome(read, mib=50)

    return run


def with_second(files, body, moved=0):
    """The second operation is another, under a checksum that fits. `moved` bytes of it count as its data."""
    content = files[FIRST]
    header = struct.pack(">III", len(body) - moved, moved, zlib.crc32(body))
    start = content.index(BODY)
    return files | {FIRST: content[: start - len(header)] + header + body + content[start + len(BODY) :]}


@fuzz(25, st.data())
def test_damage_leaves_a_prefix(files, replay, data):
    name = data.draw(st.sampled_from(sorted(files)))
    content = data.draw(mutated(st.just(files[name]), MSGPACK))
    if isinstance(result := replay(files | {name: content}), NewerFormatError):
        assert content.startswith(b"pgfs spool ")
        return
    found, unread = result
    assert found == WRITTEN[: len(found)]
    assert len(found) >= 3 * (name != FIRST)
    assert unread or found == WRITTEN or files[name].startswith(content) or len(content) < len(files[name])


bodies = st.one_of(
    mutated(st.just(BODY), MSGPACK),
    altered(st.just(msgspec.msgpack.decode(BODY)), values(b"\xff")).map(msgspec.msgpack.encode),
    st.binary(max_size=40),
)


@fuzz(25, bodies)
def test_any_record_behind_its_checksum(files, replay, body):
    found, unread = replay(with_second(files, body))
    assert found[:1] == WRITTEN[:1]
    assert found[2:] == WRITTEN[2 : len(found)]
    assert bool(unread) == (len(found) < len(WRITTEN))


@pytest.mark.parametrize(
    ("body", "moved"),
    [
        (BODY, 1),
        (BODY.replace(b"write", b"wrote"), 0),
        (BODY.replace(b"test", b"t\xffst"), 0),
        (BODY.replace(b"\x91\x92\x02", MSGPACK[0] + b"\x92\x02"), 0),
        (b"\xdc\x00\x14" + BODY[3:] + b"\x91" * MUCH + b"\xc0", 0),
    ],
    ids=["lengths", "kind", "text", "billions", "nesting"],
)
def test_a_record_that_passes_its_checksum_and_makes_no_sense_ends_the_prefix(files, replay, body, moved):
    found, unread = replay(with_second(files, body, moved))
    assert found == WRITTEN[:1]
    assert unread > len(body)


@pytest.mark.parametrize("name", ["1", "²", "0.bak", f"{FIRST}~", "0" + FIRST])
def test_a_stray_file_is_no_part_of_it(files, replay, name):
    assert replay(files | {name: files[FIRST]}) == (WRITTEN, 0)


def test_a_file_under_a_later_name_is_not_read(files, replay):
    assert replay({f"{BASE + 2:020}": files[FIRST]}) == ([], len(files[FIRST]) - OPENING_BYTES)


LABEL = msgspec.json.encode(SpoolLabel(Branch("work", "main", 1, "u", 1, "1-2"), uuid.UUID(int=1), BASE))


@fuzz(10, mutated(st.just(LABEL), [b'"more":' + b"[" * 5000]))
def test_any_label(tmp_path, content):
    (tmp_path / "label.json").write_bytes(content)
    label = outcome(writers.read_label, tmp_path)
    assert label is None or isinstance(label, SpoolLabel)


@pytest.mark.parametrize("content", [LABEL.replace(b'work"', b'w\xffrk"'), b'{"more":' + b"[" * MUCH], ids=len)
def test_a_label_that_cannot_be_read_is_none(tmp_path, content):
    (tmp_path / "label.json").write_bytes(content)
    assert writers.read_label(tmp_path) is None
