"""What all actions have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from pgfs.api.reading import comparison
from pgfs.console.diff_layout import Shown
from pgfs.console.state import Link, Outcome
from pgfs.console.visit import Visit
from pgfs.errors import StaleError, UsageError
from pgfs.model import previews
from pgfs.model.previews import Reviewed
from pgfs.model.programs import Program
from pgfs.model.reports import Conflict, Effect


class Field(NamedTuple):
    name: str
    label: str
    placeholder: str = ""
    is_required: bool = False


@dataclass
class Preview:
    title: str
    verb: str
    explanation: str
    expect: str | None
    """None if it cannot be confirmed."""
    shown: Shown | None = None
    fields: list[Field] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    inverses: list[Effect] = field(default_factory=list)
    """It would run these first, in this order."""
    standing: list[Effect] = field(default_factory=list)
    """It would leave these as they are."""
    programs: list[Program] = field(default_factory=list)
    """Those that use what it changes."""
    notes: list[str] = field(default_factory=list)
    choices: list[Link] = field(default_factory=list)
    """Other ways to do it."""
    parameters: dict[str, str] = field(default_factory=dict)
    """They are added to the URL on confirming, to say what it left open."""
    logs: Sequence[str] = ()
    """It changes these logs, with whatever is appended to them until it is confirmed."""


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
        """The paths that the person has allowed to go on changing."""
        return ["/" + unquote(path).lstrip("/") for path in (self.visit.text("waive") or "").split(",") if path]

    def reviewed(self, head: int, source: int | None = None) -> Reviewed:
        return comparison.reviewed(self.workspace, head, source, self.waived)


def parsed(expect: str) -> Reviewed:
    if not (seen := previews.reviewed(expect)):
        raise UsageError("That is not what a preview gave.", "open the preview again")
    return seen


def require_same_trees(visit: Visit, expect: str, head: str = "now", source: str | None = None) -> None:
    """For what concerns the whole tree. Both are refs."""
    visit.workspace.settle()
    versions = [visit.history.version(ref) for ref in (head, source) if ref]
    if changed := comparison.changed_since(visit.workspace, parsed(expect), *versions):
        raise OutdatedError(changed)
