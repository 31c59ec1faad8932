"""The tools that only read: savepoints, tasks, steps, log, ls, branches, diff and read."""

import codecs
import json
import shlex
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from typing import Annotated, Any

from msgspec import Meta

from pgfs.api.branches import forks
from pgfs.api.databases import summaries
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.reading import comparison, log, log_folding, overview
from pgfs.api.reading.log import E
from pgfs.api.reading.task_summaries import summarised
from pgfs.api.steps import step_journal, task_journal
from pgfs.errors import UsageError
from pgfs.mcp import results
from pgfs.mcp.results import change, clipped, given, paged, row, shown
from pgfs.mcp.tool import Limit, Offset, Tool
from pgfs.model.branches import BranchSummary
from pgfs.model.databases import described
from pgfs.model.git.patches import Patch
from pgfs.model.history import Entry, LogEntry, Removal
from pgfs.model.overview import Folded, ref_before
from pgfs.model.savepoints import Savepoint
from pgfs.model.steps import Step
from pgfs.model.tasks import Task
from pgfs.model.versions import spell
from pgfs.util.text import count, moment

_SUBJECT_BYTES = 300
_MOST_STEPS = 500
"""A result never has room for more."""
_OPENER = '"expand": true shows them'

Exclude = Annotated[tuple[str, ...], Meta(description="Leave out what matches these .gitignore patterns.")]
NoIgnored = Annotated[bool, Meta(description="Leave out .git and what git ignores.")]
Expand = Annotated[bool, Meta(description="Show each generated file.")]


class SavepointsTool(Tool, frozen=True):
    """List the savepoints, newest first. Each name is a ref."""

    offset: Offset = 0
    limit: Limit = 50

    def run(self, workspace: WorkspaceHandle) -> str:
        found = workspace.history().savepoints()
        return paged(map(_savepoint, reversed(found)), self.offset, self.limit, len(found))


class TasksTool(Tool, frozen=True):
    """List the tasks, newest first, each with its changes in brief. A task is one prompt with all its steps. diff and
    revert take its number.
    """

    actor: Annotated[str | None, Meta(description="Only this actor's tasks.")] = None
    offset: Offset = 0
    limit: Limit = 10

    def run(self, workspace: WorkspaceHandle) -> str:
        history, limit = workspace.history(), min(self.limit, _MOST_STEPS)
        found = task_journal.listed(history, actor=self.actor, limit=self.offset + limit + 1)[::-1]
        wanted, allowance = range(self.offset, self.offset + limit), summaries.for_listing()
        lines = (_task(summarised(history, task, allowance)) if n in wanted else "" for n, task in enumerate(found))
        listed = paged(lines, self.offset, limit)
        return f"You are {workspace.caller().actor or 'an unknown actor'}, on {workspace.branch}.\n{listed}"


class StepsTool(Tool, frozen=True):
    """List the steps, newest first, and say which actor you are. A step is one tool call or one `pgfs run`. Use this to
    find the number for revert. To see a step's changes, diff from step:N^ to step:N.
    """

    actor: Annotated[str | None, Meta(description="Only this actor's steps.")] = None
    reads: Annotated[int | None, Meta(description="Instead, list the files that this step read.")] = None
    offset: Offset = 0
    limit: Limit = 20

    def run(self, workspace: WorkspaceHandle) -> str:
        limit = min(self.limit, _MOST_STEPS)
        history = workspace.history()
        if self.reads is not None:
            read, here = sorted({each.path for each in step_journal.reads(history, self.reads)}), workspace.path(".")
            return paged((shown(path, here) for path in read), self.offset, self.limit, len(read))
        found = step_journal.steps(history, actor=self.actor, limit=self.offset + limit + 1)
        generated = overview.generated_by_step(history, found[: max(len(found) - self.offset, 0)])
        listed = paged((_step(step, generated.get(step.step, 0)) for step in reversed(found)), self.offset, limit)
        return f"You are {workspace.caller().actor or 'an unknown actor'}, on {workspace.branch}.\n{listed}"


