"""A file's content: writing, truncating, mapping and locking it."""

import contextlib
import errno
import fcntl
import mmap
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgfs.config import MIB
from tests.support.calls import fails_with, mapped_and_closed, opened, unprivileged
from tests.support.trees import commit

PAGE = 4096


def space_taken(path):
    return os.stat(path).st_blocks * 512


def test_a_file_created_read_only_takes_writes_through_that_descriptor(here):
    with unprivileged():
        with opened(here / "object", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444) as descriptor:
            os.write(descriptor, b"content and more")
            os.ftruncate(descriptor, 7)
        assert (here / "object").read_bytes() == b"content"
        with fails_with(errno.EACCES):
            os.open(here / "object", os.O_WRONLY)


def test_what_is_written_can_be_read_before_it_is_closed(here):
    (here / "a").write_bytes(b"old")
    assert (here / "a").read_bytes() == b"old"
    with opened(here / "a") as descriptor:
        os.write(descriptor, b"newer")
        assert (here / "a").read_bytes() == b"newer"


def test_opening_with_o_trunc_leaves_only_the_new_bytes(here):
    (here / "a").write_bytes(b"a much longer text")
    with opened(here / "a", os.O_RDONLY) as reader:
        assert os.pread(reader, 100, 0) == b"a much longer text"
        (here / "a").write_bytes(b"short")
        assert os.pread(reader, 100, 0) == b"short"


def test_truncated_bytes_never_come_back(here, shared_mount):
    expected = {}
    for committed in (False, True):
        for cut in (0, 1, PAGE, MIB - 1, MIB, MIB + 1):
            path = here / f"{committed}-{cut}"
            path.write_bytes(b"x" * 3_000_000)
            if committed:
                commit(path)
            if cut:
                os.truncate(path, cut)
            with opened(path, os.O_WRONLY | (0 if cut else os.O_TRUNC)) as descriptor:
                os.pwrite(descriptor, b"y", 2_500_000)
            expected[path] = (b"x" * cut).ljust(2_500_000, b"\0") + b"y"
            assert path.read_bytes() == expected[path]
    shared_mount.remount()
    assert [path.name for path, content in expected.items() if path.read_bytes() != content] == []


def test_appends_from_many_descriptors_are_all_whole_and_in_order(here):
    def append(writer):
        with opened(here / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND) as descriptor:
            for number in range(200):
                os.write(descriptor, b"%d %d\n" % (writer, number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, range(4)))
    lines = [tuple(map(int, line.split())) for line in (here / "log").read_text().splitlines()]
    assert sorted(lines, key=lambda line: line[0]) == [(writer, n) for writer in range(4) for n in range(200)]


def test_an_open_file_follows_its_new_name(here, shared_mount):
    with opened(here / "old") as descriptor:
        os.write(descriptor, b"one ")
        os.rename(here / "old", here / "new")
        os.write(descriptor, b"two")
    assert os.listdir(here) == ["new"]
    assert (here / "new").read_bytes() == b"one two"
    writes = f"select path from pgfs.operations where workspace = :ws and kind = 'write' and path ^@ '/{here.name}/'"
    logged = [row["path"] for row in shared_mount.sql(f"{writes} order by version")]
    assert logged == [f"/{here.name}/old", f"/{here.name}/new"]


@pytest.mark.parametrize("how", ["unlinked", "replaced"])
def test_a_file_that_has_lost_its_name_works_until_it_is_closed(here, how):
    (here / "other").write_bytes(b"other")
    with opened(here / "a") as descriptor:
        os.write(descriptor, b"0123456789")
        os.unlink(here / "a") if how == "unlinked" else os.rename(here / "other", here / "a")
        os.ftruncate(descriptor, 4)
        os.pwrite(descriptor, b"end", 6)
        os.fchmod(descriptor, 0o600)
        os.setxattr(descriptor, "user.note", b"kept")
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        with open(f"/proc/self/fd/{descriptor}", "rb") as again:
            assert again.read() == b"0123\0\0end"
        info = os.fstat(descriptor)
        assert (info.st_nlink, info.st_size, info.st_mode) == (0, 9, 0o100600)
        assert os.getxattr(descriptor, "user.note") == b"kept"
        assert [path.read_bytes() for path in here.iterdir()] == [b"other"]


def test_a_store_through_a_mapping_outlives_its_descriptor(here, shared_mount):
    (here / "a").write_bytes(bytes(2 * MIB + 10))
    with mapped_and_closed(here / "a", 2 * MIB + 10) as memory:
        memory[MIB - 3 : MIB + 3] = b"across"
        memory[2 * MIB + 7 :] = b"end"
    shared_mount.remount()
    assert (here / "a").read_bytes() == bytes(MIB - 3) + b"across" + bytes(MIB + 4) + b"end"


