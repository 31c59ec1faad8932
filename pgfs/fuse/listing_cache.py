"""Lets the kernel cache directories' listings, which halves the requests of a walk.

That takes two flags in the reply to opendir, and pyfuse3 cannot set them. So for that one reply a pipe
stands in for the connection, and the reply is passed on with the flags added.
"""

import contextlib
import os
import struct

_REPLY = struct.Struct("=IiQQII")  # length, error, request; handle, flags, padding
_KEEP_CACHE, _CACHE_DIR = 1 << 1, 1 << 3


class ListingCache:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._connection = os.dup(descriptor)
        self._reading, self._writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.flags = 0
        """Of the reply that is being diverted, if any."""

    def divert(self, keeps_earlier: bool) -> None:
        """Call as opendir returns. Nothing else may use the descriptor until pass_on()."""
        self.flags = _CACHE_DIR | _KEEP_CACHE * keeps_earlier
        os.dup2(self._writing, self._descriptor, inheritable=False)

    def pass_on(self) -> None:
        os.dup2(self._connection, self._descriptor, inheritable=False)
        *start, flags, padding = _REPLY.unpack(os.read(self._reading, _REPLY.size))
        flags, self.flags = flags | self.flags, 0
        with contextlib.suppress(OSError):  # the caller was killed, or the mount is gone
            os.write(self._connection, _REPLY.pack(*start, flags, padding))

    def close(self) -> None:
        for descriptor in (self._connection, self._reading, self._writing):
            os.close(descriptor)
