"""The console's timeline: a branch's history as steps, bursts of work outside steps, savepoints and edits."""

from datetime import datetime
from typing import Literal, NamedTuple

import msgspec

from pgfs.model.steps import Step

Fate = Literal["standing", "rolled back", "partly rolled back", "reverted", "partly reverted", "undone", "brought back"]
"""`brought back` means that it was rolled back, and that undoing the rollback wrote its changes again."""


class Work(msgspec.Struct):
    operations: int = 0
    changes: int = 0
    """New versions of files."""
    deletions: int = 0
    paths: dict[str, str] = {}
    """What became of each: added, modified, renamed or deleted. The latest comes last."""
    is_sample: bool = False
    """True if `paths` may be incomplete."""


class Event(msgspec.Struct):
    kind: str
    """step, burst, savepoint, branch (one that was forked from here), or the kind of an edit or of a segment."""
    at: datetime
    """The time that it is sorted by: the start of a step, or the end of a burst."""
    actor: str | None
    first: int | None = None
    last: int | None = None
    """The event's own versions lie between `first` and `last`."""
    before: int | None = None
    after: int | None = None
    """The trees before and after the event. None if there is no such tree, or gc has thinned it."""
    other_end: datetime | None = None
    """The end of a step, and the start of a burst."""
    work: Work = msgspec.field(default_factory=Work)
    fate: Fate = "standing"
    is_thinned: bool = False
    step: Step | None = None
    nested: int = 0
    """How many steps began within this one. Its versions and `fate` include theirs, but its `work` does not."""
    parts: dict[int, tuple[int, int]] = {}
    """The first and last version of this step and of each nested one, if it wrote anything."""
    is_outlived: bool = False
    """Something that the step started has written since its end."""
    name: str | None = None
    """Of a savepoint or a branch; or, for what takes from another tree, that tree's savepoint or branch."""
    message: str | None = None
    is_automatic: bool = False
    source: int | None = None
    """The tree that it takes from."""
    taken_steps: tuple[int, ...] = ()
    taken_actor: str | None = None
    """What a revert took back."""
    reverses: "Event | None" = None
    """For an undo or a redo, the action that it is about. A step is given only by its number, in `taken_steps`."""

    @property
    def is_quiet(self) -> bool:
        """Whether the event is routine enough to be folded away."""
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
    """Pass this as `before` to get the next page."""
    began_at: datetime
    head: int
    earlier: list[Event]
    """Steps of older pages that wrote during this one, as a server or a long run does."""
    era: int | None = None
    """Pass this along with `older`, for a branch whose clock was set back."""


class Merged(msgspec.Struct, frozen=True):
    source: str
    target: str
    at: datetime


class Pulse(NamedTuple):
    """What a page polls for, to learn that something has changed."""

    head: int
    stamp: str
    """It changes with anything that happens in the workspace."""
    approvals: int