def test_mappings_and_descriptors_see_each_others_writes(here):
    with opened(here / "a") as descriptor:
        os.ftruncate(descriptor, 2 * PAGE)
        with mmap.mmap(descriptor, 0) as shared, mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE) as private:
            shared[:6] = b"stored"
            os.pwrite(descriptor, b"written", 10)
            private[PAGE : PAGE + 6] = b"secret"
            assert shared[:17] == os.pread(descriptor, 17, 0) == b"stored\0\0\0\0written"
    assert (here / "a").read_bytes() == b"stored\0\0\0\0written".ljust(2 * PAGE, b"\0")


def test_after_a_rollback_a_descriptor_appends_at_the_new_end_and_its_mapping_stores_in_place(mount):
    (mount / "shrunk").write_bytes(b"a" * PAGE)
    (mount / "grown").write_bytes(b"a" * 3 * PAGE)
    mount.run("savepoint")
    with contextlib.ExitStack() as stack:
        descriptors = [stack.enter_context(opened(mount / name, os.O_RDWR | os.O_APPEND)) for name in os.listdir(mount)]
        for descriptor in descriptors:
            os.ftruncate(descriptor, 2 * PAGE)
        mappings = [stack.enter_context(mmap.mmap(descriptor, PAGE)) for descriptor in descriptors]
        mount.run("rollback")
        for descriptor, memory in zip(descriptors, mappings, strict=True):
            memory[:] = b"m" * PAGE
            memory.flush()
            os.write(descriptor, b"z" * PAGE)
    for _ in ("before", "after"):
        pages = {path.name: path.read_bytes()[::PAGE] for path in mount.path.iterdir()}
        assert pages == {"shrunk": b"mz", "grown": b"maaz"}
        mount.remount()


def test_holes_take_no_space_and_data_does(here, shared_mount):
    path = here / "sparse"
    with opened(path) as descriptor:
        os.ftruncate(descriptor, 40 * MIB)
        assert space_taken(path) == 0
        for offset in (0, 5 * MIB - PAGE, 30 * MIB, 30 * MIB):
            os.pwrite(descriptor, b"x" * 2 * PAGE, offset)
        assert space_taken(path) == 6 * PAGE
    shared_mount.remount()
    assert space_taken(path) == 6 * PAGE
    with opened(path) as descriptor:
        os.pwrite(descriptor, b"y" * 2 * PAGE, PAGE)
    assert space_taken(path) == 7 * PAGE
    for size, pages in [(20 * MIB, 5), (5 * MIB, 4), (40 * MIB, 4), (PAGE + 1, 2), (0, 0), (MIB, 0)]:
        os.truncate(path, size)
        assert (size, space_taken(path)) == (size, pages * PAGE)


def test_space_can_be_asked_for_in_advance(here):
    with opened(here / "a") as descriptor:
        os.write(descriptor, b"start")
        os.posix_fallocate(descriptor, 0, 100_000)
    assert (here / "a").read_bytes() == b"start".ljust(100_000, b"\0")


def test_the_kernel_can_copy_and_seek_for_a_program(here):
    content = random.Random(0).randbytes(MIB + 5)
    (here / "a").write_bytes(content)
    with opened(here / "a") as source, opened(here / "b") as copy, opened(here / "c") as sent:
        while os.copy_file_range(source, copy, MIB):
            pass
        while os.sendfile(sent, source, os.lseek(sent, 0, os.SEEK_CUR), MIB):
            pass
        assert os.lseek(source, 7, os.SEEK_DATA) == 7
        assert os.lseek(source, 7, os.SEEK_HOLE) == len(content)
    assert (here / "b").read_bytes() == (here / "c").read_bytes() == content


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
def test_a_lock_keeps_other_processes_out(here, shared_mount, lock):
    def attempt():
        script = f"import fcntl; fcntl.{lock.__name__}(open('a', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        return shared_mount.machine.execute([sys.executable, "-ISc", script], cwd=here, status=None)

    with opened(here / "a") as descriptor:
        lock(descriptor, fcntl.LOCK_EX)
        assert "BlockingIOError" in attempt().stderr
    assert attempt().returncode == 0


def test_statfs_describes_the_disk_that_takes_the_writes(here, shared_mount):
    ours, disk = os.statvfs(here), os.statvfs(shared_mount.machine.home)
    assert ours.f_blocks * ours.f_frsize == pytest.approx(disk.f_blocks * disk.f_frsize, abs=PAGE)
    assert 0 < ours.f_bavail < ours.f_bfree < ours.f_blocks
    assert 0 < ours.f_favail <= ours.f_ffree < ours.f_files
    assert ours.f_namemax == os.pathconf(here, "PC_NAME_MAX") == 255
