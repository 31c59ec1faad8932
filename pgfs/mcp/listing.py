"""The tools that list things."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated

from msgspec import Meta

from pgfs.api import log, steps
from pgfs.api.workspace import Workspace
from pgfs.mcp.pages import clipped, paged
from pgfs.mcp.spelling import given, row, shown
from pgfs.mcp.tool import Limit, Offset, Tool
from pgfs.model.log import LogEntry, Removal
from pgfs.model.reports import BranchSummary, Entry, Savepoint, spell
from pgfs.model.steps import Step
from pgfs.model.text import count, moment

_SUBJECT_BYTES = 300
_MOST_STEPS = 500
"""More never fit in a result."""


class Savepoints(Tool, frozen=True):
    """List the savepoints, newest first. Each name is a ref."""

    offset: Offset = 0
    limit: Limit = 50

    def run(self, workspace: Workspace) -> str:
        found = workspace.history().savepoints()
        return paged(map(_savepoint, reversed(found)), self.offset, self.limit, len(found))


class Steps(Tool, frozen=True):
    """List the steps, newest first, and say which actor you are. A step is one tool call or one `pgfs run`.
    Use it to find the number to give to revert. diff from step:N^ to step:N shows what changed meanwhile.
    """

    actor: Annotated[str | None, Meta(description="Only this actor's.")] = None
    offset: Offset = 0
    limit: Limit = 20

    def run(self, workspace: Workspace) -> str:
        limit = min(self.limit, _MOST_STEPS)
        found = steps.steps(workspace.history(), actor=self.actor, limit=self.offset + limit + 1)
        listed = paged(map(_step, reversed(found)), self.offset, limit)
        return f"You are {workspace.caller().actor or 'an unknown actor'}, on {workspace.branch}.\n{listed}"


class Log(Tool, frozen=True):
    """List what happened to the files and who did it, newest first. Each line starts with a ref for the tree just
    after it; with `deleted`, one that still has the file.
    """

    teaches_refs = True

    path: Annotated[str | None, Meta(description="Only this file or directory, also under former names.")] = None
    actor: Annotated[str | None, Meta(description="Only this actor's work.")] = None
    since: Annotated[str | None, Meta(description="Only after this ref.")] = None
    until: Annotated[str | None, Meta(description="Only up to this ref.")] = None
    deleted: Annotated[bool, Meta(description="List only what was removed.")] = False
    offset: Offset = 0
    limit: Limit = 50

    def run(self, workspace: Workspace) -> str:
        history, here, path = workspace.history(), workspace.path("."), self.path and given(self.path)
        pinned = {} if self.until else {"until": spell(history.version("now"))}
        until = self.until or pinned["until"]
        if self.deleted:
            removals = log.deleted(history, path, actor=self.actor, since=self.since, until=until)
            lines: Iterator[str] = (_removal(gone, here) for gone in removals)
        else:
            lines = _operations(log.log(history, path, actor=self.actor, since=self.since, until=until), here)
        return paged(lines, self.offset, self.limit, None, **pinned)


class Ls(Tool, frozen=True):
    """List a directory as it was at a ref, or as it is on another branch."""

    teaches_refs = True

    ref: str
    path: str = "."
    offset: Offset = 0
    limit: Limit = 500

    def run(self, workspace: Workspace) -> str:
        history, here = workspace.history(), workspace.path(".")
        version = spell(history.version(self.ref))
        found = history.ls(self.ref, given(self.path))
        return paged((_entry(entry, here) for entry in found), self.offset, self.limit, len(found), ref=version)


class Branches(Tool, frozen=True):
    """List the branches, newest first. Each name is a ref."""

    offset: Offset = 0
    limit: Limit = 50

    def run(self, workspace: Workspace) -> str:
        found = workspace.branches()
        lines = (_branch(branch, workspace.branch.name) for branch in reversed(found))
        return paged(lines, self.offset, self.limit, len(found))


def _savepoint(saved: Savepoint) -> str:
    metadata = saved.metadata and json.dumps(saved.metadata, ensure_ascii=False)
    who = row(saved.actor, "(automatic)" * saved.automatic)
    return row(saved.name, spell(saved.version), moment(saved.created_at), who, saved.message, metadata)


def _step(step: Step) -> str:
    status = f"{step.status} ({step.exit_status})" if step.exit_status else step.status
    subject = step.command or (json.dumps(step.arguments, ensure_ascii=False) if step.arguments else "")
    return row(
        f"step {step.step}", moment(step.started_at), step.actor or "?", status, f"{step.risk} risk",
        "thinned" if step.files is None else count(step.files, "file"), step.tool,
        clipped(subject, _SUBJECT_BYTES),
    )  # fmt: skip


def _operations(entries: Iterable[LogEntry], here: str) -> Iterator[str]:
    """A run of writes to one file takes one line."""

    def run_of(entry: LogEntry) -> object:
        folds = entry.kind == "write" and not entry.savepoints
        return (entry.path, entry.pid, entry.step, entry.in_effect, entry.branch) if folds else entry.version

    for _, run in groupby(entries, run_of):
        entry = next(run)
        origin = entry.source or entry.target
        yield row(
            spell(entry.version), moment(entry.at), entry.actor or "?", entry.step and f"step {entry.step}", entry.kind,
            " -> ".join(shown(path, here) for path in (entry.old_path, entry.path) if path),
            origin and f"from {entry.source_branch}@{spell(origin)}",
            ", ".join(f"{number:,} {change}" for change, number in (entry.changes or {}).items()),
            "(rolled back)" * (not entry.in_effect), *(f"[{name}]" for name in entry.savepoints),
        )  # fmt: skip


def _removal(gone: Removal, here: str) -> str:
    path = shown(gone.path, here, gone.file_kind)
    return row(gone.ref, moment(gone.at), gone.actor or "?", gone.kind, path, "(there again)" * gone.exists)


def _entry(entry: Entry, here: str) -> str:
    detail = {"file": count(entry.size, "byte"), "directory": "", "symlink": f"-> {entry.target}"}
    return row(shown(entry.path, here, entry.kind), detail.get(entry.kind, entry.kind))


def _branch(branch: BranchSummary, current: str) -> str:
    return row(
        branch.name, "(current)" * (branch.name == current),
        branch.base and f"from {branch.parent} at {spell(branch.base)}", count(branch.operations, "operation"),
        f"changed {moment(branch.changed_at)}", *(f"mounted at {path}" for path in branch.mounts),
    )  # fmt: skip
