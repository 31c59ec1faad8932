"""One HTTP request: its parameters, its branch, and the URLs for the links on its page."""

import os
import posixpath
from functools import cached_property
from urllib.parse import quote, unquote, urlencode

from pgfs.api.handle import WorkspaceHandle, find, writing_daemon
from pgfs.api.history import History
from pgfs.console.state import ConsoleState
from pgfs.errors import UsageError
from pgfs.model import paths
from pgfs.model.branches import Branch


class Visit:
    def __init__(self, state: ConsoleState, route: str, query: dict[str, str], form: dict[str, str] | None) -> None:
        self.state, self.route, self.form = state, route, form
        self.query = {name: value for name, value in query.items() if name not in ("token", "key")}
        self.branch_name = self.query.get("branch") or state.branch.name

    @cached_property
    def branch(self) -> Branch:
        if self.branch_name == self.state.branch.name:
            return self.state.branch
        return find(self.state.connection, f"{self.state.branch.workspace}/{self.branch_name}")

    @cached_property
    def workspace(self) -> WorkspaceHandle:
        return WorkspaceHandle(self.state.connection, self.branch, writing_daemon(self.branch), None)

    @cached_property
    def history(self) -> History:
        return self.workspace.history()

    def text(self, name: str) -> str | None:
        value = (self.form or {}).get(name, self.query.get(name))
        if value and "\0" in value:
            raise UsageError(f'"{name}" holds a zero byte.', "leave it out")
        return value or None

    def needed(self, name: str) -> str:
        if (value := self.text(name)) is None:
            raise UsageError(f'This page needs "{name}" in its URL.', "start from the timeline")
        return value

    def number(self, name: str) -> int | None:
        if (value := self.text(name)) is None:
            return None
        if not (value.isascii() and value.isdigit() and len(value) <= 18):
            raise UsageError(f'"{value[:40]}" is not a number, as "{name}" must be.', "correct the URL")
        return int(value)

    def flag(self, name: str) -> bool:
        return self.text(name) not in (None, "0")

    @cached_property
    def path(self) -> str:
        """The path in the tree, escaped as in the log."""
        return self.path_in("path")

    def path_in(self, name: str) -> str:
        return posixpath.normpath("/" + (self.text(name) or "").lstrip("/"))

    def paths(self, name: str) -> list[str]:
        """A list that was given to url()."""
        return ["/" + unquote(path).lstrip("/") for path in (self.text(name) or "").split(",") if path]

    @property
    def os_path(self) -> str:
        """As the service layer takes it."""
        return os.fsdecode(paths.as_bytes(self.path))

    def url(self, route: str, **parameters: object) -> str:
        """A URL on this branch, unless another is given. It names the branch, so it means the same in any console."""
        given = {"branch": self.branch_name} | {name.rstrip("_"): value for name, value in parameters.items()}
        kept = {name: _spelled(value) for name, value in given.items() if value not in (None, False, "", [])}
        kept["key"] = self.state.read_key
        return f"{route}?{urlencode(kept, safe='/:@', quote_via=quote)}"

    def current(self, expect: str, action: str | None = None, **parameters: str) -> str:
        """The URL that this page polls to learn whether it is out of date."""
        return self.url("/current", **(self.query | parameters | {"action": action, "expect": expect}))

    def here(self, **changes: object) -> str:
        return self.url(self.route, **({**self.query, "done": None} | {k.rstrip("_"): v for k, v in changes.items()}))


def _spelled(value: object) -> object:
    return ",".join(map(quote, value)) if isinstance(value, list) else 1 if value is True else value
