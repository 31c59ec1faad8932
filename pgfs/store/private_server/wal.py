"""The size of the private server's write-ahead log, which shrinks with the room on its disk."""

import contextlib
import os
import re
import socket
import struct
from pathlib import Path

from pgfs.config import MIB

SMALLEST, _LARGEST = 64 * MIB, 1024 * MIB
SEGMENT = 16 * MIB
SOCKET = ".s.PGSQL.5432"
INCLUDE = "include_if_exists = '../wal.conf'"

_CREDENTIALS = struct.Struct("iII")


def size_for(room: int) -> int:
    """An eighth at most, in powers of two so that it seldom changes."""
    return min(max(1 << room.bit_length() >> 4, SMALLEST), _LARGEST)


def used(cluster: Path) -> int | None:
    """None if there is no server."""
    try:
        return SEGMENT * sum(len(name) == 24 for name in os.listdir(cluster / "data/pg_wal"))
    except OSError:
        return None


def set_size(cluster: Path, size: int) -> None:
    """The file is overwritten in place, which needs no room."""
    setting = b"max_wal_size = %4dMB\n" % (size // MIB)
    with open(os.open(cluster / "wal.conf", os.O_RDWR | os.O_CREAT, 0o644), "r+b", buffering=0) as file:
        if file.read() == setting:
            return
        os.fchmod(file.fileno(), 0o644)  # the server may run under another account
        _include(cluster / "data/postgresql.conf")
        os.pwrite(file.fileno(), setting, 0)
        file.truncate(len(setting))
    _reload(cluster)


def _include(settings: Path) -> None:
    """For a server that was made with a fixed size, unless its user has chosen another."""
    text = settings.read_text(errors="replace")
    if INCLUDE not in text and re.findall(r"^\s*max_wal_size\b.*", text, re.MULTILINE)[-1:] == ["max_wal_size = 1GB"]:
        with settings.open("a") as file:
            file.write(f"\n{INCLUDE}\n")


def _reload(cluster: Path) -> None:
    """The socket names the server's process. After a crash, its pid file may name another."""
    import signal  # every command needs this module, and few need that

    directory = os.open(cluster / "socket", os.O_PATH)
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        probe.connect(f"/proc/self/fd/{directory}/{SOCKET}")
        pid, _, _ = _CREDENTIALS.unpack(probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if pid:  # 0 in another pid namespace
            os.kill(pid, signal.SIGHUP)
    os.close(directory)
