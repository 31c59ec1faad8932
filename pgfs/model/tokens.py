"""Tokens, which give a PostgreSQL role access to a workspace."""

from datetime import datetime
from typing import Literal

import msgspec

Access = Literal["read", "write", "admin"]


class Token(msgspec.Struct, frozen=True):
    name: str
    role: str
    access: Access
    created_at: datetime
    expires_at: datetime | None
    actor: str | None
    expired: bool
    dsn: str | None = None
    """Set only by the call that creates the token. It holds the password, unless the role existed before."""
    warnings: list[str] = []

    def __repr__(self) -> str:
        return f"<pgfs.Token {self.name}: {self.access}>"


class Revocation(msgspec.Struct, frozen=True):
    token: Token
    dry_run: bool
    sessions_left: int
    """The sessions of the token's role that are still connected. They can no longer reach the workspace."""
