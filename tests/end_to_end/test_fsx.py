"""Random reads, writes, truncations and mapped stores on one file, against a copy in memory."""

import hashlib
import itertools
import mmap
import operator
import os
import random

import pytest

from pgfs.model.blocks import BLOCK_SIZE
from pgfs.store.content.batch_content import MAX_DEPTH, MAX_SLICES
from pgfs.store.content.slices import PACKED_BYTES
from tests.support.calls import opened
from tests.support.effort import LONG, SEED
from tests.support.trees import commit, timestamp

PAGE = mmap.PAGESIZE
SMALLEST_CACHES = {"PGFS_CACHE_MIB": "1", "PGFS_QUEUE_MIB": "1"}
MORE_BLOCKS_THAN_THE_CACHE = 24


class Exerciser:
    def __init__(self, descriptor, generator, content, written):
        self.descriptor, self.random, self.content = descriptor, generator, content
        self.written = written
        """1 for each byte that is not a hole."""

    def step(self):
        weights = {
            self.write: 10, self.read: 6, self.store: 4, self.load: 3, self.truncate: 3,
            self.sync: 2, self.forget_pages: 3,
        }  # fmt: skip
        self.random.choices(list(weights), list(weights.values()))[0]()
        assert os.fstat(self.descriptor).st_size == len(self.content)

    def write(self, start=None, length=None):
        start = self._position() if start is None else start
        data = self.random.randbytes(length or self._length())
        assert os.pwrite(self.descriptor, data, start) == len(data)
        self._resize_copy(max(len(self.content), start + len(data)))
        self.content[start : start + len(data)] = data
        self.written[start : start + len(data)] = b"\1" * len(data)

    def read(self):
        start, length = self._position(), self._length()
        assert_same(os.pread(self.descriptor, length, start), self.content[start : start + length], start)

    def store(self):
        start, end = self._stretch_inside()
        if start < end:
            first, data = start - start % PAGE, self.random.randbytes(end - start)
            with mmap.mmap(self.descriptor, end - first, offset=first) as memory:
                memory[start - first :] = data
            self.content[start:end] = data
            whole_pages = len(self.written[first : end + -end % PAGE])
            self.written[first : first + whole_pages] = b"\1" * whole_pages

    def load(self):
        start, end = self._stretch_inside()
        if start < end:
            first = start - start % PAGE
            with mmap.mmap(self.descriptor, end - first, offset=first, access=mmap.ACCESS_READ) as memory:
                assert_same(memory[:], self.content[first:end], first)

    def truncate(self):
        near_the_end = max(len(self.content) - self._length(), 0)
        self.resize(self.random.choices([0, self._position(), near_the_end], [1, 8, 12])[0])

    def resize(self, size):
        os.ftruncate(self.descriptor, size)
        self._resize_copy(size)

    def sync(self):
        os.fsync(self.descriptor)

    def forget_pages(self):
        """Or the kernel would answer most reads by itself."""
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def verify(self):
        self.forget_pages()
        assert_same(os.pread(self.descriptor, len(self.content) + 1, 0), self.content, 0)
        filled = self.written.count(1)
        assert os.fstat(self.descriptor).st_blocks * 512 == filled + -filled % PAGE

    def _resize_copy(self, size):
        for array in (self.content, self.written):
            array[size:] = bytes(max(size - len(array), 0))

    def _position(self):
        r = self.random
        edge = r.choice([r.randrange(4), r.randrange(MORE_BLOCKS_THAN_THE_CACHE + 1)]) * BLOCK_SIZE
        return max(edge + r.choice([0, 1, -1, -PAGE, r.randint(-9000, 9000), -r.randrange(BLOCK_SIZE)]), 0)

    def _length(self):
        return self.random.randint(1, self.random.choices([2, 100, 3 * PAGE, 200_000, 2_200_000], [3, 9, 9, 5, 1])[0])

    def _stretch_inside(self):
        start = self._position()
        return start, min(start + self._length(), len(self.content))


def assert_same(found, expected, offset):
    """pytest's own comparison takes minutes on megabytes."""
    if found != expected:
        common = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, found, expected)))
        pytest.fail(f"seed {SEED}: byte {offset + common} differs, of {len(found)} read and {len(expected)} expected")


def digests_in_sql(mount, refs):
    listed = ", ".join(f"'{ref}'" for ref in refs)
    digest = "encode(sha256(pgfs.read(:ws, '/file', ref)), 'hex')"
    return {row["ref"]: row["sum"] for row in mount.sql(f"select ref, {digest} sum from unnest(array[{listed}]) ref")}


@pytest.mark.timeout(300 * LONG)
def test_a_file_holds_what_was_done_to_it_also_after_remounts_and_in_sql(machine):
    mount, generator = machine.mount("fsx", env=SMALLEST_CACHES), random.Random(SEED)
    content, written = bytearray(), bytearray()
    for _ in range(2 * LONG):
        moments = {}
        with opened(mount / "file") as descriptor:
            exerciser = Exerciser(descriptor, generator, content, written)
            exerciser.write(len(content) % BLOCK_SIZE, (MORE_BLOCKS_THAN_THE_CACHE - 4) * BLOCK_SIZE)
            for number in range(1, 401):
                exerciser.step()
                if number % 200 == 0:
                    moments[timestamp()] = hashlib.sha256(content).hexdigest()
            exerciser.verify()
        mount.remount()
        assert digests_in_sql(mount, moments) == moments
    with opened(mount / "file") as descriptor:
        Exerciser(descriptor, generator, content, written).verify()
    mount.check()


@pytest.mark.timeout(300 * LONG)
def test_a_block_that_is_patched_over_and_over_stays_right_and_cheap_to_read(mount):
    generator, content, written, moments = random.Random(SEED), bytearray(), bytearray(), {}
    rounds, patches_per_round = 3 * (MAX_DEPTH + 1), MAX_SLICES // MAX_DEPTH
    for _ in range(LONG):
        with opened(mount / "file") as descriptor:
            exerciser = Exerciser(descriptor, generator, content, written)
            exerciser.write(BLOCK_SIZE // 2, BLOCK_SIZE)
            for number in range(rounds):
                for _ in range(patches_per_round):
                    exerciser.write(generator.randrange(BLOCK_SIZE - 300, 2 * BLOCK_SIZE), generator.randint(1, 300))
                    exerciser.write(generator.randrange(BLOCK_SIZE // 2, BLOCK_SIZE), generator.randint(1, 300))
                    if generator.randrange(200) == 0:
                        moments[timestamp()] = hashlib.sha256(content).hexdigest()
                if number % 7 == 0:
                    exerciser.resize(generator.randrange(BLOCK_SIZE + 1, 2 * BLOCK_SIZE))
                commit(mount)
        mount.remount()
        with opened(mount / "file") as descriptor:
            Exerciser(descriptor, generator, content, written).verify()
    moments["now"] = hashlib.sha256(content).hexdigest()
    assert digests_in_sql(mount, moments) == moments

    (rows,) = mount.sql(f"""
        select max(depth) deepest, max(octet_length(slices)) / {PACKED_BYTES} most_slices
        from pgfs_data.block_version where workspace = (pgfs_data.find_branch(:ws)).workspace and block = 0
    """)
    assert rows["deepest"] == MAX_DEPTH
    assert rows["most_slices"] < 2 * MAX_SLICES < rounds * patches_per_round
