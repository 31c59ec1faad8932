"""Notices that pgfs has been upgraded, and whether the new code can take over a running mount."""

import hashlib
import logging
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import trio

from pgfs.daemon import subprocesses
from pgfs.daemon.control import protocol
from pgfs.errors import PgfsError, UnavailableError
from pgfs.store.pg import migrations
from pgfs.vfs import recovery_log

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[2]
_LOOK_SECONDS, _RETRY_SECONDS, _ANSWER_SECONDS = 1, 15, 60

_in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)


class Release(msgspec.Struct):
    """Describes an installed pgfs. `mount_process --release` prints it."""

    files: str
    """A digest of the names, sizes and times of its source files."""
    recovery_format: int
    protocol: int
    migrations: int


def installed() -> Release:
    files = [*(file for directory in _directories() for file in directory.glob("*.py")), *migrations.available()]
    digest = hashlib.sha256(repr(_stamps([*sorted(files), Path(sys.executable)])).encode()).hexdigest()
    return Release(
        digest, recovery_format=recovery_log.FORMAT, protocol=protocol.VERSION, migrations=len(migrations.available())
    )


class Upgrades:
    def __init__(self, hand_over: Callable[[str, int | None], Awaitable[None]]) -> None:
        """`hand_over` is given the new pgfs's interpreter, and its number of migrations if that is higher."""
        self._hand_over = hand_over
        self._running: Release | None = None
        self._started = trio.Event()

    async def watch(self) -> None:
        """Polls the times of pgfs's directories, which change when an installer or git replaces a file.

        It looks in a thread, since pgfs may be installed inside this mount.
        """
        directories = await _in_thread(_directories)
        judged = last = await _in_thread(_stamps, directories)
        self._running = await _in_thread(installed)
        self._started.set()
        while True:
            await trio.sleep(_LOOK_SECONDS)
            earlier, last = last, await _in_thread(_stamps, directories)
            if last == earlier != judged:  # changed, and then unchanged for a second
                try:
                    await self.switch_to(sys.executable)
                except PgfsError as error:
                    log.warning("%s", error.cause)
                    if isinstance(error, UnavailableError):
                        await trio.sleep(_RETRY_SECONDS)
                        continue
                judged = last

    async def switch_to(self, python: str) -> None:
        """Hands the mount to that interpreter's pgfs, or raises.

        It returns only if this daemon is that pgfs already.
        """
        await self._started.wait()
        running = self._running
        assert running
        is_unchanged = python == sys.executable and await _in_thread(installed) == running
        if is_unchanged or (offered := await _release_of(python)) == running:
            return
        if offered.protocol < running.protocol or offered.migrations < running.migrations:
            raise PgfsError(f"The mount runs a newer pgfs than {python} has.", "use the newer one")
        if offered.recovery_format != running.recovery_format:
            raise PgfsError("The new pgfs cannot take over a running mount from this one.", protocol.AFTER_UPGRADE)
        await self._hand_over(python, offered.migrations if offered.migrations > running.migrations else None)


async def _release_of(python: str) -> Release:
    """Runs the new daemon's own entry point, so that code which cannot even be imported never gets the mount."""
    command, said = [python, *subprocesses.command("pgfs.daemon.mount_process", "--release")[1:]], "it did not answer"
    with trio.move_on_after(_ANSWER_SECONDS):
        try:
            done = await trio.run_process(
                command, stdin=subprocess.DEVNULL, capture_stdout=True, capture_stderr=True, check=False, cwd="/"
            )
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return msgspec.json.decode(done.stdout, type=Release)
        except OSError as error:
            said = error.strerror or said
        except msgspec.DecodeError:
            pass
    raise PgfsError(f"The mount goes on with the old pgfs, since the new one does not start: {said}.", "pgfs doctor")


def _directories() -> list[Path]:
    found = []
    for directory, below, _ in os.walk(_PACKAGE):
        below[:] = [name for name in below if name != "__pycache__"]
        found.append(Path(directory))
    return found


def _stamps(paths: list[Path]) -> list[tuple[str, int, int]]:
    found = []
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            found.append((str(path), status.st_size, status.st_mtime_ns))
    return found
