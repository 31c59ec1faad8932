"""What the service layer returns. As JSON, these are the output of --json.

A version is a string of digits, since it may not fit a JSON number.
"""

from datetime import datetime
from typing import Any, Literal

import msgspec

from pgfs.model.disk import DiskWarning
from pgfs.model.hooks import Hooks
from pgfs.model.programs import Program, named
from pgfs.model.sandboxes import Aftermath
from pgfs.model.usage import Quota


def spell(version: int | str) -> str:
    """A version as it is shown to people, such as v68719476741."""
    return f"v{version}"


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


class Attachment(msgspec.Struct, frozen=True):
    name: str
    size: int
    sha256: str | None
    """None in an encrypted workspace."""


class Savepoint(msgspec.Struct, frozen=True):
    name: str
    version: str
    created_at: datetime
    message: str | None
    actor: str | None
    automatic: bool
    metadata: dict[str, Any] = {}
    expires_at: datetime | None = None
    attachments: list[Attachment] = []


class Extras(msgspec.Struct, frozen=True):
    """The optional parts of a new savepoint, as they are sent to the database. The strings are JSON."""

    metadata: str = "{}"
    expires_at: datetime | None = None
    attachments: str = "[]"


class Effect(msgspec.Struct, frozen=True):
    """What a step did outside the tree."""

    id: int
    branch: str
    step: int
    actor: str | None
    at: datetime
    description: str
    inverse: str | None
    """A shell command that undoes it."""
    directory: str
    state: str
    """standing, undoing, undone or failed."""
    output: str | None


class Difference(msgspec.Struct, frozen=True):
    path: str
    change: str
    kind: str
    old_path: str | None = None
    similarity: int | None = None
    """Of a renamed file, in percent."""


HolderOutcome = Literal["overwrites", "appends", "deleted"]


class Holder(msgspec.Struct, frozen=True):
    """A process that has a file open."""

    pid: int | None
    process: str | None
    path: str
    command: str = ""
    outcome: HolderOutcome = "overwrites"
    """What its writes do after the change: overwrite the new content, append to it, or go to a deleted file."""

    def warning(self) -> str | None:
        who, path = named(self.pid, self.process, self.command), self.path.lstrip("/")
        if self.outcome == "deleted":
            return f"{who} still writes to {path}, which is now deleted. Restart it, or what it writes is lost."
        return None if self.outcome == "appends" else f"{who} has {path} open, and may write over it. Restart it."


class RollbackSummary(msgspec.Struct, frozen=True):
    saved_at: datetime | None
    """When the target savepoint was taken."""
    steps: int
    """How many steps the rollback took back."""
    paths: int
    exact: bool
    """False if the trees were too far apart to compare quickly. `paths` is then a lower bound."""


class Rollback(msgspec.Struct, frozen=True):
    ref: str
    target: str
    before: str
    """Rolling back to this undoes the rollback."""
    version: str | None
    """None if nothing was written: a dry run, or the tree was there already."""
    operations_undone: int
    operations_restored: int
    expect: str
    """Pass this as `expect` to apply the rollback only if the trees have not changed since."""
    open_for_writing: list[Holder] = []
    changes: list[Difference] | None = None
    """Only in a dry run."""
    effects: list[Effect] = []
    """What the work since the target did outside the tree. A rollback does not undo that."""
    processes: Aftermath | None = None
    dry_run: bool = False
    programs: list[Program] = []
    """The running programs that used files which the rollback changes."""
    summary: RollbackSummary | None = None
    """Set only if the rollback was given no ref, and changed something."""
    warnings: list[str] = []
    left_out: list[str] = []
    """The files whose content gc has thinned, and the directories that are of no use without them."""


class Conflict(msgspec.Struct, frozen=True):
    path: str
    kind: str
    """content, attributes, deletion, rename, collision, orphan, cycle or open."""
    reason: str


class Edit(msgspec.Struct, frozen=True):
    """A merge, restore, import, revert, replay, undo or redo."""

    kind: str
    before: str
    source: str | None
    version: str | None
    """None if nothing was written: a dry run, a conflict, or there was nothing to change."""
    expect: str
    """Pass this as `expect` to apply the edit only if the trees have not changed since."""
    changes: list[Difference]
    open_for_writing: list[Holder] = []
    conflicts: list[Conflict] = []
    ignored: list[str] = []
    """Paths that a merge skipped because git ignores them."""
    repositories_left: list[str] = []
    """Each .git that was left alone because both sides changed it."""
    reversed_kind: str | None = None
    """For an undo or a redo, the kind of what it took back or brought back."""
    reversed_step: int | None = None
    """The step's number, if the undo or redo was of a step."""
    steps: list[int] = []
    """The steps that the edit took back or replayed."""
    effects: list[Effect] = []
    """What those steps did outside the tree, each in its current state."""
    warnings: list[str] = []
    dry_run: bool = False
    programs: list[Program] = []
    """The running programs that used files which the edit changes."""
    left_out: list[str] = []
    """The paths that stay as they are now, because gc has thinned the content that they should get."""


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


