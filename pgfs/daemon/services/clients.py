"""Finds the process at the other end of a connection, and the fork that it works in."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from pgfs import processes
from pgfs.daemon import mount_table, registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon, NotRunning
from pgfs.daemon.registry import Record
from pgfs.errors import RefusedError
from pgfs.model.sandboxes import CONFINED

_DIAGNOSTICS, _BY_FAMILY, _REQUEST = 4, 20, 1  # NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST
_UID_AND_INODE, _UID_AT = struct.Struct("=II"), 16 + 64  # in a netlink header and an inet_diag_msg


def pid_of(connection: socket.socket) -> int:
    """Refuses another user's process."""
    if connection.family == socket.AF_UNIX:
        pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    else:
        uid, inode = _owner(connection)
        pid = _holder(f"socket:[{inode}]") if uid == os.geteuid() else 0
    if uid != os.geteuid():
        raise RefusedError("This database is another user's.", "pgfs db create makes one of your own")
    if not pid:
        raise RefusedError("pgfs cannot see which process is connecting.", "connect from where the branch is mounted")
    return int(pid)


def is_sandboxed(pid: int) -> bool:
    """Whether a TCP client may be in a sandbox. Any other PID namespace counts, since nothing can leave one.

    A sandbox can also hand its socket to a daemon, or to a pgfs command that runs outside on its behalf.
    """
    with suppress(OSError):
        if os.readlink(f"/proc/{pid}/ns/pid") == os.readlink("/proc/self/ns/pid"):
            is_relayed = CONFINED in (processes.environment(pid) or ())
            words = processes.arguments(pid)
            return is_relayed or not words or "pgfs.daemon.mount_process" in words
    return True


def sees(pid: int, record: Record) -> bool:
    """Whether that mount is among those of the process. A sandbox has only its own branch's."""
    return any(mounted.key == record.key for mounted in mount_table.table(pid))


def fork_of(pid: int, record: Record) -> Daemon | None:
    """The mount of a fork of the record's branch, if the process works in one."""
    for fork in _workplaces(pid, record):
        with suppress(OSError):
            if (daemon := Daemon.reach(fork)) and daemon.ask(protocol.Descends(record.branch.id), bool):
                return daemon
    return None


def _workplaces(pid: int, record: Record) -> Iterator[Record]:
    """Of the mounts of younger branches, those that the process is in, and then those that have a step of it."""
    younger = {
        mounted.device_number: other
        for mounted in mount_table.table()
        if mounted.key and (other := registry.read(mounted.key)) and other.writes
        if other.branch.workspace_key == record.branch.workspace_key and other.branch.id > record.branch.id
    }
    # A run shows its branch at the place of the original, even to a process that has left the tree.
    for place in [f"/proc/{pid}/cwd", f"/proc/{pid}/root{record.path}"] if younger else []:
        with suppress(OSError):
            if other := younger.get(os.stat(place).st_dev):
                yield other
    with suppress(OSError):
        if younger and os.stat(f"/proc/{pid}/cwd").st_dev == os.stat(record.path).st_dev:
            return
    for other in younger.values():
        with suppress(OSError, NotRunning):
            if (daemon := Daemon.reach(other)) and daemon.ask(protocol.OwnsProcess(pid), bool):
                yield other


def _owner(connection: socket.socket) -> tuple[int, int]:
    """The uid and the inode of the peer's TCP socket."""
    (peer, peer_port), (own, own_port) = connection.getpeername(), connection.getsockname()
    ends = struct.pack("!HH4s12x4s12x4x", peer_port, own_port, socket.inet_aton(peer), socket.inet_aton(own))
    wanted = struct.pack("=BBxxi", socket.AF_INET, socket.IPPROTO_TCP, -1) + ends + b"\xff" * 8
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _DIAGNOSTICS) as kernel:
        kernel.send(struct.pack("=IHHII", 16 + len(wanted), _BY_FAMILY, _REQUEST, 0, 0) + wanted)
        reply = kernel.recv(4096)
    is_found = struct.unpack_from("=H", reply, 4)[0] == _BY_FAMILY
    uid, inode = _UID_AND_INODE.unpack_from(reply, _UID_AT) if is_found else (-1, 0)
    return (uid, inode) if inode else (-1, 0)  # a socket that has been closed has no owner


def _holder(link: str) -> int:
    for pid in sorted(processes.pids(), reverse=True):  # most clients are young
        with suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{name}") == link:
                        return pid
    return 0
