"""The committer's word on a mount's queue."""

import msgspec


class Progress(msgspec.Struct, frozen=True):
    committed: int
    problem: str | None = None
    no_room: bool = False
    rescue_branch: str | None = None
