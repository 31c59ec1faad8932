"""What is asked of a sandbox, and what is reported about its processes."""

from datetime import datetime

import msgspec

from pgfs.model.operations import Caller

INSIDE = "PGFS_SANDBOX"
"""In a sandbox, the path of its control socket."""
CONFINED = "PGFS_CONFINED"
"""For a command that runs outside on a sandbox's behalf, its Confinement as JSON."""
DEFAULT_ACTOR = "sandbox"
IMAGE = "pgfs/processes"
"""The attachment that holds a savepoint's processes. No name that a user gives has a slash."""


class Place(msgspec.Struct, frozen=True):
    """Where the tree shows."""

    path: bytes
    part: bytes = b"/"


class Recipe(msgspec.Struct, frozen=True):
    """How to start a command."""

    command: list[bytes]
    environment: list[bytes]
    directory: bytes
    umask: int
    places: list[Place]
    caller: Caller
    is_offline: bool = False
    is_service: bool = False
    credentials: tuple[str, ...] = ()
    """The stores that are let in, sorted."""
    ssh_agent: bytes | None = None
    """The host's socket, if it is among them."""


class Confinement(msgspec.Struct, frozen=True):
    key: str
    """Of the mount."""
    places: list[Place]
    directory: bytes
    caller: Caller


class Process(msgspec.Struct, frozen=True):
    pid: int | None
    """As it is known in the sandbox. None for a service that has ended."""
    host_pid: int | None
    command: str
    started_at: datetime | None
    actor: str | None
    step: int | None
    service: int | None = None
    """The number of the service that it belongs to, which is that of the step that declared it."""
    network: bool = True
    log: str | None = None
    """Where its output goes, if not to whoever started it."""


class Aftermath(msgspec.Struct, frozen=True):
    """What a rollback or a fork did about processes."""

    stopped: list[Process] = []
    restarted: list[Process] = []
    """Services."""
    restored: list[Process] = []
    problems: list[str] = []
    """What did not come back, and why."""
    notes: list[str] = []
