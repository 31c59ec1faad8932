"""What the console keeps between requests. All else is in the URL, or in the database."""

import secrets
from typing import NamedTuple

from pgfs.api.connection import ServerConnection
from pgfs.console.checks import Checks
from pgfs.model.branches import Branch

_REMEMBERED_OUTCOMES = 200


class Link(NamedTuple):
    text: str
    url: str


class Outcome(NamedTuple):
    """What a confirmed action did."""

    summary: str
    links: list[Link]
    notes: list[str]


class ConsoleState:
    def __init__(self, connection: ServerConnection, branch: Branch, read_key: str) -> None:
        self.connection, self.branch, self.read_key = connection, branch, read_key
        self.checks = Checks()
        self.outcomes: dict[str, Outcome] = {}

    def remember(self, outcome: Outcome) -> str:
        """A URL carries only this key, so that no link can make a page say that something was done."""
        self.outcomes[key := secrets.token_hex(4)] = outcome
        for old in list(self.outcomes)[:-_REMEMBERED_OUTCOMES]:
            self.outcomes.pop(old, None)
        return key