class LogTool(Tool, frozen=True):
    """List file changes and who made them, newest first. Each line starts with a ref for the tree just after the
    change; with `deleted`, a ref that still has the file.
    """

    explains_refs = True

    path: Annotated[str | None, Meta(description="Only this file or directory, including under earlier names.")] = None
    actor: Annotated[str | None, Meta(description="Only this actor's work.")] = None
    since: Annotated[str | None, Meta(description="Only after this ref.")] = None
    until: Annotated[str | None, Meta(description="Only up to this ref.")] = None
    deleted: Annotated[bool, Meta(description="List only deleted files.")] = False
    exclude: Exclude = ()
    no_ignored: NoIgnored = False
    expand: Expand = False
    offset: Offset = 0
    limit: Limit = 50

    def run(self, workspace: WorkspaceHandle) -> str:
        history, here, path = workspace.history(), workspace.path("."), self.path and given(self.path)
        pinned = {} if self.until else {"until": spell(history.version("now"))}
        until = self.until or pinned["until"]
        options: dict[str, Any] = {"actor": self.actor, "since": self.since, "until": until}
        options |= {"exclude": self.exclude, "ignored": not self.no_ignored}

        def folded(entries: Iterable[E]) -> Iterable[E | Folded[E]]:
            return entries if self.expand else log_folding.fold(history, entries, path and history.tree_path(path))

        if self.deleted:
            lines: Iterator[str] = (_removal(gone, here) for gone in folded(log.deleted(history, path, **options)))
        else:
            lines = _operations(folded(log.log(history, path, **options)), here)
        return paged(lines, self.offset, self.limit, None, **pinned)


class LsTool(Tool, frozen=True):
    """List a directory as it was at a ref, or as it is on another branch."""

    explains_refs = True

    ref: str
    path: str = "."
    offset: Offset = 0
    limit: Limit = 500

    def run(self, workspace: WorkspaceHandle) -> str:
        history, here = workspace.history(), workspace.path(".")
        version = spell(history.version(self.ref))
        found = history.ls(self.ref, given(self.path))
        return paged((_entry(entry, here) for entry in found), self.offset, self.limit, len(found), ref=version)


class BranchesTool(Tool, frozen=True):
    """List the branches, newest first. Each name is a ref."""

    offset: Offset = 0
    limit: Limit = 50

    def run(self, workspace: WorkspaceHandle) -> str:
        found = forks.list_branches(workspace)
        lines = (_branch(branch, workspace.branch.name) for branch in reversed(found))
        return paged(lines, self.offset, self.limit, len(found))


def _savepoint(saved: Savepoint) -> str:
    metadata = saved.metadata and json.dumps(saved.metadata, ensure_ascii=False)
    who = row(saved.actor, "(automatic)" * saved.automatic)
    return row(saved.name, spell(saved.version), moment(saved.created_at), who, saved.message, metadata)


def _task(task: Task) -> str:
    return row(
        f"task {task.task}", moment(task.started_at), task.actor or "?", count(len(task.steps), "step"),
        f"({task.fate})" * (task.fate != "standing"), clipped(task.title, _SUBJECT_BYTES),
        f"changes: {clipped(task.summary, _SUBJECT_BYTES)}",
    )  # fmt: skip


def _step(step: Step, generated: int) -> str:
    status = f"{step.status} ({step.exit_status})" if step.exit_status else step.status
    subject = step.command or (json.dumps(step.arguments, ensure_ascii=False) if step.arguments else "")
    return row(
        f"step {step.step}", moment(step.started_at), step.actor or "?", status, f"{step.risk} risk",
        "thinned" if step.files is None else count(step.files - generated, "file"),
        generated and f"(+{generated:,} generated)", step.tool,
        clipped(subject, _SUBJECT_BYTES), f"(task {step.task})",
    )  # fmt: skip


