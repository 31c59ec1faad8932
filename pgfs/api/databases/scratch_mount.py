"""Mounts a ScratchTree, and serves it from a thread of this process. It has the calls that PostgreSQL makes."""

import contextlib
import errno
import functools
import os
import socket
import stat
import struct
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path

from pgfs.api.databases.scratch_tree import PAGE, Node, ScratchTree
from pgfs.errors import PgfsError
from pgfs.sandbox import fuse_protocol

_CACHED_SECONDS = 86_400  # every change comes through the kernel
_SETS_SIZE = 1 << 3


class ScratchMount:
    """This process must never use the mount itself: if it were killed meanwhile, it would wait for its own answer."""

    def __init__(self, tree: ScratchTree) -> None:
        self._tree, self._nodes = tree, tree.nodes
        self.failure: PgfsError | None = None
        """Why history could not be read. The mount's user sees only EIO."""

    def mount(self, place: Path) -> None:
        """It is served until someone unmounts it."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            done = subprocess.run(
                ["fusermount3", "-o", "fsname=pgfs-scratch,subtype=scratch-of-pgfs", "--", place],
                env=os.environ | {"_FUSE_COMMFD": str(theirs.fileno())}, pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", cwd="/",
            )  # fmt: skip
            if done.returncode:
                cause = done.stderr.strip().rpartition("\n")[2]
                raise PgfsError(f"Cannot mount the database's past: {cause}.", "try outside pgfs run, or: pgfs doctor")
            (device,) = socket.recv_fds(ours, 1, 1)[1]
        os.set_inheritable(device, False)
        threading.Thread(target=self._serve, args=[device], name="scratch mount", daemon=True).start()

    def _serve(self, device: int) -> None:
        answers = {
            1: self._lookup, 3: self._getattr, 4: self._setattr, 9: self._mkdir, 10: self._remove, 11: self._remove,
            12: self._rename, 14: self._open, 15: self._read, 16: self._write, 18: self._release, 35: self._create,
        }  # fmt: skip
        by_number = fuse_protocol.Directories(self._listing).answers
        by_number |= {code: functools.partial(self._on_node, answer) for code, answer in answers.items()}
        guarded = {code: functools.partial(self._guarded, answer) for code, answer in by_number.items()}
        try:
            with contextlib.suppress(OSError):
                fuse_protocol.serve(device, guarded, {})
        finally:
            os.close(device)

    def _on_node(self, answer: Callable[[Node, bytes], bytes], number: int, body: bytes) -> bytes:
        return answer(self._nodes[number], body)

    def _guarded(self, answer: Callable[[int, bytes], bytes], number: int, body: bytes) -> bytes:
        try:
            return answer(number, body)
        except PgfsError as error:
            self.failure = self.failure or error
            raise OSError(errno.EIO, error.cause) from None

    def _lookup(self, node: Node, body: bytes) -> bytes:
        return _entry(self._tree.child(node, body[:-1]))

    def _getattr(self, node: Node, _body: bytes) -> bytes:
        return struct.pack("Q8x", _CACHED_SECONDS) + _attributes(node)

    def _setattr(self, node: Node, body: bytes) -> bytes:
        wanted, size = struct.unpack_from("I12xQ", body)
        if wanted & _SETS_SIZE:
            self._tree.truncate(node, size)
        return self._getattr(node, body)

    def _mkdir(self, node: Node, body: bytes) -> bytes:
        return _entry(self._tree.create(node, body[8:-1], stat.S_IFDIR))

    def _create(self, node: Node, body: bytes) -> bytes:
        made = self._tree.create(node, body[16:-1], stat.S_IFREG)
        return _entry(made) + self._open(made, body)

    def _remove(self, node: Node, body: bytes) -> bytes:
        self._tree.remove(node, body[:-1])
        return b""

    def _rename(self, node: Node, body: bytes) -> bytes:
        name, new_name, _ = body[8:].split(b"\0")
        self._tree.rename(node, name, self._nodes[struct.unpack_from("Q", body)[0]], new_name)
        return b""

    def _open(self, node: Node, _body: bytes) -> bytes:
        node.users += 1
        return struct.pack("QI4x", 0, fuse_protocol.KEEP_CACHE)

    def _read(self, node: Node, body: bytes) -> bytes:
        return self._tree.read(node, *struct.unpack_from("8xQI", body))

    def _write(self, node: Node, body: bytes) -> bytes:
        offset, size = struct.unpack_from("8xQI", body)
        self._tree.write(node, offset, body[40:])
        return struct.pack("I4x", size)

    def _release(self, node: Node, _body: bytes) -> bytes:
        self._tree.release(node)
        return b""

    def _listing(self, number: int) -> fuse_protocol.Listing:
        entries = self._tree.entries(self._nodes[number])
        return [(name, each.number, stat.S_IFMT(each.mode)) for name, each in entries.items()]


def _entry(node: Node) -> bytes:
    return struct.pack("QQQQII", node.number, 0, _CACHED_SECONDS, _CACHED_SECONDS, 0, 0) + _attributes(node)


def _attributes(node: Node) -> bytes:
    return fuse_protocol.ATTRIBUTES.pack(
        node.number, node.size, -(-node.size // 512), *[0] * 6, node.mode, 1, os.geteuid(), os.getegid(), 0, PAGE
    )
