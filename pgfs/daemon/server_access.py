"""What a mount's processes need to reach the database. It goes through a pipe, since it holds secrets."""

import os

import msgspec

from pgfs.model.dsn import Dsn
from pgfs.store.content.keys import Key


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