def _operations(entries: Iterable[LogEntry | Folded[LogEntry]], here: str) -> Iterator[str]:
    """A run of writes to one file takes one line."""

    def run_of(entry: LogEntry | Folded[LogEntry]) -> object:
        if isinstance(entry, Folded):
            return entry.entries[0].version
        folds = entry.kind == "write" and not entry.savepoints
        return (entry.path, entry.pid, entry.step, entry.in_effect, entry.branch) if folds else entry.version

    for _, run in groupby(entries, run_of):
        if isinstance(entry := next(run), Folded):
            last = entry.entries[0]
            yield row(
                spell(last.version), moment(last.at), last.actor or "?", last.step and f"step {last.step}",
                _folded(entry, here), "(rolled back)" * (not last.in_effect), *(f"[{n}]" for n in last.savepoints),
            )  # fmt: skip
            continue
        origin = entry.source or entry.target
        yield row(
            spell(entry.version), moment(entry.at), entry.actor or "?", entry.step and f"step {entry.step}", entry.kind,
            ", ".join(described(name, entry.change or "modified") for name in entry.databases)
            or " -> ".join(shown(path, here) for path in (entry.old_path, entry.path) if path),
            origin and f"from {entry.source_branch}@{spell(origin)}",
            ", ".join(f"{number:,} {change}" for change, number in (entry.changes or {}).items()),
            "(rolled back)" * (not entry.in_effect), *(f"[{name}]" for name in entry.savepoints),
        )  # fmt: skip


def _folded(fold: Folded[E], here: str) -> str:
    return f"{shown(fold.path, here, 'directory')}: {fold.summary}; {_OPENER}"


def _removal(gone: Removal | Folded[Removal], here: str) -> str:
    if isinstance(gone, Folded):
        last = gone.entries[0]
        return row(ref_before(gone), moment(last.at), last.actor or "?", _folded(gone, here))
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


_LARGEST_COMPARED = 2 << 20
"""Comparing by line takes many times a file's size in memory."""


class DiffTool(Tool, frozen=True):
    """Show the differences between two trees as a git patch, including untracked files. Sources come first, and ignored
    files get a line for each directory. If many files may have changed, start with names_only.
    """

    explains_refs = True

    old: Annotated[str | None, Meta(description="A ref; by default the latest savepoint.")] = None
    new: Annotated[str, Meta(description="A ref.")] = "now"
    task: Annotated[int | None, Meta(description="In place of old and new: this task's own changes.")] = None
    paths: Annotated[tuple[str, ...], Meta(description="Only these files and directories.")] = ()
    exclude: Exclude = ()
    no_ignored: NoIgnored = False
    expand: Expand = False
    names_only: Annotated[bool, Meta(description="List the paths, without their content.")] = False
    offset: Annotated[int, Meta(ge=0, description="How many paths to skip.")] = 0
    line: Annotated[int, Meta(ge=0, description="How many lines of the first path's patch to skip.")] = 0

    def run(self, workspace: WorkspaceHandle) -> str:
        history, here = workspace.history(), workspace.path(".")
        chosen = history.path_filter([given(path) for path in self.paths], self.exclude, not self.no_ignored)
        refs = {"old": self.old, "new": self.new} if self.task is None else {}
        pinned = {side: spell(history.version(ref)) for side, ref in refs.items() if ref is not None}
        old, new = pinned.get("old", self.old), pinned.get("new", self.new)
        compared = history.compare(old, new, chosen.given, True, False, self.task)
        changes = comparison.filtered(history, compared, chosen)
        found = overview.of(history, changes.differences, changes.old, changes.new, compared.within)
        listed = found.first(changes.differences) if self.expand else found.shown
        folded = [] if self.expand else list(results.folded_lines(found, _OPENER))
        if not self.names_only:
            return self._patches(changes.patches(listed[self.offset :]), folded, len(listed), here, pinned)
        if not (lines := [change(each, here) for each in listed] + folded):
            return "No differences."
        return results.paged(lines, self.offset, len(lines), len(lines), **pinned)

    def _patches(
        self, patches: Iterator[Patch], folded: list[str], total: int, here: str, pinned: dict[str, str]
    ) -> str:
        """The folded lines count as one more path, after the `total` others."""
        page = results.ResultPage()
        sections = chain((_lines(patch, here) for patch in patches), [folded] * (self.offset <= total))
        for offset, lines in enumerate(sections, self.offset):
            for line, text in islice(enumerate(lines), self.line * (offset == self.offset), None):
                if not page.add(text):
                    left_out = "the rest of the patch, whose paths names_only lists"
                    return "\n".join([*page.lines, results.continuation(left_out, **pinned, offset=offset, line=line)])
        return "\n".join(page.lines) or ("No more differences." if self.offset or self.line else "No differences.")


