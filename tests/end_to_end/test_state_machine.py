"""The same calls on a mount and on a plain directory, among savepoints, rollbacks, remounts and reads of the past."""

import errno
import itertools
import mmap
import os
import random
import shutil
import stat
import subprocess
import sys
import uuid
from dataclasses import dataclass

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run

from pgfs.api.mounts import mounting
from pgfs.model.blocks import BLOCK_SIZE
from tests.support.effort import LONG, SEED
from tests.support.handles import Workspace
from tests.support.random_operations import EXCHANGE, NAMES, NOREPLACE, renameat2
from tests.support.trees import commit, returning, snapshot, timestamp

LONG_AGO = 10**18
"""Times that were set lie before it, and times from the clock after it."""

picks = st.integers(0, 999)
names = st.sampled_from(NAMES)
positions = st.sampled_from([0, 1, 100, 4095, 4096, 70_000, BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 5, 2 * BLOCK_SIZE])
contents = st.builds(lambda seed, length: random.Random(seed).randbytes(length), picks, st.sampled_from([80, 1, 9000]))
OPEN_FLAGS = [os.O_RDWR, os.O_RDWR | os.O_TRUNC, os.O_RDWR | os.O_APPEND, os.O_RDWR | os.O_EXCL]


@dataclass
class Held:
    """One file, open on both sides."""

    ours: int
    plain: int
    flags: int
    inode: int

    def close(self):
        os.close(self.ours)
        os.close(self.plain)


@dataclass
class Moment:
    ref: str
    tree: dict
    copy: str
    """Of the plain directory."""
    inodes: set


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def whole(descriptor):
    return os.pread(descriptor, 4 * BLOCK_SIZE, 0)


def copy_tree(source, destination):
    subprocess.run(["cp", "-a", source, destination], check=True, timeout=60)


def comparable(root):
    tree = snapshot(root, exact=False)
    for name, entry in tree.items():
        entry["mtime"] = min(os.lstat(f"{root}{name}").st_mtime_ns, LONG_AGO)
    return tree


