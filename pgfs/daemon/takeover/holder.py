"""The daemon's end of its socket to holder_process. It starts another holder if the holder dies."""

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
    """What a holder passes to the daemon that it starts."""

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
        """The descriptors that the last daemon left, by name. Each stays open until it is dropped or replaced."""
        self._process: subprocess.Popen[bytes] | None = None
        self._spare: tuple[socket.socket, subprocess.Popen[bytes]] | None = None
        self._watching = trio.CancelScope()
        if "lifeline" not in self._kept:
            for name, end in zip(("lifeline", "lifeline's end"), os.pipe(), strict=True):
                self.keep(name, end)
                os.close(end)
        self.lifeline = os.dup(self._kept["lifeline"])
        """The reading end of a pipe that closes when neither a daemon nor a holder is left."""

    def keep(self, name: str, descriptor: int) -> None:
        """Gives the holder a copy of the descriptor, for the next daemon."""
        copy = os.dup(descriptor)
        self._say(f"keep {name}", copy)
        self._close(name)
        self._kept[name] = copy

    def drop(self, name: str) -> None:
        self._say(f"drop {name}")
        self._close(name)

    def start_ahead(self) -> None:
        """Starts the process that note_serving() will need, while another processor is idle."""
        if not self._link:
            with contextlib.suppress(OSError):
                self._spare = self._start()

    def note_serving(self) -> None:
        """From here on, the mount outlives this process.

        After an upgrade, this also replaces the holder with a new one.
        """
        is_upgraded = self._inheritance and self._inheritance.descriptors and self._inheritance.death is None
        if not self._link or (is_upgraded and not self._settings.is_foreground):
            self._replace()
        self._say("serving")

    def note_steady(self) -> None:
        """The daemon has answered the requests that were waiting, so a crash no longer counts as a failed start."""
        self._say("steady")

    def hand_over(self, python: str) -> None:
        """When this process ends, the holder starts the next with that interpreter."""
        self._say(f"upgrade {python}")

    async def watch(self, on_orphaned: Callable[[], object]) -> None:
        """Replaces a holder that dies. Call after note_serving().

        With --foreground the holder is the user's command, so its death calls `on_orphaned` instead.
        """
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
        """Ends the holder, and waits until it has closed its copies. Give a `reason` if the mount has failed."""
        self._watching.cancel()
        self._say(f"leave {reason}")
        if link := self._link:
            with link, contextlib.suppress(OSError):
                link.settimeout(_LEAVING_SECONDS)
                link.recv(1)
        self._link = None
        for name in list(self._kept):
            self._close(name)

    def _start(self) -> tuple[socket.socket, "subprocess.Popen[bytes]"]:
        link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            arguments = map(str, (self._settings.record.path, theirs.fileno(), os.getpid()))
            return link, subprocess.Popen(
                [sys.executable, "-I", "-S", holder_process.__file__, *arguments],
                stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=[theirs.fileno()],
                cwd="/", start_new_session=True,
            )  # fmt: skip

    def _replace(self) -> None:
        try:
            (link, process), self._spare = self._spare or self._start(), None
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
            with contextlib.suppress(ConnectionError):  # watch() starts another holder, and sends it every descriptor
                socket.send_fds(self._link, [os.fsencode(message)], descriptors)

    def _close(self, name: str) -> None:
        self.inherited.pop(name, None)
        if name in self._kept:
            os.close(self._kept.pop(name))