def _lines(patch: Patch, here: str) -> Iterator[str]:
    old, new = (side.size if side else 0 for side in (patch.old, patch.new))
    if max(old, new) > _LARGEST_COMPARED and not patch.keeps_content:
        yield f"# {change(patch.difference, here)}: {old:,} -> {new:,} bytes, too large to compare; read shows parts"
        return
    if not patch.is_complete(exact_modes=True):
        yield f"# {change(patch.difference, here)}"
    for raw in patch.lines(binary=False, exact_modes=True):
        yield raw.removesuffix(b"\n").decode(errors="backslashreplace")


_LONGEST_CHARACTER = 4
_CONTINUATIONS = bytes(range(0x80, 0xC0))


class ReadTool(Tool, frozen=True):
    """Read a text file as it was at a ref, or as it is on another branch. The first line of the result says which
    bytes follow it.
    """

    explains_refs = True

    ref: str
    path: str
    offset: Annotated[int, Meta(ge=0, description="The byte to start at.")] = 0
    limit: Annotated[int, Meta(ge=_LONGEST_CHARACTER, description="The most bytes to return.")] = results.BODY_BYTES

    def run(self, workspace: WorkspaceHandle) -> str:
        length = min(self.limit, results.BODY_BYTES)
        file = workspace.history().open(self.ref, given(self.path))
        entry, version, size = file.entry, spell(file.version), file.entry.size
        subject = results.clipped(f"{shown(entry.path, workspace.path('.'))} at {version}")
        if entry.target:
            return f"{subject} is a symlink to {entry.target}"
        if entry.kind != "file":
            raise UsageError(f"{subject} is a {entry.kind}.", "ls describes it")
        if self.offset > size:
            raise UsageError(f"{subject} has only {count(size, 'byte')}.", "give a smaller offset")
        raw = file.read(self.offset, length)
        # An offset may fall inside a character.
        start = self.offset + (min(len(raw) - len(raw.lstrip(_CONTINUATIONS)), 3) if self.offset else 0)
        text = _text(raw[start - self.offset :], is_last=self.offset + len(raw) == size)
        if text is None:
            command = shlex.join(["pgfs", "cat", version, self.path])
            return f"{subject} is binary, or not UTF-8, and has {count(size, 'byte')}. In the shell: {command} > FILE"
        end = start + len(text.encode())
        more = " " + results.continuation(count(size - end, "byte"), ref=version, offset=end) if end < size else ""
        return f"{subject}, bytes {start} to {end} of {size}.{more}\n{text}"


def _text(raw: bytes, is_last: bool) -> str | None:
    """The text up to the last whole line, or failing that the last whole character. None if it is not UTF-8 text."""
    if b"\0" in raw:
        return None
    whole_lines = raw if is_last else raw[: raw.rfind(b"\n") + 1]
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(whole_lines or raw, final=is_last)
    except UnicodeDecodeError:
        return None
