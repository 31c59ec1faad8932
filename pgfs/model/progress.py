"""How far work has got."""

from collections.abc import Callable

import msgspec

Show = Callable[[str], None]
"""Takes a line of progress."""


def unseen(_: str) -> None:
    """Progress that nobody watches."""


class Progress(msgspec.Struct, frozen=True):
    """The committer's word on a mount's queue."""

    committed: int
    problem: str | None = None
    no_room: bool = False
    rescue_branch: str | None = None
    hint: str | None = None
