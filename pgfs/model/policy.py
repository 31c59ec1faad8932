"""A workspace's policy, as values. Durations are in seconds. docs/guides/policy.md gives the file's form."""

from fnmatch import fnmatchcase
from typing import Literal, get_args

import msgspec

from pgfs.model.operations import Caller

Risk = Literal["low", "medium", "high", "critical"]
RISKS: tuple[Risk, ...] = get_args(Risk)
Right = Literal["take-back-others", "erase", "approve", "set-policy"]

LONGEST_WAIT = 3600
"""The longest wait for an approval, in seconds. An installed hook's own timeout is longer."""
BRAKE_GRACE_SECONDS = 300
"""How long the brake ignores an actor whose deletions were approved."""


class Rule(msgspec.Struct, frozen=True):
    """Sets the risk of an action that meets all its conditions. A condition is met if any of its patterns matches."""

    name: str
    risk: Risk
    command: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    tool: tuple[str, ...] = ()
    path: tuple[str, ...] = ()
    actor: tuple[str, ...] = ()
    outside: bool = False
    """The action has an effect outside the tree, which no rollback undoes."""
    inverse: str | None = None
    """A shell command that undoes that effect."""
    refuse: bool = False
    """Refuse the action at once, without asking for approval."""


class Scope(msgspec.Struct, frozen=True):
    actor: tuple[str, ...]
    paths: tuple[str, ...]
    enforce: bool = True
    """If False, changes outside the scope are allowed, and only reported by a review."""


class Reader(msgspec.Struct, frozen=True):
    """Programs that may read unreadable paths, even if an agent starts them. So may the processes that they start."""

    command: tuple[str, ...]
    paths: tuple[str, ...] = ("**",)


class Agents(msgspec.Struct, frozen=True):
    may: tuple[Right, ...] = ()
    people: tuple[str, ...] = ()
    """Named actors who are not agents."""


class Brake(msgspec.Struct, frozen=True):
    deletions: int = 200
    """How many deletions within the window trigger the brake. 0 turns it off."""
    window: float = 10
    pause: bool = False
    ignore: tuple[str, ...] = ()

    def action(self) -> str:
        """What triggers it, for the log of decisions."""
        return f"delete {self.deletions:,} files within {self.window:g} s"


class SavepointPolicy(msgspec.Struct, frozen=True):
    after_task: bool = True
    every: float = 1800
    quiet: float = 120
    """Like `every`, 0 turns it off."""
    transcript: bool = False
    """Attach the agent's transcript to the savepoint after a task."""


class ReviewPolicy(msgspec.Struct, frozen=True):
    required: bool = False
    into: tuple[str, ...] = ("main",)
    max_risk: Risk = "critical"
    timeout: float = 600
    checks: dict[str, str] = {}


class Policy(msgspec.Struct, frozen=True):
    fail_closed: bool = False
    approval_timeout: float = 120
    default_rules: bool = True
    protected: tuple[str, ...] = ()
    unreadable: tuple[str, ...] = ()
    readers: tuple[Reader, ...] = ()
    rules: tuple[Rule, ...] = ()
    scopes: tuple[Scope, ...] = ()
    agents: Agents = Agents()
    brake: Brake = Brake()
    savepoints: SavepointPolicy = SavepointPolicy()
    review: ReviewPolicy = ReviewPolicy()

    def binds(self, caller: Caller) -> bool:
        """Whether the caller counts as an agent. An unknown caller does."""
        if caller.actor is None:
            return True
        return caller.is_agent and not any(fnmatchcase(caller.actor, name) for name in self.agents.people)

    def allows(self, caller: Caller, right: Right) -> bool:
        return right in self.agents.may or not self.binds(caller)


class Action(msgspec.Struct, frozen=True):
    """What a step is about to do."""

    actor: str | None
    tool: str
    command: str | None = None
    """A shell script."""
    arguments: object = None
    """As JSON."""
    paths: tuple[str, ...] = ()
    """The paths that the tool says it will write, from the tree's root."""
    writes_outside: bool = False
    """It also names a file to write that is not in the tree."""


class Assessment(msgspec.Struct, frozen=True):
    risk: Risk
    rules: tuple[Rule, ...] = ()
    """The rules that decided any part of the action, highest risk first."""
    uses_database: bool = False
    """It runs a database client or a migration, whatever its risk."""
