"""How to start a program that a mount keeps running outside the sandbox."""

import signal

import msgspec


class ServiceSpec(msgspec.Struct, frozen=True):
    name: str
    """Unique in its mount, and fit for a file's name."""
    command: list[bytes]
    environment: dict[str, str]
    data: list[bytes] = []
    """Directories of the tree that nothing may change while it runs. It is stopped for such a change."""
    stop_signal: int = signal.SIGTERM
    is_database: bool = False
    """It is a development database's server, which starts again with the next connection."""
