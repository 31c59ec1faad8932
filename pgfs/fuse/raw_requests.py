"""Reads and answers the kernel's requests without libfuse, for a takeover.

A daemon that died may have read requests and not answered them. The kernel can be told to send those again.
"""

import errno
import fcntl
import os
import select
import struct

from pgfs.vfs.recovery_log import Request

SETATTR, SYMLINK, MKNOD, MKDIR, UNLINK, RMDIR = 4, 6, 8, 9, 10, 11
RENAME, LINK, OPEN, WRITE, RELEASE = 12, 13, 14, 16, 18
SETXATTR, REMOVEXATTR, OPENDIR, RELEASEDIR, CREATE = 21, 24, 27, 29, 35
"""FUSE's opcodes. A Request is (opcode, node, thread), or for a request on a handle (opcode, handle, offset)."""

_FORGET, _INTERRUPT, _BATCH_FORGET, _RENAME2 = 2, 36, 42, 45
_CLONE = 0x8004E500  # FUSE_DEV_IOC_CLONE
_NOTIFY_RESEND = 7
_RESENT = 1 << 63
REQUEST_HEADER = struct.Struct("=IIQQIIII")  # length, opcode, id, node, uid, gid, thread, padding
_REPLY_HEADER = struct.Struct("=IiQ")
_LARGEST_REQUEST = 8 << 20


def resend(connection: int) -> bool:
    """Has the kernel queue its unanswered requests again. Returns False before Linux 6.9, which cannot."""
    try:
        os.write(connection, _REPLY_HEADER.pack(_REPLY_HEADER.size, _NOTIFY_RESEND, 0))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def clone(connection: int) -> int:
    """A new descriptor for the same mount. Closing a descriptor fails only the requests that were read from it."""
    descriptor = os.open("/dev/fuse", os.O_RDWR)
    try:
        fcntl.ioctl(descriptor, _CLONE, struct.pack("=I", connection))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def is_unmounted(connection: int) -> bool:
    return bool(_events(connection) & select.POLLERR)


def is_unanswered(connection: int, wanted: Request) -> bool | None:
    """None if that cannot be known. It reads requests, so resend them afterwards."""
    if wanted[0] in (OPEN, OPENDIR) and not wanted[2]:  # from another pid namespace, two openings look the same
        return None
    if is_unmounted(connection) or not resend(connection):
        return None
    return any(request == wanted for _, _, request in _read_resent(connection))


def fail_requests_of(connection: int, pid: int) -> None:
    """Fails the requests that a killed process still waits for. It reads requests, so resend them afterwards."""
    if not is_unmounted(connection) and resend(connection):
        for number, thread, _ in _read_resent(connection):
            if os.path.exists(f"/proc/{pid}/task/{thread}"):
                os.write(connection, _REPLY_HEADER.pack(_REPLY_HEADER.size, -errno.EIO, number))


def _read_resent(connection: int) -> list[tuple[int, int, Request]]:
    """The resent requests, each with its id and its thread.

    A FORGET that is read here is lost. The daemon then counts an inode as known for longer, which is safe.
    """
    found: list[tuple[int, int, Request]] = []
    os.set_blocking(connection, False)  # a caller that is killed takes its request back
    try:
        while True:
            received = os.read(connection, _LARGEST_REQUEST)
            _, opcode, number, node, _, _, thread, _ = REQUEST_HEADER.unpack_from(received)
            if opcode in (_FORGET, _BATCH_FORGET, _INTERRUPT):
                continue
            if not number & _RESENT:  # those come first
                return found
            if opcode in (WRITE, RELEASE, RELEASEDIR):
                handle, offset = struct.unpack_from("=QQ", received, REQUEST_HEADER.size)
                request = opcode, handle, offset * (opcode == WRITE)
            else:
                request = RENAME if opcode == _RENAME2 else opcode, node, thread
            found.append((number, thread, request))
    except BlockingIOError:
        return found
    finally:
        os.set_blocking(connection, True)


def _events(connection: int) -> int:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return sum(events for _, events in poll.poll(0))
