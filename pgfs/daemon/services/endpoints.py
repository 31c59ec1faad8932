"""Where a branch's development databases listen on this machine. The places outlast mounts, so URLs stay the same."""

import hashlib
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from pgfs import config
from pgfs.errors import PgfsError
from pgfs.model.branches import Branch

PORT, EXACT_PORT = 5432, 5433
"""In the names of the proxy's sockets. At the second, a client in a fork is not sent to the fork's own database."""

_PLAIN = re.compile(r"[A-Za-z0-9/._-]{1,56}")  # needs no escape in a URL, and leaves room in a socket's address


class Endpoints:
    def __init__(self, branch: Branch) -> None:
        self._key = hashlib.sha256(branch.key.encode()).hexdigest()[:12]
        self.directory = config.home() / "db" / self._key

    def create(self) -> None:
        config.private_directory("db")
        self.directory.mkdir(mode=0o700, exist_ok=True)

    def host(self) -> Path:
        """The directory for a URL. It is a symlink in /tmp if the real path is too long or unusual."""
        if _PLAIN.fullmatch(str(self.directory)):
            return self.directory
        links = Path(f"/tmp/pgfs-{os.geteuid()}")
        links.mkdir(mode=0o700, exist_ok=True)
        found = links.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise PgfsError(f"{links} is not a directory that only you can use.", "remove it, or shorten PGFS_HOME")
        link = links / hashlib.sha256(os.fsencode(self.directory)).hexdigest()[:16]
        with suppress(FileExistsError):
            link.symlink_to(self.directory)
        return link

    def socket(self, port: int = PORT) -> Path:
        return self.host() / f".s.PGSQL.{port}"

    def server_host(self, name: str) -> Path:
        """The directory of a server's own socket, which only the proxy and pgfs use."""
        return self.host() / name

    def tcp_port(self) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int((self.directory / "tcp.port").read_text())
        return None

    def keep_tcp_port(self, port: int) -> None:
        from pgfs.store import local_files

        local_files.replace(self.directory / "tcp.port", b"%d\n" % port)

    def url(self, name: str, tcp: bool = False) -> str:
        if tcp:
            return f"postgresql://{name}@127.0.0.1:{self.tcp_port()}/{name}"
        return f"postgresql://{name}@/{name}?host={self.host()}"
