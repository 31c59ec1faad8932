"""What all actions have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from pgfs.console.changes import Shown
from pgfs.console.state import Link, Outcome
from pgfs.console.visit import Visit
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
    notes: list[str] = field(default_factory=list)
    choices: list[Link] = field(default_factory=list)
    """Other ways to do it."""
    command: str | None = None
    """If any write to the tree outdates the preview: what does it regardless."""


class Action(ABC):
    def __init__(self, visit: Visit) -> None:
        self.visit, self.workspace = visit, visit.workspace
        self.branch_afterwards = visit.branch_name

    @abstractmethod
    def preview(self) -> Preview:
        """Changes nothing."""

    @abstractmethod
    def apply(self, expect: str) -> Outcome:
        """Raises StaleError unless `expect` is what a preview would give now."""
