"""The results of `mount`, `unmount`, `status`, `service` and `run`."""

from datetime import datetime
from typing import Literal

import msgspec

from pgfs.model.disk_usage import DiskWarning, Quota
from pgfs.model.hooks import Hooks
from pgfs.model.savepoints import Savepoint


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


class Backlog(msgspec.Struct, frozen=True):
    """A mount's queue: the operations that it has acknowledged, and the database has not yet committed."""

    operations: int
    bytes: int
    seconds: float
    problem: str | None
    rescue_branch: str | None
    """The branch that got the mount's queued writes when it was last cut off."""
    hint: str | None = None
    """What to do about the problem."""


class MountStatus(msgspec.Struct, frozen=True):
    path: str
    workspace: str
    branch: str
    version: str | None
    """Set for a mount of the past: the version that it shows."""
    pid: int | None
    """None if its daemon has died."""
    log: str
    backlog: Backlog | None = None
    read_only: bool = False
    member: str | None = None
    """The mount's id, as other machines list it."""
    ended: str | None = None
    """Why no new daemon took over, if its daemon has died and that is known."""


class Member(msgspec.Struct, frozen=True):
    """A mount of a branch, or a command that writes it, on any machine."""

    id: str
    place: str
    writes: bool
    holds_lease: bool
    seen_at: datetime
    alive: bool


STILL_WORKS = (
    "Without a mount, these still work: pgfs init --no-mount DIR; commands such as ls, cat, log, diff, fork, merge,"
    " import and export with -w NAME; in Python, pgfs.create(), and write(), edit() and step() of pgfs.open(name=...);"
    " and pgfs:// URLs with fsspec"
)
"""For the hint of a mount that this machine does not allow."""


class Mounting(msgspec.Struct, frozen=True):
    path: str
    workspace: str
    branch: str
    version: str | None
    """Set for a mount of the past: the version that it shows."""
    created: bool
    """Whether the workspace is new."""
    pid: int
    encrypted: bool = False
    read_only: bool = False
    warnings: list[str] = []


class Unmounting(msgspec.Struct, frozen=True):
    path: str
    spooled_operations: int
    """The operations that are not committed yet. The next command on the workspace commits them."""
    rescue_branch: str | None


class Status(msgspec.Struct, frozen=True):
    workspace: str
    branch: str
    server: str
    mounts: list[MountStatus]
    version: str | None = None
    changed_at: datetime | None = None
    savepoint: Savepoint | None = None
    operations_since_savepoint: int | None = None
    rescue_branches: list[str] = []
    problem: str | None = None
    """Why the database could not be reached. The fields that come from it are then empty."""
    hint: str | None = None
    hooks: list[Hooks] = []
    encrypted: bool | None = None
    quota: Quota | None = None
    elsewhere: list[Member] = []
    """The mounts and writing commands of this branch that are not in `mounts`."""
    missing_mounts: list[str] = []
    """Where the branch was mounted before a reboot or `unmount --all`. `mount --all` brings those back."""
    disk: DiskWarning | None = None
    """Only while the disk of PGFS_HOME is nearly full."""
    servers: list[str] = []
    """The development databases whose servers are running."""
    services: list[int] = []
    """The numbers of the services that are running."""
    changed_databases: list[str] = []
    """The development databases that differ from the savepoint's."""
