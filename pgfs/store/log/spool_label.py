"""The label of a spool."""

from uuid import UUID

import msgspec

from pgfs.model.branches import Branch


class SpoolLabel(msgspec.Struct, frozen=True):
    """Identifies a spool's branch and writer. It is stored in the spool's label.json."""

    branch: Branch
    writer: UUID
    head: int
    """The branch's head when the writer took the lease."""