class MountAndDisk(RuleBasedStateMachine):
    def __init__(self, machine):
        super().__init__()
        self.machine, self.name = machine, f"test-{uuid.uuid4().hex[:12]}"
        self.scratch = machine.scratch / self.name
        self.ours, self.plain = self.scratch / "mount", self.scratch / "plain"
        self.plain.mkdir(parents=True)
        self.held, self.moments, self.numbers = [], [], itertools.count()
        self.mounts_left = 2  # mounting is by far the slowest step
        self.inodes = set()
        """Those that were opened in the history that is in effect, whether they still have a name or not."""
        self._mount()

    @initialize()
    def start_with_a_small_tree(self):
        for root in (self.ours, self.plain):
            (root / "d").mkdir()
            (root / "d/a").write_bytes(b"small")
            (root / "b").write_bytes(b"large" * 300_000)
        self.hold(0, os.O_RDWR)
        self.remember(by_name=True)
        self.write(0, BLOCK_SIZE - 1, b"changed")

    def teardown(self):
        try:
            if self.moments and not sys.exception():
                # Hypothesis turns rules off at random, and no run should go without a rollback and its undoing.
                for pick in (0, -1):
                    self.roll_back(pick)
                    self.both_sides_look_the_same()
                assert self.workspace.history().check().problems == []
        finally:
            self._close_all()
            self._unmount()
            shutil.rmtree(self.scratch)

    @invariant()
    def both_sides_look_the_same(self):
        assert comparable(self.ours) == comparable(self.plain)
        for held in self.held:
            self._on_both_descriptors(held, lambda fd: (os.fstat(fd).st_nlink, os.fstat(fd).st_size, hash(whole(fd))))

    @rule(parent=picks, name=names, kind=st.sampled_from(["directory", "file", "symlink", "fifo"]))
    def make(self, parent, name, kind):
        calls = {"directory": os.mkdir, "file": os.mknod, "fifo": os.mkfifo}
        self._on_both(calls.get(kind, lambda path: os.symlink("/nowhere/at/all", path)), self._fresh(parent, name))

    @rule(pick=picks, call=st.sampled_from([os.unlink, os.rmdir]))
    def remove(self, pick, call):
        self._on_both(call, self._existing(pick))

    @rule(pick=picks)
    def remove_all_beneath(self, pick):
        self._on_both(shutil.rmtree, self._existing(pick, stat.S_ISDIR))

    @rule(pick=picks, parent=picks, name=names)
    def link(self, pick, parent, name):
        self._on_both(
            lambda a, b: os.link(a, b, follow_symlinks=False), self._existing(pick), self._fresh(parent, name)
        )

    @rule(pick=picks, parent=picks, name=names, flags=st.sampled_from([0, NOREPLACE]))
    def move(self, pick, parent, name, flags):
        self._on_both(lambda a, b: renameat2(a, b, flags), self._existing(pick), self._fresh(parent, name))

    @rule(pick=picks, other=picks, flags=st.sampled_from([0, EXCHANGE]))
    def replace(self, pick, other, flags):
        self._on_both(lambda a, b: renameat2(a, b, flags), self._existing(pick), self._existing(other))

    @rule(pick=picks, mode=st.sampled_from([0o700, 0o755, 0o2750, 0o1777]))
    def chmod(self, pick, mode):
        self._on_both(lambda path: os.chmod(path, mode), self._existing(pick))

    @rule(pick=picks, time=st.integers(0, LONG_AGO))
    def utime(self, pick, time):
        self._on_both(lambda path: os.utime(path, ns=(time, time), follow_symlinks=False), self._existing(pick))

    @rule(pick=picks, name=names, value=st.none() | st.binary(max_size=20))
    def xattr(self, pick, name, value):
        def change(path):
            return os.removexattr(path, f"user.{name}") if value is None else os.setxattr(path, f"user.{name}", value)

        self._on_both(change, self._existing(pick))

    @rule(pick=picks, data=contents)
    def overwrite(self, pick, data):
        self._on_both(lambda path: path.write_bytes(data), self._existing(pick, stat.S_ISREG))

    @precondition(lambda self: len(self.held) < 4)
    @rule(pick=picks, flags=st.sampled_from(OPEN_FLAGS))
    def hold(self, pick, flags):
        path = self._existing(pick, stat.S_ISREG) if not flags & os.O_EXCL else f"new-{next(self.numbers)}"
        ours, plain = (os.open(root / path, flags | os.O_CREAT, 0o644) for root in (self.ours, self.plain))
        self.held.append(Held(ours, plain, flags & ~(os.O_TRUNC | os.O_EXCL), os.fstat(ours).st_ino))
        self.inodes.add(self.held[-1].inode)

    @precondition(lambda self: self.held)
    @rule(pick=picks)
    def close(self, pick):
        self.held.pop(pick % len(self.held)).close()

    @precondition(lambda self: self.held)
    @rule(pick=picks, position=positions, data=contents)
    def write(self, pick, position, data):
        self._change_held(pick, lambda descriptor: os.pwrite(descriptor, data, position))

    @precondition(lambda self: self.held)
    @rule(pick=picks, size=positions)
    def truncate(self, pick, size):
        self._change_held(pick, lambda descriptor: os.ftruncate(descriptor, size))

    @precondition(lambda self: self.held)
    @rule(pick=picks, position=positions, data=contents)
    def store(self, pick, position, data):
        def through_a_mapping(descriptor):
            if size := os.fstat(descriptor).st_size:
                with mmap.mmap(descriptor, size) as memory:
                    memory.seek(position % size)
                    memory.write(data[: size - position % size])

        self._change_held(pick, through_a_mapping)

    @rule()
    def commit_and_forget_pages(self):
        commit(self.ours)
        for held in self.held:
            os.posix_fadvise(held.ours, 0, 0, os.POSIX_FADV_DONTNEED)

    @rule(by_name=st.booleans())
    def remember(self, by_name):
        number = next(self.numbers)
        ref = self.workspace.savepoint(f"point-{number}").name if by_name else timestamp()
        tree, copy = snapshot(self.ours), self.scratch / f"copy-{number}"
        copy_tree(self.plain, copy)
        self.inodes |= {entry["inode"] for entry in tree.values()}
        self.moments.append(Moment(ref, tree, copy, self.inodes.copy()))

    @rule(pick=picks)
    def roll_back(self, pick):
        moment = self.moments[pick % len(self.moments)]
        paths = {entry["inode"]: name for name, entry in moment.tree.items()}
        # An appender would go on in whichever file takes its path, as no disk does. The tests of log files cover that.
        for held in [each for each in self.held if each.flags & os.O_APPEND and each.inode not in paths]:
            self.close(self.held.index(held))
        self.remember(by_name=False)
        with returning(self.ours, moment.tree):
            self.workspace.rollback(moment.ref)
        shutil.rmtree(self.plain)
        copy_tree(moment.copy, self.plain)
        for name in moment.tree:
            shown = os.lstat(f"{self.ours}{name}")
            os.utime(f"{self.plain}{name}", ns=(shown.st_atime_ns, shown.st_mtime_ns), follow_symlinks=False)
        self.inodes = moment.inodes.copy()
        for held in self.held.copy():
            # A file that the rollback took away stays as it was, like an unlinked one.
            if held.inode in paths:
                os.close(held.plain)
                held.plain = os.open(f"{self.plain}{paths[held.inode]}", held.flags)
            elif held.inode in moment.inodes:
                self._adopt(held)

    @rule(pick=picks)
    def read_the_past(self, pick):
        moment, history = self.moments[pick % len(self.moments)], self.workspace.history()
        for name, entry in moment.tree.items():
            spelled, copied = f"{self.ours}{name}", f"{moment.copy}{name}"
            if "content" in entry:
                with open(copied, "rb") as file:
                    assert hash(b"".join(history.cat(moment.ref, spelled))) == hash(file.read()), name
            elif os.path.isdir(copied):
                assert len(history.ls(moment.ref, spelled)) == len(os.listdir(copied)), name

    @precondition(lambda self: self.mounts_left)
    @rule(pick=picks, of_the_past=st.booleans())
    def mount_again(self, pick, of_the_past):
        self.mounts_left -= 1
        if of_the_past:
            moment, past = self.moments[pick % len(self.moments)], self.scratch / "past"
            self.machine.daemons.append(mounting.mount(past, self.name, at=moment.ref).pid)
            try:
                assert snapshot(past) == moment.tree
            finally:
                mounting.unmount(past)
        else:
            self._close_all()
            before = snapshot(self.ours)
            self._unmount()
            self._mount()
            assert snapshot(self.ours) == before

    def _adopt(self, held):
        """The file had no name at that moment, so no copy of it was made."""
        os.ftruncate(held.plain, 0)
        os.pwrite(held.plain, whole(held.ours), 0)

    def _mount(self):
        self.machine.daemons.append(mounting.mount(self.ours, self.name).pid)
        self.workspace = Workspace.open(self.ours)

    def _unmount(self):
        with self.workspace:
            mounting.unmount(self.ours)

    def _close_all(self):
        while self.held:
            self.held.pop().close()

    def _paths(self, is_wanted):
        found = (path for path in self.plain.rglob("*") if is_wanted(path.lstat().st_mode))
        return sorted(str(path.relative_to(self.plain)) for path in found)

    def _existing(self, pick, is_wanted=bool):
        paths = self._paths(is_wanted) or ["spare"]
        return paths[pick % len(paths)]

    def _fresh(self, parent, name):
        directories = [".", *self._paths(stat.S_ISDIR)]
        return f"{directories[parent % len(directories)]}/{name}"

    def _on_both(self, call, *paths):
        ours, plain = (outcome(call, *(root / path for path in paths)) for root in (self.ours, self.plain))
        assert ours == plain

    def _on_both_descriptors(self, held, call):
        assert outcome(call, held.ours) == outcome(call, held.plain)

    def _change_held(self, pick, call):
        held = self.held[pick % len(self.held)]
        self.inodes.add(held.inode)
        self._on_both_descriptors(held, call)


@pytest.mark.timeout(900 * LONG)
@pytest.mark.usefixtures("api")
def test_a_mount_behaves_like_a_directory_that_is_copied_and_put_back(machine):
    settings = hypothesis.settings(
        max_examples=60 * LONG,
        stateful_step_count=60,
        deadline=None,
        database=None,
        # Each try mounts, so shrinking takes minutes.
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * ("PGFS_TEST_SHRINK" in os.environ)],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run(hypothesis.seed(SEED)(lambda: MountAndDisk(machine)), settings=settings)
