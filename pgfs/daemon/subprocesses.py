"""How a mount's processes are started. Settings go through a pipe, since they hold the password and the key."""

import os
import sys

import msgspec

from pgfs import chdir, config
from pgfs.daemon import logs
from pgfs.model.dsn import Dsn
from pgfs.store.content.keys import KEY, Key


class Server(msgspec.Struct, frozen=True):
    """How to connect to the database, with the password and the workspace's encryption key."""

    settings: dict[str, str]
    private: bool
    key: Key | None = None

    @classmethod
    def of(cls, dsn: Dsn, key: Key | None) -> "Server":
        password = {"password": os.environ["PGPASSWORD"]} if "PGPASSWORD" in os.environ and not dsn.private else {}
        return cls(password | dsn.settings, dsn.private, key)

    def dsn(self) -> Dsn:
        return Dsn(self.settings, self.private)


def command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, *arguments]


def environment() -> dict[str, str]:
    """The environment for a child process, without the password and the key."""
    kept = {name: value for name, value in chdir.environment().items() if name not in ("PGFS_DSN", "PGPASSWORD", KEY)}
    return config.KEEP_FREED_MEMORY | kept | logs.inheritance() | {"PGFS_HOME": str(config.home())}
