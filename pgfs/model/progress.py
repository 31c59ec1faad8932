"""Progress reports: the callback that shows one to the user, and the committer's report to its daemon."""

from collections.abc import Callable

import msgspec

Show = Callable[[str], None]
"""Takes a line of progress."""


def unseen(_: str) -> None:
    """The Show that discards progress."""


class Progress(msgspec.Struct, frozen=True):
    """The committer's report on how much of a mount's queue it has committed, and why it is stuck if it is."""

    committed: int
    problem: str | None = None
    no_room: bool = False
    rescue_branch: str | None = None
    hint: str | None = None
