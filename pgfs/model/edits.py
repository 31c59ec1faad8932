"""The options, errors and stored details of edits. The result of an edit is in changes.py.

An edit is many operations that are committed at once: a merge, restore, import, revert, replay, undo or redo, or a
program's Workspace.edit().
"""

from collections.abc import Callable
from typing import Literal
from uuid import UUID

import msgspec

from pgfs.errors import ConflictError, PgfsError, UsageError
from pgfs.model.changes import Edit
from pgfs.model.versions import spell

Side = Literal["ours", "theirs"]
Inverses = Literal["run", "retry", "skip"]
Programs = Literal["refuse", "stop", "force"]
"""What to do when a running program has a database open, or a file locked, that would change."""
Driver = Callable[[str, bytes, bytes, bytes], bytes | None]
"""From a path and the contents in base, ours and theirs, to the merged content; None for a conflict."""


class RevertedWork(msgspec.Struct, frozen=True, omit_defaults=True):
    """The work that a revert took back."""

    first: int
    last: int
    actor: str | None = None
    """Set if all of the work was one actor's."""
    steps: tuple[int, ...] = ()
    """Set if all of the work was done in steps."""
    merges: tuple[int, ...] = ()
    is_whole: bool = False
    """Nothing was excluded, and no conflict was settled for the tree."""
    outside_steps: bool = False
    """None of it was done in a step."""

    def names(self, step: int | None, actor: str | None) -> bool:
        """Whether the revert covers what this step, or else this actor, did between `first` and `last`."""
        if self.steps:
            return step in self.steps
        return actor is not None and actor == self.actor and not (step and self.outside_steps)


class ClockChange(msgspec.Struct, frozen=True, omit_defaults=True):
    """Marks an operation that may be dated by a different clock than the previous one. Times are in microseconds."""

    after: int
    """The time of the previous operation."""
    jump: int | None = None
    """How far the clock jumped in between, if that could be measured."""


class Detail(msgspec.Struct, frozen=True, omit_defaults=True):
    """What later merges and undos need to know of an edit. It is stored with its first operation."""

    paths: tuple[str, ...] = ()
    """Set if a merge was limited to these paths."""
    left: tuple[str, ...] = ()
    """The paths that the edit left out."""
    reverses: int | None = None
    """The version of what an undo or a redo takes back."""
    base: int | None = None
    """The edit applied the difference between this version and its source."""
    taken: RevertedWork | None = None
    step: int | None = None
    """In place of `reverses`, for the undo of a step that has no version of its own on this branch."""
    databases: dict[str, int | None] = {}
    """The development databases that the edit changed, each with the version that it took it from, if any."""
    clock: ClockChange | None = None
    """Unlike the other fields, this may be set on any operation."""

    def encoded(self) -> str | None:
        return None if self == Detail() else msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str | None) -> "Detail":
        return msgspec.json.decode(text or "{}", type=cls)


class Loan(msgspec.Struct, frozen=True):
    """A delegated lease: the right to append to a branch in its holder's name, until the lease's epoch changes."""

    writer: UUID
    epoch: int
    head: int
    head_at: int


class EditError(PgfsError):
    """An edit failed. `edit` describes what it would have done."""

    def __init__(self, cause: str, hint: str, edit: Edit) -> None:
        super().__init__(cause, hint)
        self.edit = edit


class EditConflictError(EditError, ConflictError):
    """`edit.conflicts` lists each path with its reason."""


class InverseError(EditError):
    """An inverse failed, and no file was changed. `edit.effects` gives the state and the output of each."""


def checked_side(prefer: Side | None) -> Side | None:
    if prefer not in (None, "ours", "theirs"):
        raise UsageError(f"{prefer!r} is not a side.", 'use "ours" or "theirs"')
    return prefer


def programs_option(stop_programs: bool, force: bool) -> Programs:
    if stop_programs and force:
        raise UsageError("Programs cannot be both stopped and left running.", "give either --stop-programs or --force")
    return "stop" if stop_programs else "force" if force else "refuse"


def taking_back(edit: Edit) -> tuple[str, str]:
    """The pgfs arguments that take this edit back, whatever other changes follow it."""
    assert edit.version
    return "redo" if edit.kind == "undo" else "undo", spell(edit.version)


def name_of_reversed(kind: str | None, step: int | None) -> str:
    """What an undo or a redo acts on, for people."""
    return f"step {step}" if step else f"the {kind}"
