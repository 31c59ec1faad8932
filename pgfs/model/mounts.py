"""The results of `mount`, `unmount`, `status`, `service` and `run`."""

from typing import Literal

import msgspec

from pgfs.model.reports import Edit


class MountOutcome(msgspec.Struct, frozen=True):
    path: str
    workspace: str
    branch: str
    version: str | None
    """Set for a mount of the past: the version that it shows."""
    read_only: bool
    state: Literal["mounted", "running", "unmounted", "failed"]
    """`running` means that it was mounted already."""
    pid: int | None = None
    spooled_operations: int = 0
    cause: str | None = None
    hint: str | None = None
    warnings: list[str] = []


class Service(msgspec.Struct, frozen=True):
    name: str
    file: str
    installed: bool
    enabled: bool
    current: bool
    """Whether the unit starts this very installation of pgfs."""
    state: str | None
    """As `systemctl is-active` gives it; None if no systemd answers for this user."""
    lingering: bool
    """Whether the user's services run from boot to shutdown, and not only while the user is logged in."""
    mounts: list[str]
    """The mounts that the service brings back."""
    other_servers: list[str]
    """The servers that those mounts use, besides the private one. Their passwords must be in ~/.pgpass."""


class Run(msgspec.Struct, frozen=True):
    workspace: str
    branch: str
    exit_status: int
    """As a shell gives it: 128 + N if signal N ended the command."""
    step: int | None
    """None in a mount of the past."""
    reverted: Edit | None = None
    """The revert of the step, if the command failed with --rollback-on-failure."""
