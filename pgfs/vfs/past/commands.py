"""How .pgfs has a pgfs command run for a caller. daemon/past_commands.py implements it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from pgfs.model.operations import Caller


class Outcome(NamedTuple):
    status: int | None
    """The exit status. None if the command was cut off, so that it may or may not have done its work."""
    output: bytes


class Commands(Protocol):
    async def read(self, caller: Caller, arguments: Sequence[str], most_bytes: int) -> Outcome:
        """For a command that changes nothing. The output is its stdout, which is cut once it exceeds `most_bytes`."""

    async def change(self, key: int, caller: Caller, arguments: Sequence[str]) -> Outcome:
        """Runs a command at most once: until finish(), the same key and arguments give that run's outcome.

        That holds across a takeover, after which the kernel sends its request again. The output includes stderr.
        """

    def finish(self, key: int) -> None: ...
