"""Savepoints and their attachments."""

from datetime import datetime
from typing import Any

import msgspec


class Attachment(msgspec.Struct, frozen=True):
    name: str
    size: int
    sha256: str | None
    """None in an encrypted workspace."""


class Savepoint(msgspec.Struct, frozen=True):
    name: str
    version: str
    created_at: datetime
    message: str | None
    actor: str | None
    automatic: bool
    metadata: dict[str, Any] = {}
    expires_at: datetime | None = None
    attachments: list[Attachment] = []
    warnings: list[str] = []
    """When it is taken, the attached databases that got no snapshot."""


class SavepointExtras(msgspec.Struct, frozen=True):
    """The optional parts of a new savepoint, as they are sent to the database. The strings are JSON."""

    metadata: str = "{}"
    expires_at: datetime | None = None
    attachments: str = "[]"
