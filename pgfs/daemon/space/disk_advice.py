"""Advice on what to free when the disk is nearly full.

A warning must not wait for the database, so a separate process works out the advice and leaves it in PGFS_HOME.
"""

import contextlib
import math
import os
import time

import msgspec

from pgfs.model.disk_usage import Advice
from pgfs.store.locks import is_locked, try_lock
from pgfs.store.private_server.disk_space import HomeDisk
from pgfs.util.decoding import UNREADABLE

_IDLE_PER_BUSY = 10


def latest(disk: HomeDisk) -> Advice | None:
    """The stored advice, unless the database has since shrunk or doubled.

    While the database only grows, following old advice frees at least as much as it says.
    """
    try:
        advice = msgspec.json.decode(disk.advice.read_bytes(), type=Advice)
    except (OSError, *UNREADABLE):
        return None
    return advice if 0.9 * advice.database <= disk.database_bytes() <= 2 * advice.database else None


def refresh(disk: HomeDisk, max_age: float = math.inf) -> bool:
    """Starts the process if the advice is old, or the database has grown by a tenth. Returns whether it did."""
    with contextlib.suppress(OSError):
        if max_age and (advice := latest(disk)) and disk.database_bytes() <= 1.1 * advice.database:
            age = abs(time.time() - disk.advice.stat().st_mtime)
            if age < max(max_age, _IDLE_PER_BUSY * advice.seconds):
                return False
        from pgfs.store.private_server.server import PrivateServer

        if PrivateServer().is_ready() and (lock := try_lock(disk.advice.with_suffix(".lock"))) is not None:
            _start(lock)
            return True
    return False


def wait(disk: HomeDisk, deadline: float) -> None:
    while is_locked(disk.advice.with_suffix(".lock")) and time.monotonic() < deadline:
        time.sleep(0.02)


def _start(lock: int) -> None:
    """The process inherits the lock and holds it until it ends. It may outlive this one."""
    import subprocess  # every command needs this module, and few need these
    import threading

    from pgfs.daemon import subprocesses

    try:
        process = subprocess.Popen(
            subprocesses.command("pgfs.jobs.disk_advice_process"),
            stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
            pass_fds=(lock,), cwd="/", env=subprocesses.environment(), start_new_session=True,
        )  # fmt: skip
    finally:
        os.close(lock)
    threading.Thread(target=process.wait, daemon=True).start()
