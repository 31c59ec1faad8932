"""A spool yields its intact prefix, whatever happened to the rest."""

import errno
import resource
from itertools import accumulate

import pytest

from pgfs.model.versions import first_version
from pgfs.store.local_files import NewerFormatError
from pgfs.store.log.spool import MAGIC, OPENING_BYTES, SpoolReader, SpoolWriter, time_before
from tests.support.operations import write

BASE = first_version(1)


def _spool(directory, versions, data=b"some data", resumes=False):
    """Writes one file. Returns its operations, and where each ends."""
    writer, operations = SpoolWriter(directory, 0), [write(data, version) for version in versions]
    writer._resumes = resumes
    ends = list(accumulate(map(writer.append, operations)))
    writer.close()
    return operations, ends


def _read_all(reader):
    return [operation for batch in iter(reader.read, []) for operation in batch]


def test_torn_at_any_byte(tmp_path):
    operations, ends = _spool(tmp_path, range(BASE + 1, BASE + 5))
    (file,) = tmp_path.iterdir()
    content = file.read_bytes()
    for length in range(len(content) + 1):
        file.write_bytes(content[:length])
        reader = SpoolReader(tmp_path, BASE)
        assert _read_all(reader) == operations[: sum(end <= length for end in ends)]
        assert (reader.unread_bytes() == 0) == (length in (0, OPENING_BYTES, *ends))


@pytest.mark.parametrize("flipped", [0x01, 0x80, 0xFF])
def test_damaged_at_any_byte(tmp_path, flipped):
    operations, ends = _spool(tmp_path, range(BASE + 1, BASE + 5))
    (file,) = tmp_path.iterdir()
    _spool(tmp_path, [BASE + 5])
    content = file.read_bytes()
    format_number = len(MAGIC) - 2
    for position in set(range(len(content))) - {format_number}:
        file.write_bytes(content[:position] + bytes([content[position] ^ flipped]) + content[position + 1 :])
        reader = SpoolReader(tmp_path, BASE)
        assert _read_all(reader) == operations[: sum(end <= position for end in ends)], position
        assert reader.unread_bytes() > 0


def test_a_spool_in_a_newer_format_is_refused_and_not_taken_for_torn(tmp_path):
    (tmp_path / f"{BASE + 1:020}").write_bytes(b"pgfs spool 2\nwhatever")
    with pytest.raises(NewerFormatError, match="newer pgfs"):
        SpoolReader(tmp_path, BASE).read()


def test_nothing_is_read_beyond_a_missing_file(tmp_path):
    first, _ = _spool(tmp_path, [BASE + 1, BASE + 2])
    _spool(tmp_path, [BASE + 5])
    assert _read_all(SpoolReader(tmp_path, BASE)) == first
    (tmp_path / f"{BASE + 1:020}").unlink()
    assert _read_all(SpoolReader(tmp_path, BASE)) == []


@pytest.mark.parametrize("later", [BASE + 9, first_version(3)])
def test_only_a_new_reader_goes_on_after_versions_that_others_made(tmp_path, later):
    writer, operations = SpoolWriter(tmp_path, 7), [write(b"x", v) for v in (BASE + 1, BASE + 2, later + 1, later + 2)]
    for operation, at in zip(operations, (10, 20, 40, 50), strict=True):
        if (operation.version, at) == (later + 1, 40):
            writer.resume(30)
        operation.at = at
        writer.append(operation)
    writer.close()
    assert _read_all(SpoolReader(tmp_path, BASE + 1)) == operations[1:2]
    assert _read_all(SpoolReader(tmp_path, BASE + 2)) == operations[2:]
    assert _read_all(SpoolReader(tmp_path, later + 1)) == operations[3:]
    assert [time_before(tmp_path, operation.version) for operation in operations] == [7, 10, 30, 40]


def test_reading_stops_at_a_version_and_goes_on_from_there(tmp_path):
    operations = _spool(tmp_path, [BASE + 1, BASE + 2, BASE + 3])[0] + _spool(tmp_path, [BASE + 4])[0]
    reader = SpoolReader(tmp_path, BASE)
    found = [reader.read(through=BASE + count) for count in (2, 2, 3, 3, 9)]
    assert found == [operations[:2], [], operations[2:3], [], operations[3:]]


def test_it_is_read_while_it_grows_and_does_not_keep_what_was_committed(tmp_path):
    writer, reader = SpoolWriter(tmp_path, 0), SpoolReader(tmp_path, BASE)
    for version in range(BASE + 1, BASE + 21):
        writer.append(operation := write(bytes(1 << 20), version))
        assert _read_all(reader) == [operation]
        reader.discard(version)
    writer.close()
    (file,) = tmp_path.iterdir()
    assert int(file.name) > BASE + 1


def test_padding_is_overwritten_and_is_not_taken_for_damage(tmp_path):
    writer, reader, written, sizes = SpoolWriter(tmp_path, 0), SpoolReader(tmp_path, BASE), [], set()
    for version in range(BASE + 1, BASE + 201):
        writer.append(operation := write(b"\xff" * 4000, version))
        writer.pad()
        sizes.add(max(tmp_path.iterdir()).stat().st_size)
        assert (_read_all(reader), reader.unread_bytes()) == ([operation], 0)
        written.append(operation)
        if version == BASE + 150:
            writer.close()
    writer.close()
    assert len(sizes) <= 4
    assert _read_all(SpoolReader(tmp_path, BASE)) == written


def test_a_record_that_is_torn_before_padding_ends_the_prefix(tmp_path):
    operations, ends = _spool(tmp_path, [BASE + 1, BASE + 2])
    (file,) = tmp_path.iterdir()
    _spool(tmp_path, [BASE + 3])
    content = file.read_bytes()
    for length in range(ends[0], ends[1]):
        file.write_bytes(content[:length].ljust(4096, b"\xff"))
        reader = SpoolReader(tmp_path, BASE)
        assert _read_all(reader) == operations[:1]
        assert reader.unread_bytes() > 0


def test_an_append_that_fails_halfway_leaves_nothing_behind(tmp_path):
    writer, kept = SpoolWriter(tmp_path, 0), [write(b"before", BASE + 1), write(b"after", BASE + 2)]
    writer.append(kept[0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as failure:
            writer.append(write(bytes(2 << 20), BASE + 2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    writer.append(kept[1])
    writer.close()
    reader = SpoolReader(tmp_path, BASE)
    assert _read_all(reader) == kept
    assert reader.unread_bytes() == 0
