"""Differences between trees, and the results of the commands that change a tree: rollbacks and edits."""

from datetime import datetime

import msgspec

from pgfs.model.programs import Holder, Program
from pgfs.model.sandboxes import Aftermath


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
    """In an edit or a rollback's preview, a development database is one difference, of the kind "database"."""
    old_path: str | None = None
    similarity: int | None = None
    """Of a renamed file, in percent."""


class RepositoryChange(msgspec.Struct, frozen=True):
    """What happened in a git repository."""

    path: str
    """Of its `.git`."""
    events: list[str]
    """For people, as in "main moved from a1b2c3d to c3d4e5f"."""
    paths: int
    """How many paths in `.git` changed."""


class RollbackSummary(msgspec.Struct, frozen=True):
    saved_at: datetime | None
    """When the target savepoint was taken."""
    steps: int
    """How many steps the rollback took back."""
    paths: int
    exact: bool
    """False if the trees were too far apart to compare quickly. `paths` is then a lower bound."""
    databases: list[str] = []
    """The development databases that it changed."""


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
    """content, attributes, deletion, rename, collision, orphan, cycle, database or open."""
    reason: str
    ours: str | None = None
    """In a revert, an undo or a redo, what preferring ours would do with the path."""
    theirs: str | None = None

    @property
    def choices(self) -> str:
        return f"--ours {self.ours}; --theirs {self.theirs}" if self.ours else ""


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
    """The git directories that were left alone, such as a new clone in which someone else has since committed."""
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
    repositories: list[RepositoryChange] = []
