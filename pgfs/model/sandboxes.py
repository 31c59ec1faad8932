"""Requests to run a command in a sandbox, and reports on a sandbox's processes."""

from datetime import datetime

import msgspec

from pgfs.model.operations import Caller

INSIDE = "PGFS_SANDBOX"
"""The environment variable that, inside a sandbox, holds the path of its control socket."""
CONFINED = "PGFS_CONFINED"
"""The environment variable that holds a Confinement as JSON, for a command run outside on a sandbox's behalf."""
DEFAULT_ACTOR = "sandbox"
IMAGE = "pgfs/processes"
"""The attachment that holds a savepoint's processes. No name that a user gives has a slash."""


class Place(msgspec.Struct, frozen=True):
    """A path at which the sandbox sees the tree, or the directory `part` of it."""

    path: bytes
    part: bytes = b"/"


class CommandSpec(msgspec.Struct, frozen=True):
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
    """The names of the credential stores that the command may see, sorted."""
    ssh_agent: bytes | None = None
    """The host's SSH agent socket, if ssh-agent is among `credentials`."""
    is_sandboxed: bool = True
    """Only a service can do without."""
    data: list[bytes] = []
    """A service's data directories, from the tree's root."""
    ports: dict[str, int] = {}


class Confinement(msgspec.Struct, frozen=True):
    key: str
    """The key of the mount."""
    places: list[Place]
    directory: bytes
    caller: Caller


class Process(msgspec.Struct, frozen=True):
    pid: int | None
    """The pid inside the sandbox, if it is in one. None for a service that has ended."""
    host_pid: int | None
    command: str
    started_at: datetime | None
    actor: str | None
    step: int | None
    service: int | None = None
    """The service that the process belongs to. A service has the number of the step that started it."""
    network: bool = True
    log: str | None = None
    """Where its output goes, if not to whoever started it."""
    sandboxed: bool = True
    data: tuple[str, ...] = ()
    """The directories in which its service keeps data."""
    ports: dict[str, int] = {}
    """The ports that it was given, by their variables."""

    @property
    def is_server(self) -> bool:
        """Whether it is a development database's server."""
        return not (self.sandboxed or self.service)

    def __hash__(self) -> int:
        return hash((self.host_pid, self.service))


class Aftermath(msgspec.Struct, frozen=True):
    """What a rollback or a fork did about processes."""

    stopped: list[Process] = []
    restarted: list[Process] = []
    """The services that were started again."""
    restored: list[Process] = []
    problems: list[str] = []
    """The processes that could not be restored or restarted, and why."""
    notes: list[str] = []
