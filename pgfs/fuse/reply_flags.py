"""Adds flags that pyfuse3 cannot set to a reply.

For that one reply a pipe stands in for the connection, and the reply is passed on with the flags added.
"""

import contextlib
import os
import struct

_FLAGS = struct.Struct("=I")
_IN_OPEN_REPLY, _IN_INIT_REPLY = 24, 28  # where the flags are
_KEEP_CACHE, _CACHE_DIR = 1 << 1, 1 << 3
_DONT_MASK = 1 << 6


class ReplyFlags:
    """Call a method as the request's handler returns. Nothing else may use the descriptor until pass_on()."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._connection = os.dup(descriptor)
        self._reading, self._writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._offset = self.flags = 0
        """Of the reply that is being diverted, if any."""

    def cache_listing(self, keeps_earlier: bool) -> None:
        """For opendir. That the kernel caches listings halves the requests of a walk."""
        self._divert(_IN_OPEN_REPLY, _CACHE_DIR | _KEEP_CACHE * keeps_earlier)

    def keep_modes_unmasked(self) -> None:
        """For init. The kernel would apply the umask also where a default ACL takes its place."""
        self._divert(_IN_INIT_REPLY, _DONT_MASK)

    def pass_on(self) -> None:
        os.dup2(self._connection, self._descriptor, inheritable=False)
        reply = bytearray(os.read(self._reading, 4096))
        _FLAGS.pack_into(reply, self._offset, _FLAGS.unpack_from(reply, self._offset)[0] | self.flags)
        self.flags = 0
        with contextlib.suppress(OSError):  # the caller was killed, or the mount is gone
            os.write(self._connection, reply)

    def close(self) -> None:
        for descriptor in (self._connection, self._reading, self._writing):
            os.close(descriptor)

    def _divert(self, offset: int, flags: int) -> None:
        self._offset, self.flags = offset, flags
        os.dup2(self._writing, self._descriptor, inheritable=False)
