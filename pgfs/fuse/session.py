"""A connection to the kernel. A process can have only one."""

import os
import socket
import sys
from collections.abc import Iterable
from pathlib import Path

import pyfuse3

from pgfs.errors import PgfsError
from pgfs.fuse import resending
from pgfs.fuse.event_replies import EventReplies
from pgfs.fuse.operations import Operations
from pgfs.fuse.polling import IDLE_WORKERS, Poller
from pgfs.model import memory_files
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.past.requests import Past

_MAX_WAITING_REQUESTS = 4096


class FuseSession:
    def __init__(
        self,
        filesystem: Filesystem,
        past: Past,
        simulation: EventReplies,
        path: Path,
        source: str,
        options: Iterable[str],
        inherited: int | None,
    ) -> None:
        """Mounts, unless it is given a mount's connection to own. Programs that use it wait until serve() runs."""
        self._state = filesystem.state
        self.is_closed = False
        self._poller = Poller(filesystem.state.gate, filesystem.state.recovery.end, inherited)
        self.connected = self._poller.connected
        """From then on descriptor() is known."""
        mount_point = str(path)
        if inherited is not None:
            self._feeder, fed = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._feeder.send(resending.INIT)
            mount_point = f"/dev/fd/{fed.detach()}"
        pyfuse3.trio = self._poller.as_trio()  # type: ignore[attr-defined]
        chosen = {f"fsname={source}", "subtype=pgfs", "default_permissions", "noatime", *options}
        # libfuse gives its reasons only on stderr. The disk may be full.
        with open(memory_files.create(b"complaints"), "rb") as complaints:
            sys.stderr.flush()
            stderr = os.dup(2)
            os.dup2(complaints.fileno(), 2)
            try:
                pyfuse3.init(Operations(filesystem, past, simulation, self._poller), mount_point, chosen)
            except RuntimeError:
                complaints.seek(0)
                reason = complaints.read().decode(errors="replace").strip().rpartition("\n")[2].partition(": ")[2]
                raise PgfsError(f"Cannot mount {path}: {reason or 'FUSE refused'}.", "pgfs doctor") from None
            finally:
                os.dup2(stderr, 2)
                os.close(stderr)

    def descriptor(self) -> int:
        assert self._poller.descriptor is not None
        return self._poller.descriptor

    async def serve(self) -> None:
        """Returns when the mount is gone, or after stop()."""
        unconnected, self._state.outdate = self._state.outdate, self._outdate
        try:
            await pyfuse3.main(IDLE_WORKERS, _MAX_WAITING_REQUESTS)
        finally:
            self._state.outdate = unconnected

    def stop(self) -> None:
        if not self.is_closed:  # libfuse would crash
            pyfuse3.terminate()

    def close(self) -> None:
        """It does not unmount. If no copy of the connection is left, programs that use the mount get errors."""
        self.is_closed = True
        self._poller.close()
        pyfuse3.close(unmount=False)

    def _outdate(self, inode: int) -> None:
        """Unlike the notifier's notices, this one waits for no lock that a request may hold."""
        try:  # noqa: SIM105  # suppress() is slow
            pyfuse3.invalidate_inode(self._state.nodes.node(inode), attr_only=True)
        except OSError:
            pass
