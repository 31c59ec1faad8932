"""The daemon's end of holder_process. It starts another holder if that one dies."""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable

import msgspec
import trio

from pgfs.daemon.launch import MountSettings, order_for
from pgfs.daemon.takeover import holder_process

log = logging.getLogger(__name__)

_LEAVING_SECONDS, _RESTART_SECONDS = 5, 0.5


class Inheritance(msgspec.Struct):
    """From the holder that started this daemon."""

    link: int
    descriptors: dict[str, int]
    death: str | None
    """How the last daemon ended. None for the first, and after an upgrade."""


class HolderClient:
    def __init__(self, settings: MountSettings, inheritance: Inheritance | None) -> None:
        self._settings, self._inheritance = settings, inheritance
        self._link = socket.socket(fileno=inheritance.link) if inheritance else None
        self._kept = dict(inheritance.descriptors) if inheritance else {}
        self.inherited = dict(self._kept)
        """They stay open until they are dropped or replaced."""
        self._process: subprocess.Popen[bytes] | None = None
        self._watching = trio.CancelScope()
        if "lifeline" not in self._kept:
            for name, end in zip(("lifeline", "lifeline's end"), os.pipe(), strict=True):
                self.keep(name, end)
                os.close(end)
        self.lifeline = os.dup(self._kept["lifeline"])
        """It reaches its end when neither a daemon nor a holder is left."""

    def keep(self, name: str, descriptor: int) -> None:
        """A copy of it goes to the next daemon."""
        copy = os.dup(descriptor)
        self._say(f"keep {name}", copy)
        self._close(name)
        self._kept[name] = copy

    def drop(self, name: str) -> None:
        self._say(f"drop {name}")
        self._close(name)

    def note_serving(self) -> None:
        """From here on, the mount outlives this process. After an upgrade, the holder runs the new code too."""
        is_upgraded = self._inheritance and self._inheritance.descriptors and self._inheritance.death is None
        if not self._link or (is_upgraded and not self._settings.is_foreground):
            self._replace()
        self._say("serving")

    def note_steady(self) -> None:
        """It has answered what was waiting, so a crash from here on is not a failed start."""
        self._say("steady")

    def hand_over(self, python: str) -> None:
        """When this process ends, the holder starts the next with that interpreter."""
        self._say(f"upgrade {python}")

    async def watch(self, on_orphaned: Callable[[], object]) -> None:
        """Call after note_serving(). In the foreground the holder is the command, whose end calls `on_orphaned`."""
        with self._watching:
            while True:
                if self._link:
                    await trio.lowlevel.wait_readable(self._link)
                    if self._settings.is_foreground:
                        on_orphaned()
                        return
                    log.warning("the mount's holder has died")
                await trio.sleep(_RESTART_SECONDS)
                self._replace()

    def dismiss(self, reason: str = "") -> None:
        """Returns when the holder has closed its copies. `reason` is for a mount that cannot go on."""
        self._watching.cancel()
        self._say(f"leave {reason}")
        if link := self._link:
            with link, contextlib.suppress(OSError):
                link.settimeout(_LEAVING_SECONDS)
                link.recv(1)
        self._link = None
        for name in list(self._kept):
            self._close(name)

    def _replace(self) -> None:
        try:
            link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs:
                arguments = map(str, (self._settings.record.path, theirs.fileno(), os.getpid()))
                process = subprocess.Popen(
                    [sys.executable, "-I", "-S", holder_process.__file__, *arguments],
                    stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=[theirs.fileno()],
                    cwd="/", start_new_session=True,
                )  # fmt: skip
        except OSError as error:
            log.error("the mount would not outlive this daemon, since its holder did not start: %s", error.strerror)
            return
        self._say("leave")
        earlier, self._link, self._process = self._link, link, process
        self._say(f"order {json.dumps(order_for(self._settings))}")
        for name, descriptor in self._kept.items():
            self._say(f"keep {name}", descriptor)
        if earlier:
            earlier.close()

    def _say(self, message: str, *descriptors: int) -> None:
        if self._link:
            with contextlib.suppress(ConnectionError):  # watch() gives everything to the next
                socket.send_fds(self._link, [os.fsencode(message)], descriptors)

    def _close(self, name: str) -> None:
        self.inherited.pop(name, None)
        if name in self._kept:
            os.close(self._kept.pop(name))
