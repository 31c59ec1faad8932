"""The results of `steps`, `decisions`, `policy`, `bisect` and `review`."""

import re
from datetime import datetime
from typing import Any

import msgspec

from pgfs.model.changes import Conflict, Difference, Effect, RepositoryChange
from pgfs.model.database_changes import DatabaseDiff

EDIT_TOOLS = {"Write", "Edit", "MultiEdit", "NotebookEdit", "write_file", "replace", "write", "edit", "Delete"}
"""The tools with which agents change one file."""
_SUBJECTS = ("file_path", "filePath", "notebook_path", "path", "pattern", "url", "description")
_PATCHED_FILE = re.compile(r"^\*\*\* \w+ File: (.+)", re.MULTILINE)


def without_content(tool: object, arguments: object) -> dict[str, str]:
    """Keeps only the arguments that name a tool call's subject, such as a path. The others may quote a file."""
    given = arguments if isinstance(arguments, dict) else {}
    if tool == "apply_patch":
        return {"command": "\n".join(line[0] for line in _PATCHED_FILE.finditer(str(given.get("command"))))}
    return {key: given[key] for key in _SUBJECTS if isinstance(given.get(key), str)}


class Step(msgspec.Struct, frozen=True):
    """One run or one tool call. Its command, arguments, prompt and result are redacted, and cut short."""

    step: int
    branch: str
    parent: int | None
    """The step within which it began."""
    actor: str | None
    agent: str | None
    session: str | None
    delegate: str | None
    call: str | None
    tool: str
    command: str | None
    arguments: Any
    arguments_hash: str
    prompt: str | None
    model: str | None
    trace_id: str | None
    risk: str
    rule: str | None
    savepoint: str | None
    status: str
    """waiting, running, and then done, failed, interrupted or refused."""
    exit_status: int | None
    result: str | None
    started_at: datetime
    ended_at: datetime | None
    files: int | None
    """The number of paths at which the step left a new version of a file. None once gc has thinned its history."""
    task: int | None = None
    databases: list[str] = []
    """The development databases that it wrote to."""

    @property
    def subject(self) -> str:
        """Its command, or else what its arguments are about."""
        arguments = self.arguments if isinstance(self.arguments, dict) else {}
        if self.tool == "apply_patch":
            return ", ".join(_PATCHED_FILE.findall(str(arguments.get("command"))))
        if subject := self.command or next((str(arguments[key]) for key in _SUBJECTS if key in arguments), None):
            return subject
        return msgspec.json.encode(self.arguments).decode() if self.arguments else ""


class Read(msgspec.Struct, frozen=True):
    """A file that a step opened for reading."""

    branch: str
    step: int
    actor: str | None
    path: str
    """The path that the file had then."""
    secret: bool
    """Whether it is a well-known secret file, such as .env."""


class Decision(msgspec.Struct, frozen=True):
    id: int
    branch: str
    at: datetime
    kind: str
    """step, approval, supervision, right, path, brake, review or policy."""
    actor: str | None
    step: int | None
    action: str
    risk: str | None
    reason: str | None
    verdict: str
    """allowed, refused, waiting, approved, timed out or abandoned."""
    expires_at: datetime | None
    decided_by: str | None
    decided_at: datetime | None


class PolicyText(msgspec.Struct, frozen=True):
    text: str
    set_at: datetime | None
    """None for the default policy."""
    actor: str | None
    dry_run: bool = False


class Bisection(msgspec.Struct, frozen=True):
    good: str
    """The last version on which the command passed."""
    bad: str
    """The first on which it failed."""
    step: int | None
    """The step that made the changes between them, if a single step made them all."""
    steps: list[Step]
    actors: list[str | None]
    changes: list[Difference]
    runs: int


class CheckResult(msgspec.Struct, frozen=True):
    name: str
    command: str
    passed: bool
    exit_status: int | None
    """None if it ran out of time."""
    seconds: float
    output: str
    """The end of the check's output."""


class Trespass(msgspec.Struct, frozen=True):
    path: str
    actor: str | None
    reason: str


class Review(msgspec.Struct, frozen=True):
    branch: str
    into: str
    version: str
    passed: bool
    """Nothing stands in the way of the merge. If `checks` is empty, nothing was tested."""
    reasons: list[str]
    """Why it did not pass."""
    changes: list[Difference]
    conflicts: list[Conflict]
    out_of_scope: list[Trespass]
    risk: str
    risky_steps: list[Step]
    effects: list[Effect]
    checks: list[CheckResult]
    repositories: list[RepositoryChange] = []
    secret_reads: list[Read] = []
    """The well-known secret files that the branch's steps read. They do not keep it from passing."""
    databases: list[DatabaseDiff] = []
    """What the branch did to development databases. A merge does not take that."""