class Entry(msgspec.Struct, frozen=True):
    name: str
    path: str
    kind: str
    mode: int
    size: int
    mtime: datetime | None
    mtime_ns: int
    uid: int
    gid: int
    nlink: int
    target: str | None


class Backlog(msgspec.Struct, frozen=True):
    """A mount's queue: the operations that it has acknowledged, and the database has not yet committed."""

    operations: int
    bytes: int
    seconds: float
    problem: str | None
    rescue_branch: str | None
    """The branch that got the mount's queued writes when it was last cut off."""
    hint: str | None = None
    """What to do about the problem."""


class MountStatus(msgspec.Struct, frozen=True):
    path: str
    workspace: str
    branch: str
    version: str | None
    """Set for a mount of the past: the version that it shows."""
    pid: int | None
    """None if its daemon has died."""
    log: str
    backlog: Backlog | None = None
    read_only: bool = False
    member: str | None = None
    """The mount's id, as other machines list it."""
    ended: str | None = None
    """Why no new daemon took over, if its daemon has died and that is known."""


class Member(msgspec.Struct, frozen=True):
    """A mount of a branch, or a command that writes it, on any machine."""

    id: str
    place: str
    writes: bool
    holds_lease: bool
    seen_at: datetime
    alive: bool


class Mounting(msgspec.Struct, frozen=True):
    path: str
    workspace: str
    branch: str
    version: str | None
    """Set for a mount of the past: the version that it shows."""
    created: bool
    """Whether the workspace is new."""
    pid: int
    encrypted: bool = False
    read_only: bool = False
    warnings: list[str] = []


class Unmounting(msgspec.Struct, frozen=True):
    path: str
    spooled_operations: int
    """The operations that are not committed yet. The next command on the workspace commits them."""
    rescue_branch: str | None


class Status(msgspec.Struct, frozen=True):
    workspace: str
    branch: str
    server: str
    mounts: list[MountStatus]
    version: str | None = None
    changed_at: datetime | None = None
    savepoint: Savepoint | None = None
    operations_since_savepoint: int | None = None
    rescue_branches: list[str] = []
    problem: str | None = None
    """Why the database could not be reached. The fields that come from it are then empty."""
    hint: str | None = None
    hooks: list[Hooks] = []
    encrypted: bool | None = None
    quota: Quota | None = None
    elsewhere: list[Member] = []
    """The mounts and writing commands of this branch that are not in `mounts`."""
    missing_mounts: list[str] = []
    """Where the branch was mounted before a reboot or `unmount --all`. `mount --all` brings those back."""
    disk: DiskWarning | None = None
    """Only while the disk of PGFS_HOME is nearly full."""


class WorkspaceSummary(msgspec.Struct, frozen=True):
    name: str
    created_at: datetime
    changed_at: datetime
    branches: list[str]
    mounts: list[str] = []


class ServerStatus(msgspec.Struct, frozen=True):
    running: bool
    pid: int | None
    postgresql: str | None
    """Its major version; None until the server is created."""
    directory: str
    log: str


class ServerUpgrade(msgspec.Struct, frozen=True):
    before: str
    after: str
    """Major versions. They are equal if no newer one is installed."""
    programs: str
    """The directory of the newer version's programs."""
    needed_bytes: int
    """The free space that the upgrade needs while it runs."""
    upgraded: bool
    dry_run: bool


class Finding(msgspec.Struct, frozen=True):
    """One line of `doctor`."""

    name: str
    ok: bool
    detail: str
    hint: str | None = None
    optional: bool = False
    """Only an optional feature needs this, so `doctor` passes without it."""


class Problem(msgspec.Struct, frozen=True):
    kind: str
    """tree, chunk, object or log."""
    detail: str


class Seal(msgspec.Struct, frozen=True):
    """The record that a purge changed history. It does not say what was removed."""

    id: int
    at: datetime
    actor: str | None


class Check(msgspec.Struct, frozen=True):
    ok: bool
    head: str
    """The branch's last version, and the hash that covers all history up to it."""
    operations: int
    batches: int
    chunks: int
    inodes: int
    problem_count: int
    problems: list[Problem]
    unverified: str | None = None
    """What it could not verify, and why."""
    purges: list[Seal] = []
