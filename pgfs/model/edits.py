"""An edit is many operations that happen at once: a merge, a restore, an import, an undo or a redo."""

from collections.abc import Callable
from typing import Literal
from uuid import UUID

import msgspec

from pgfs.errors import ConflictError
from pgfs.model.reports import Edit

Side = Literal["ours", "theirs"]
Driver = Callable[[str, bytes, bytes, bytes], bytes | None]
"""From a path and the contents in base, ours and theirs, to the merged content; None for a conflict."""


class Detail(msgspec.Struct, frozen=True, omit_defaults=True):
    """What later merges and undos need to know of an edit. It is stored with its first operation."""

    paths: tuple[str, ...] = ()
    """A merge took only these."""
    left: tuple[str, ...] = ()
    """It did not take these."""
    reverses: int | None = None
    """The version of what an undo or a redo takes back."""
    base: int | None = None
    """It applied the difference from this version to its source."""

    def encoded(self) -> str | None:
        return None if self == Detail() else msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str | None) -> "Detail":
        return msgspec.json.decode(text or "{}", type=cls)


class Loan(msgspec.Struct, frozen=True):
    """The right to append to a branch in a writer's name, until the lease's epoch moves on."""

    writer: UUID
    epoch: int
    head: int
    head_at: int


class EditConflictError(ConflictError):
    """`edit.conflicts` lists each path with its reason."""

    def __init__(self, cause: str, hint: str, edit: Edit) -> None:
        super().__init__(cause, hint)
        self.edit = edit
