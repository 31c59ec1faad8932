"""A writer for bench.faults. It reports each call that it made, and what it was told."""

import contextlib
import errno
import os
import random
import sys
import time
from typing import NamedTuple

from bench.working import serve

_SLOTS = 4
_RECORD_BYTES = 64  # divides a page, so that the kernel never splits an append
_DISCONNECTED_SECONDS = 60


class Call(NamedTuple):
    kind: str
    """As the log has it, or fsync."""
    path: str
    data: tuple[str, int] | None
    """For a write, the arguments of payload()."""
    started: float
    ended: float
    error: int


def payload(seed, length):
    return random.Random(seed).randbytes(length)


def was_refused(call):
    """A rollback took its file away, or the disk is full. After any other error, the call may have happened."""
    return call.error in (errno.ENOENT, errno.ESTALE, errno.ENOSPC)


class Writer:
    def __init__(self, root, name, seed):
        self.root, self.name, self.random = root, name, random.Random(seed)
        self.number = 0
        self.calls = []

    def step(self):
        self.number += 1
        try:
            self.append()
            self.save()
            if self.random.random() < 0.3:
                self.delete()
            if self.random.random() < 0.05:
                with self.opened("/", os.O_RDONLY) as descriptor:
                    self.call("fsync", "/", lambda: os.fsync(descriptor))
        except OSError:
            if not was_refused(self.calls[-1]):
                return _DISCONNECTED_SECONDS
            if self.calls[-1].error == errno.ENOSPC:
                with contextlib.suppress(OSError):
                    self.delete()
        return self.random.uniform(0, 0.01)

    def report(self):
        calls, self.calls = self.calls, []
        return [call for call in calls if call.kind != "open" or call.error]

    def append(self):
        with self.opened(f"/{self.name}/journal", os.O_WRONLY | os.O_APPEND) as descriptor:
            self.write(descriptor, f"/{self.name}/journal", _RECORD_BYTES)

    def save(self):
        draft, slot = f"/{self.name}/draft-{self.number}", self.slot()
        with self.opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            self.write(descriptor, draft, self.random.choice([1, 300, 300, 5000, 100_000]))
        self.call("rename", draft, lambda: os.rename(self.root + draft, self.root + slot))

    def delete(self):
        slot = self.slot()
        self.call("unlink", slot, lambda: os.unlink(self.root + slot))

    def slot(self):
        return f"/{self.name}/slot-{self.random.randrange(_SLOTS)}"

    def write(self, descriptor, path, length):
        data = (f"{path} {self.number}", length)
        self.call("write", path, lambda: os.write(descriptor, payload(*data)), data)

    @contextlib.contextmanager
    def opened(self, path, flags):
        descriptor = self.call(
            "create" if flags & os.O_CREAT else "open", path, lambda: os.open(self.root + path, flags)
        )
        try:
            yield descriptor
        finally:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def call(self, kind, path, action, data=None):
        started, number = time.monotonic(), 0
        try:
            return action()
        except OSError as error:
            number = error.errno
            raise
        finally:
            self.calls.append(Call(kind, path, data, started, time.monotonic(), number))


if __name__ == "__main__":
    writer = Writer(*sys.argv[1:])
    serve(writer.step, writer.report)
