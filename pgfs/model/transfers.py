"""The results of `import`, `export`, `init`, `eject` and `hash`."""

import msgspec

from pgfs.model.changes import Edit
from pgfs.model.hooks import HooksChange
from pgfs.model.programs import Holder
from pgfs.util import sizes


class Omission(msgspec.Struct, frozen=True):
    """One kind of thing that could not be copied, because the destination does not support it."""

    what: str
    count: int
    first_path: str


class Import(msgspec.Struct, frozen=True):
    entries: int
    """The number of entries in the source, whether or not the tree had them already."""
    bytes: int
    edit: Edit
    omissions: list[Omission]
    dry_run: bool


class Export(msgspec.Struct, frozen=True):
    version: str
    entries: int
    bytes: int
    omissions: list[Omission]
    warnings: list[str] = []
    left_out: list[str] = []
    """The files whose content gc has thinned, and the directories that are of no use without them."""


class GitBranch(msgspec.Struct, frozen=True):
    """An export to a git branch."""

    name: str
    commit: str
    has_new_commit: bool
    """The last commit holds what the tree had not committed."""
    repository: str
    """The top of its work tree."""
    version: str
    warnings: list[str] = []


class Move(msgspec.Struct, frozen=True):
    """An init or an eject."""

    path: str
    workspace: str
    branch: str
    version: str | None
    """The tree that was verified. None in a dry run."""
    entries: int
    bytes: int
    original: str | None = None
    """Where init keeps the directory that it adopted."""
    savepoint: str | None = None
    omissions: list[Omission] = []
    left_behind: list[Holder] = []
    """The processes that are still in the directory that used to be at `path`, or are writing there."""
    already_done: bool = False
    """An earlier run had finished the job."""
    dry_run: bool = False
    hooks: list[HooksChange] = []
    """What an eject did about the agents' hooks."""
    warnings: list[str] = []


class TreeHash(msgspec.Struct, frozen=True):
    hash: str
    version: str
    path: str


def amount(entries: int, size: int) -> str:
    return f"{entries:,} {'entry' if entries == 1 else 'entries'} ({sizes.spell(size)})"
