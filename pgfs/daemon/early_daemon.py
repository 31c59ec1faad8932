"""Starts a mount's first daemon before its settings are known, since its imports are most of a mount's time.

The `pgfs` program calls this before it imports anything else. So keep this module and what it imports light. A daemon
that gets no settings ends with the process that started it.
"""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from contextvars import ContextVar

from pgfs.daemon import subprocesses

_waiting: ContextVar[tuple["subprocess.Popen[bytes]", int] | None] = ContextVar("waiting", default=None)
"""The process and its hash seed."""


def new_seed() -> int:
    return int.from_bytes(os.urandom(4)) or 1


def command(path: str) -> list[str]:
    return subprocesses.command("pgfs.daemon.mount_process", path)


def environment(hash_seed: int) -> dict[str, str]:
    return subprocesses.environment() | {"PYTHONHASHSEED": str(hash_seed)}


def start(path: str) -> None:
    """Does nothing if a daemon is waiting already. The path is only shown by `ps`."""
    if not _waiting.get():
        seed = new_seed()
        process = subprocess.Popen(
            command(path), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
            cwd="/", env=environment(seed), start_new_session=True,
        )  # fmt: skip
        _waiting.set((process, seed))


def take(path: str) -> tuple["subprocess.Popen[bytes]", int]:
    """The waiting daemon, or else a new one, with its hash seed."""
    start(path)
    waiting = _waiting.get()
    assert waiting
    _waiting.set(None)
    return waiting


def discard() -> None:
    if waiting := _waiting.get():
        _waiting.set(None)
        with waiting[0] as unused:
            unused.kill()


@contextlib.contextmanager
def started(path: str | os.PathLike[str]) -> Iterator[None]:
    """Use it around code that will probably mount the path."""
    start(os.fspath(path))
    try:
        yield
    finally:
        discard()
