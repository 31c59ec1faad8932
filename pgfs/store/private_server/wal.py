"""Sets the private server's max_wal_size, which limits its write-ahead log (WAL), to suit the free disk space."""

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
    """The limit for `room` available bytes: at most an eighth, and a power of two so that it seldom changes."""
    return min(max(1 << room.bit_length() >> 4, SMALLEST), _LARGEST)


def used(cluster: Path) -> int | None:
    """The bytes that the WAL's segments take, or None if there is no server."""
    try:
        return SEGMENT * sum(len(name) == 24 for name in os.listdir(cluster / "data/pg_wal"))
    except OSError:
        return None


def set_size(cluster: Path, size: int) -> None:
    """Writes the setting to wal.conf, and reloads the server. Overwriting in place works even on a full disk."""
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
    """Makes a server that the first release created read wal.conf, unless the user has changed its max_wal_size."""
    text = settings.read_text(errors="replace")
    if INCLUDE not in text and re.findall(r"^\s*max_wal_size\b.*", text, re.MULTILINE)[-1:] == ["max_wal_size = 1GB"]:
        with settings.open("a") as file:
            file.write(f"\n{INCLUDE}\n")


def _reload(cluster: Path) -> None:
    """Sends the server SIGHUP. The pid comes from its socket, since the pid file may be stale after a crash."""
    import signal  # imported late, since every command imports this module and few get here

    directory = os.open(cluster / "socket", os.O_PATH)
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        probe.connect(f"/proc/self/fd/{directory}/{SOCKET}")
        pid, _, _ = _CREDENTIALS.unpack(probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if pid:  # 0 in another pid namespace
            os.kill(pid, signal.SIGHUP)
    os.close(directory)
