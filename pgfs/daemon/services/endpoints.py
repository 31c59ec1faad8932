"""Where a branch's databases and services listen on this machine. The places outlast mounts, so URLs stay the same."""

import hashlib
import re
import socket
import zlib
from contextlib import suppress
from pathlib import Path

from pgfs import config
from pgfs.errors import PgfsError
from pgfs.model.branches import Branch
from pgfs.store.locks import locked
from pgfs.util.socket_paths import linked_directory

PORT, EXACT_PORT = 5432, 1  # a PGPORT that is set for another server must not lead to the second
"""In the names of the proxy's sockets. At the second, a client in a fork is not sent to the fork's own database."""
PROXY, TCP_PROXY, SANDBOX_PROXY = "db-proxy", "db-proxy-tcp", "db-proxy-sandbox"
TCP = "db-tcp"
"""The name of the databases' TCP port. Other ports are named by their variables."""

_PLAIN = re.compile(r"[A-Za-z0-9/._-]{1,56}")  # needs no escape in a URL, and leaves room in a socket's address
_PORTS = range(20_000, 32_768)  # below those that Linux gives to outgoing connections


class Endpoints:
    def __init__(self, branch: Branch) -> None:
        self._key = hashlib.sha256(branch.key.encode()).hexdigest()[:12]
        self.directory = config.home() / "db" / self._key

    def create(self) -> None:
        config.private_directory("db")
        self.directory.mkdir(mode=0o700, exist_ok=True)

    def remove(self) -> None:
        import shutil

        shutil.rmtree(self.directory, ignore_errors=True)

    def host(self) -> Path:
        """The directory for a URL. It is a symlink in /tmp if the real path is too long or unusual."""
        return self.directory if _PLAIN.fullmatch(str(self.directory)) else linked_directory(self.directory / PROXY)

    def socket(self, port: int = PORT) -> Path:
        return self.host() / f".s.PGSQL.{port}"

    def server_host(self, name: str) -> Path:
        """The directory of a server's own socket, which only the proxy and pgfs use."""
        return self.host() / name

    def lock(self, proxy: str) -> Path:
        """The mount that runs the proxy holds this lock, and has written its key into it."""
        return self.directory / f"{proxy}.lock"

    def port_file(self, name: str) -> Path:
        return self.directory / f"{name}.port"

    def kept_port(self, name: str) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int(self.port_file(name).read_text())
        return None

    def port(self, name: str) -> int:
        """The branch's TCP port of that name. A new one is free at this moment, and no other branch has it."""
        from pgfs.store import local_files

        self.create()
        with locked(self.directory.parent / "ports.lock"):
            if kept := self.kept_port(name):
                return kept
            taken = {file.read_text().strip() for file in self.directory.parent.glob("*/*.port")}
            first = zlib.crc32(bytes(self.port_file(name)))
            for port in (_PORTS[(first + step) % len(_PORTS)] for step in range(len(_PORTS))):
                if str(port) not in taken and _is_free(port):
                    local_files.replace(self.port_file(name), b"%d\n" % port)
                    return port
        raise PgfsError(f"No port from {_PORTS[0]} to {_PORTS[-1]} is free.", "pgfs delete branch frees a branch's")

    def url(self, name: str, tcp: bool = False) -> str:
        if tcp:
            return f"postgresql://{name}@127.0.0.1:{self.port(TCP)}/{name}"
        return f"postgresql://{name}@/{name}?host={self.host()}"


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.socket() as probe:
        probe.bind(("127.0.0.1", port))
        return True
    return False
