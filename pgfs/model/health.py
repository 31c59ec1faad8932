"""What `pgfs health` reports."""

from typing import Literal

import msgspec

State = Literal["ok", "unmounted", "dead", "stuck", "rescued", "unreachable", "failing", "stalled"]


class MountHealth(msgspec.Struct, frozen=True):
    path: str
    workspace: str | None
    branch: str | None
    state: State
    cause: str | None = None
    hint: str | None = None


class Health(msgspec.Struct, frozen=True):
    healthy: bool
    """There is a mount, and each one is ok."""
    mounts: list[MountHealth]
