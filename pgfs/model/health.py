"""What `pgfs health` reports."""

from typing import Literal

import msgspec

from pgfs.model.disk import DiskWarning

State = Literal[
    "ok", "unmounted", "dead", "stuck", "unreachable", "failing", "rejoining", "stalled", "waiting", "behind",
    "full",
]  # fmt: skip


class MountHealth(msgspec.Struct, frozen=True):
    path: str
    workspace: str | None
    branch: str | None
    state: State
    cause: str | None = None
    hint: str | None = None
    rescue_branch: str | None = None
    """Where its queue went when it was last cut off and replaced. It may be ok since."""


class Health(msgspec.Struct, frozen=True):
    ok: bool
    """There is a mount, and each one is ok."""
    mounts: list[MountHealth]
    disk: DiskWarning | None = None
    """Only while the disk of PGFS_HOME is nearly full."""
