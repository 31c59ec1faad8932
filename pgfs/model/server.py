"""The results of `pgfs server`."""

import msgspec


class ServerStatus(msgspec.Struct, frozen=True):
    running: bool
    pid: int | None
    postgresql: str | None
    """Its major version; None until the server is created."""
    directory: str
    log: str


class ServerUpgrade(msgspec.Struct, frozen=True):
    before: str
    after: str
    """Major versions. They are equal if no newer one is installed."""
    programs: str
    """The directory of the newer version's programs."""
    needed_bytes: int
    """The free space that the upgrade needs while it runs."""
    upgraded: bool
    dry_run: bool
