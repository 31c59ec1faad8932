"""Gives a short, plain path to a directory of sockets."""

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from pgfs.errors import PgfsError


def linked_directory(socket: Path) -> Path:
    """A symlink in /tmp that leads to the socket's directory. It has the same name whenever it is made."""
    links = Path(f"/tmp/pgfs-{os.geteuid()}")
    links.mkdir(mode=0o700, exist_ok=True)
    found = links.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PgfsError(f"{links} is not a directory that only you can use.", "remove it, or shorten PGFS_HOME")
    link = links / hashlib.sha256(os.fsencode(socket)).hexdigest()[:16]
    with contextlib.suppress(FileExistsError):
        link.symlink_to(socket.parent)
    return link
