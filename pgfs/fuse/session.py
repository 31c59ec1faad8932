"""The FUSE session: mounts, serves and closes the connection to the kernel. A process can have only one."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import pyfuse3

from pgfs.errors import PgfsError
from pgfs.fuse.event_replies import EventReplies
from pgfs.fuse.operations import Operations
from pgfs.fuse.pyfuse3_internals import Poller
from pgfs.model.mounts import STILL_WORKS
from pgfs.util import memory_files
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.past.requests import Past


class FuseSession:
    def __init__(
        self,
        filesystem: Filesystem,
        past: Past,
        event_replies: EventReplies,
        path: Path,
        source: str,
        options: Iterable[str],
        inherited: int | None,
    ) -> None:
        """Mounts, or takes over the `inherited` connection of a mount. Programs that use it wait until serve() runs."""
        self._state = filesystem.state
        self.is_closed = False
        self._poller = Poller(filesystem.state.gate, filesystem.state.recovery.end, inherited)
        self.connected = self._poller.connected
        """From then on descriptor() is known."""
        chosen = {f"fsname={source}", "subtype=pgfs", "default_permissions", "noatime", *options}
        # libfuse gives its reasons only on stderr. The disk may be full.
        with open(memory_files.create(b"complaints"), "rb") as complaints:
            sys.stderr.flush()
            stderr = os.dup(2)
            os.dup2(complaints.fileno(), 2)
            try:
                self._poller.init(Operations(filesystem, past, event_replies, self._poller), str(path), chosen)
            except RuntimeError:
                complaints.seek(0)
                reason = complaints.read().decode(errors="replace").strip().rpartition("\n")[2].partition(": ")[2]
                hint = f"pgfs doctor. {STILL_WORKS}"
                raise PgfsError(f"Cannot mount {path}: {reason or 'FUSE refused'}.", hint) from None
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
            await self._poller.main()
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
        """Invalidates only the attributes. That takes no lock which a request may hold, so it needs no notifier."""
        try:  # noqa: SIM105  # suppress() is slow
            pyfuse3.invalidate_inode(self._state.nodes.node(inode), attr_only=True)
        except OSError:
            pass
