"""Keeps a mount's descriptors open, so that the mount outlives its daemon, and starts the next daemon with them.

It runs as a script, and imports nothing of pgfs. Its arguments are the mount point, which is only there for `ps`, a
socket to the daemon, and the daemon's pid. Each message on the socket is a verb and a text, and `keep` comes with a
descriptor. When the socket closes, the daemon has died.
"""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

_MOST_FAILED_STARTS = 10
_MOST_CRASHES, _CRASH_SECONDS = 5, 60
_START_SECONDS = 60
_MESSAGE_BYTES = 1 << 17
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class DescriptorHolder:
    def __init__(self, order: dict[str, Any]) -> None:
        """`order` has the daemon's `command`, `environment` and `settings`.

        Its `ending` is a file for why the mount ended.
        """
        self._order = order
        self._kept: dict[str, int] = {}
        self._child: subprocess.Popen[bytes] | None = None
        self._deadline = math.inf
        self._failed_starts, self._crashes = 0, list[float]()
        self._is_ending = False

    def adopt(self, link: socket.socket, pid: int) -> None:
        """For a daemon that is running already, in place of start()."""
        self._link, self._pid = link, pid

    def start(self, stdout: int = 2, death: str | None = None) -> None:
        self._link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        inheritance = {"link": theirs.fileno(), "descriptors": self._kept, "death": death}
        with theirs:
            self._child = subprocess.Popen(
                [*self._order["command"], json.dumps(inheritance)], stdin=subprocess.PIPE, stdout=stdout,
                pass_fds=[theirs.fileno(), *self._kept.values()], cwd="/", env=self._order["environment"],
                start_new_session=True,
            )  # fmt: skip
        self._pid = self._child.pid
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError), self._child.stdin as stdin:
            stdin.write(self._order["settings"].encode())

    def run(self, ready: Callable[[], None] = lambda: None) -> str | None:
        """Returns when the mount has ended: with None if it was unmounted, and otherwise with the reason."""
        for number in _SIGNALS:
            signal.signal(number, self._pass_on)
        try:
            ready()
            if (reason := self._hold()) and self._order:  # without an order, the daemon had not mounted
                with contextlib.suppress(OSError), open(self._order["ending"], "wb") as file:
                    file.write(os.fsencode(reason))
            return reason
        finally:
            while self._kept:
                os.close(self._kept.popitem()[1])
            self._link.close()

    def await_daemon(self) -> None:
        """The daemon may still be committing when run() returns."""
        if self._child:
            self._child.wait()

    def _hold(self) -> str | None:
        while True:
            verb, text = self._listen()
            if verb == "leave":
                return text or None
            if verb == "upgrade":
                self._order["command"][0] = text
                self._listen()
            death = self._await_death(is_planned=verb == "upgrade")
            if self._is_ending or "connection" not in self._kept:
                return f"Its daemon {death}."
            if self._failed_starts >= _MOST_FAILED_STARTS or len(self._crashes) >= _MOST_CRASHES:
                return f"Its daemon kept crashing; the last {death}."
            self._failed_starts += 1
            self._deadline = time.monotonic() + _START_SECONDS
            self._link.close()
            try:
                self.start(death=None if verb == "upgrade" else death)
            except OSError as error:
                return f"Its daemon {death}, and {self._order['command'][0]} cannot be started: {error.strerror}."

    def _listen(self) -> tuple[str, str]:
        """Handles messages until the daemon dies, or announces its end. Returns that last message, or empty strings."""
        self._link.settimeout(1)
        while True:
            try:
                message, descriptors, _, _ = socket.recv_fds(self._link, _MESSAGE_BYTES, 1)
            except ConnectionError:
                return "", ""
            except TimeoutError:
                if _is_zombie(self._pid):  # a thread that hangs in the mount keeps the socket open
                    self._child = None
                    return "", ""
                if time.monotonic() > self._deadline:
                    os.kill(self._pid, signal.SIGKILL)
                    return "leave", f"Its daemon ended, and the next did not start within {_START_SECONDS} seconds."
                continue
            verb, _, text = os.fsdecode(message).partition(" ")
            if verb in ("keep", "drop"):
                if text in self._kept:
                    os.close(self._kept.pop(text))
                self._kept.update((text, descriptor) for descriptor in descriptors)
            elif verb == "order":
                self._order = json.loads(text)
            elif verb == "serving":
                self._deadline = math.inf
            elif verb == "steady":
                self._failed_starts = 0
            else:
                return verb, text

    def _await_death(self, is_planned: bool) -> str:
        status, self._child = self._child.wait() if self._child else None, None
        if status is None or is_planned:
            return "died"
        if status != -signal.SIGKILL:  # SIGKILL is no crash; it counts only as a failed start
            now = time.monotonic()
            self._crashes = [at for at in self._crashes if at > now - _CRASH_SECONDS] + [now]
        return f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"

    def _pass_on(self, number: int, _: object) -> None:
        self._is_ending = True
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, number)


def _is_zombie(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2].startswith(b"Z")
    return False


if __name__ == "__main__":
    holder = DescriptorHolder({})
    holder.adopt(socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
    holder.run()
