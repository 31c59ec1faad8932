"""A reader or a writer for bench.rollbacks. All use the same few names, so that they keep meeting."""

import contextlib
import errno
import mmap
import os
import random
import stat
import sys
import time
from typing import NamedTuple

from bench.working import serve

NAMES = "abcde"
_LARGEST_FILE = 40_000
# What programs that race each other get on any filesystem.
_RACES = {errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENOTEMPTY, errno.EINVAL, errno.ELOOP}
_OPEN = os.O_NOFOLLOW


class Error(NamedTuple):
    number: int
    text: str
    started: float
    ended: float
    held_inode: int | None = None


class Worker:
    def __init__(self, root, role, seed):
        self.root, self.random = root, random.Random(seed)
        self.writes = role == "writer"
        self.held, self.mapped = [], []
        self.in_use = None
        self.noise = os.open("/dev/urandom", os.O_RDONLY)
        self.sink = os.memfd_create("sink")
        self.calls, self.errors = 0, []
        self.actions = [self.stat, self.stat, self.list, self.read, self.hold, self.use_held, self.map, self.use_map]
        if self.writes:
            self.actions += [self.write] * 4 + [self.append, self.truncate, self.mkdir, self.rename, self.rename]
            self.actions += [self.remove, self.remove, self.link, self.symlink, self.chmod, self.use_held]

    def step(self):
        action, started, self.in_use = self.random.choice(self.actions), time.monotonic(), None
        try:
            action()
            self.calls += 1
        except OSError as error:
            if error.errno not in _RACES:
                text = f"{action.__name__}: {error}"
                self.errors.append(Error(error.errno, text, started, time.monotonic(), self.in_use))
        return 0

    def report(self):
        """Dirty pages are the one thing that the kernel may rightly have and the database not."""
        for mapping in self.mapped if self.writes else ():
            try:
                mapping.flush()
            except OSError as error:
                self.errors.append(Error(error.errno, f"msync: {error}", 0, 0))
        report, self.calls, self.errors = [self.calls, self.errors], 0, []
        return report

    def path(self, deeper=0.6):
        path = f"{self.root}/{self.random.choice(NAMES)}"
        for _ in range(2):
            if self.random.random() < deeper and os.path.isdir(path):
                path += f"/{self.random.choice(NAMES)}"
        return path

    @contextlib.contextmanager
    def opened(self, flags):
        descriptor = os.open(self.path(0.9), flags | _OPEN, 0o644)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def data(self):
        return self.random.randbytes(self.random.choice([10, 100, 4096, 9000]))

    def stat(self):
        os.lstat(self.path())

    def list(self):
        os.listdir(os.path.dirname(self.path(0.9)))

    def read(self):
        with self.opened(os.O_RDONLY) as descriptor:
            os.read(descriptor, 2 * _LARGEST_FILE)

    def hold(self):
        flags = self.random.choice([os.O_RDWR, os.O_RDWR | os.O_APPEND]) if self.writes else os.O_RDONLY
        descriptor = os.open(self.path(), flags | _OPEN)
        self.held.append((descriptor, os.fstat(descriptor).st_ino))
        if len(self.held) > 4:
            os.close(self.held.pop(0)[0])

    def use_held(self):
        if self.held:
            descriptor, self.in_use = self.random.choice(self.held)
            info = os.fstat(descriptor)
            if stat.S_ISDIR(info.st_mode):
                os.listdir(descriptor)
                os.lstat(self.random.choice(NAMES), dir_fd=descriptor)
            elif self.writes and info.st_size < _LARGEST_FILE:
                os.pwrite(descriptor, self.data(), self.random.randrange(info.st_size + 1))
            else:
                os.pread(descriptor, 2 * _LARGEST_FILE, 0)

    def map(self):
        access = mmap.ACCESS_WRITE if self.writes else mmap.ACCESS_READ
        with self.opened(os.O_RDWR if self.writes else os.O_RDONLY) as descriptor, contextlib.suppress(ValueError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                self.mapped.append(mmap.mmap(descriptor, 0, access=access))
        if len(self.mapped) > 2:
            self.mapped.pop(0).close()

    def use_map(self):
        """Through system calls, for which a page beyond the end of the file is EFAULT and not SIGBUS."""
        if self.mapped:
            mapping = self.random.choice(self.mapped)
            start = self.random.randrange(len(mapping))
            try:
                with memoryview(mapping) as whole, whole[start : start + 50] as part:
                    os.readv(self.noise, [part]) if self.writes else os.pwrite(self.sink, part, 0)
            except OSError as error:
                if error.errno != errno.EFAULT:
                    raise

    def write(self):
        with self.opened(os.O_WRONLY | os.O_CREAT | self.random.choice([0, os.O_TRUNC])) as descriptor:
            os.pwrite(descriptor, self.data(), self.random.choice([0, self.random.randrange(20_000)]))

    def append(self):
        with self.opened(os.O_WRONLY | os.O_APPEND) as descriptor:
            os.write(descriptor, self.data())

    def truncate(self):
        with self.opened(os.O_WRONLY) as descriptor:
            os.ftruncate(descriptor, self.random.randrange(20_000))

    def mkdir(self):
        os.mkdir(self.path(0.3))

    def rename(self):
        os.rename(self.path(), self.path())

    def remove(self):
        path = self.path(0.9)
        os.rmdir(path) if os.path.isdir(path) else os.unlink(path)

    def link(self):
        with contextlib.suppress(PermissionError):  # a directory, or a file that has just lost its last name
            os.link(self.path(), self.path(), follow_symlinks=False)

    def symlink(self):
        os.symlink(f"nowhere-{self.random.randrange(1000)}", self.path())

    def chmod(self):
        os.chmod(self.path(), self.random.choice([0o700, 0o750, 0o755]))


if __name__ == "__main__":
    worker = Worker(*sys.argv[1:])
    serve(worker.step, worker.report)
