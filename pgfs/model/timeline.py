"""A branch's history as a reviewer reads it: steps, bursts of other work, and what was saved or taken back."""

from datetime import datetime
from typing import Literal, NamedTuple

import msgspec

from pgfs.model.steps import Step

Fate = Literal["standing", "rolled back", "partly rolled back", "reverted", "partly reverted", "undone", "brought back"]
"""What is brought back was rolled back, and an undo of that has written its changes anew."""


class Work(msgspec.Struct):
    operations: int = 0
    changes: int = 0
    """New versions of files."""
    deletions: int = 0
    paths: dict[str, str] = {}
    """What became of each: added, modified, renamed or deleted. The latest comes last."""
    is_sample: bool = False
    """`paths` may lack some."""


class Event(msgspec.Struct):
    kind: str
    """step, burst, savepoint, branch (one that was forked from here), or the kind of an edit or of a segment."""
    at: datetime
    """Its place in the order: the start of a step, and the end of a burst."""
    actor: str | None
    first: int | None = None
    last: int | None = None
    """Its own versions lie between these."""
    before: int | None = None
    after: int | None = None
    """The trees around it. None where there is none, or gc has thinned it."""
    other_end: datetime | None = None
    """The end of a step, and the start of a burst."""
    work: Work = msgspec.field(default_factory=Work)
    fate: Fate = "standing"
    is_thinned: bool = False
    step: Step | None = None
    nested: int = 0
    """How many steps began within it. Its versions and its fate cover theirs, and its work does not."""
    parts: dict[int, tuple[int, int]] = {}
    """For it and each of those, if that wrote, the first and the last version."""
    is_outlived: bool = False
    """Something that the step started has written since its end."""
    name: str | None = None
    """Of a savepoint or a branch; or, for what takes from another tree, that tree's savepoint or branch.

    For an undo or a redo, the action that it is about."""
    message: str | None = None
    is_automatic: bool = False
    source: int | None = None
    """The tree that it takes from."""
    taken_steps: tuple[int, ...] = ()
    taken_actor: str | None = None
    """What a revert took back."""

    @property
    def is_quiet(self) -> bool:
        """A reviewer need not see it."""
        if step := self.step:
            is_plain = step.status == "done" and step.risk in ("low", "medium")
            work = self.work  # such as the lock file of git status
            only_passing = work.operations > 0 and not (work.paths or work.is_sample or self.nested)
            return is_plain and (not self.first or only_passing) and not self.is_thinned
        return self.is_automatic


class Timeline(msgspec.Struct, frozen=True):
    events: list[Event]
    """Newest first."""
    older: datetime | None
    """Given as `before`, it leads to the next page."""
    began_at: datetime
    head: int
    earlier: list[Event]
    """Steps of older pages that wrote during this one, as a server or a long run does."""
    era: int | None = None
    """It goes with `older` on a branch whose clock was set back."""


class Merged(msgspec.Struct, frozen=True):
    source: str
    target: str
    at: datetime


class Pulse(NamedTuple):
    head: int
    stamp: str
    """It changes with anything that happens in the workspace."""
    approvals: int
