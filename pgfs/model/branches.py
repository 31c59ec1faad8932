"""Branches and workspaces: how one is identified, and the results of listing, forking and deleting them."""

from datetime import datetime

import msgspec

from pgfs.model.sandboxes import Aftermath


class Branch(msgspec.Struct, frozen=True):
    """Identifies a branch, by its names and by its ids in the database."""

    workspace: str
    name: str
    workspace_id: int
    workspace_uuid: str
    id: int
    database: str
    """Identifies the database. A restored dump has the same UUIDs, but must not share mounts and spools."""

    def __str__(self) -> str:
        return f"{self.workspace}/{self.name}"

    @property
    def workspace_key(self) -> str:
        return f"{self.database}-{self.workspace_uuid}"

    @property
    def key(self) -> str:
        return f"{self.workspace_key}-{self.id}"


class Fork(msgspec.Struct, frozen=True):
    workspace: str
    branch: str
    parent: str
    base: str
    mount: str | None = None
    warnings: list[str] = []
    processes: Aftermath | None = None
    left_out: list[str] = []
    """The paths that the fork lacks, because gc has thinned their content."""


class BranchSummary(msgspec.Struct, frozen=True):
    name: str
    parent: str | None
    base: str | None
    """The version that it was forked from."""
    created_at: datetime
    version: str
    changed_at: datetime
    operations: int
    """The number of operations on this branch since it was forked."""
    mounts: list[str] = []


class Deletion(msgspec.Struct, frozen=True):
    kind: str
    name: str
    version: str | None
    """A ref for the tree that the savepoint or the branch had."""
    dry_run: bool
    expires_at: datetime | None = None
    """A branch or a workspace can be brought back until then."""
    notes: list[str] = []
    """What an erased workspace leaves in object storage."""


class WorkspaceSummary(msgspec.Struct, frozen=True):
    name: str
    created_at: datetime
    changed_at: datetime
    branches: list[str]
    mounts: list[str] = []
