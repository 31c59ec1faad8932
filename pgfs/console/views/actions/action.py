"""The base class of the console's actions, and the preview that each one shows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pgfs.api.reading import comparison
from pgfs.console.diff_layout import Shown
from pgfs.console.state import Link, Outcome
from pgfs.console.visit import Visit
from pgfs.errors import StaleError, UsageError
from pgfs.model import previews
from pgfs.model.changes import Conflict, Effect
from pgfs.model.previews import Reviewed
from pgfs.model.programs import Program


class Field(NamedTuple):
    name: str
    label: str
    placeholder: str = ""
    is_required: bool = False


class Contested(NamedTuple):
    """A path at which a merge conflicts, or would without the user's choice."""

    path: str
    reasons: list[str]
    sides: list[tuple[Link, bool]]
    """The link that picks each side, and whether that side is picked."""


@dataclass
class Preview:
    title: str
    verb: str
    explanation: str
    expect: str | None
    """Identifies what was shown, and is sent back on confirming. None if there is nothing to confirm."""
    shown: Shown | None = None
    fields: list[Field] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    contested: list[Contested] = field(default_factory=list)
    """For a merge, it is shown in place of `conflicts`."""
    obstacle: str | None = None
    """Why the policy would refuse the action."""
    inverses: list[Effect] = field(default_factory=list)
    """The action would first run the inverses of these effects, in this order."""
    standing: list[Effect] = field(default_factory=list)
    """The effects that the action would not undo."""
    programs: list[Program] = field(default_factory=list)
    """The running programs that use what the action changes."""
    notes: list[str] = field(default_factory=list)
    choices: list[Link] = field(default_factory=list)
    """Links to previews of the same action with other options."""
    parameters: dict[str, str] = field(default_factory=dict)
    """Added to the URL on confirming, to pin down what the request left to a default."""
    logs: Sequence[str] = ()
    """The log files that the action changes, including whatever is appended to them before it is confirmed."""


class OutdatedError(StaleError):
    def __init__(self, paths: Sequence[str] = ()) -> None:
        super().__init__("What the preview showed has changed.", "look again")
        self.paths = paths
        """Those that are to blame, if any are."""


class ConsoleAction(ABC):
    def __init__(self, visit: Visit) -> None:
        self.visit, self.workspace = visit, visit.workspace
        self.branch_afterwards = visit.branch_name

    @abstractmethod
    def preview(self) -> Preview:
        """Changes nothing."""

    @abstractmethod
    def apply(self, expect: str) -> Outcome:
        """Raises StaleError if what that preview showed has changed."""

    @abstractmethod
    def require_current(self, expect: str) -> None:
        """Raises what `apply` would for a preview that is out of date, and changes nothing."""

    @property
    def waived(self) -> list[str]:
        """The paths that the user has allowed to keep changing until the confirmation."""
        return self.visit.paths("waive")

    def reviewed(self, head: int, source: int | None = None) -> Reviewed:
        return comparison.reviewed(self.workspace, head, source, self.waived)


def parsed(expect: str) -> Reviewed:
    if not (seen := previews.reviewed(expect)):
        raise UsageError("That is not what a preview gave.", "open the preview again")
    return seen


def require_same_trees(visit: Visit, expect: str, head: str = "now", source: str | None = None) -> None:
    """The check for actions on the whole tree. `head` and `source` are refs."""
    visit.workspace.flush()
    versions = [visit.history.version(ref) for ref in (head, source) if ref]
    if changed := comparison.changed_since(visit.workspace, parsed(expect), *versions):
        raise OutdatedError(changed)
