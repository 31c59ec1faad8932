"""Applies an edit atomically, whether or not the branch is mounted."""

import asyncio
import time
import uuid
from collections.abc import Callable, Coroutine, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from pgfs.api import policy_checks
from pgfs.api.edits import blocking_programs, lease_delegation
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.limits import quotas
from pgfs.daemon.control import protocol, siblings
from pgfs.errors import NoRoomError, UnavailableError
from pgfs.history.builds.edit_times import choose_times
from pgfs.history.edits import affected_files, draft_patches, log_files, removals
from pgfs.history.edits.draft import Draft
from pgfs.history.edits.previews import past_housekeeping
from pgfs.history.git import events
from pgfs.model import conflict_choices, previews
from pgfs.model.changes import Conflict, Edit
from pgfs.model.edits import EditConflictError, Loan, Programs
from pgfs.model.operations import Kind
from pgfs.model.programs import Program, mentioning, refusal
from pgfs.model.versions import View, tip_of
from pgfs.store import workspaces
from pgfs.store.content.file_content import FileContent
from pgfs.store.log import appender, seals
from pgfs.store.pg.database import persist
from pgfs.store.pins import Pin
from pgfs.store.private_server.disk_space import on_disk
from pgfs.store.trees import Trees
from pgfs.util.text import count

Build = Callable[[Draft], Coroutine[Any, Any, None]]

_DOUBT_SECONDS = 20
_REDRAFT_SECONDS = 30

T = TypeVar("T")


class Prepared(NamedTuple):
    """An edit that its caller has drafted already. `build` is then needed only if the branch has changed since."""

    draft: Draft
    base: appender.Base


def apply(
    workspace: WorkspaceHandle,
    kind: Kind,
    build: Build,
    dry_run: bool = False,
    expect: str | None = None,
    checks_policy: bool = True,
    programs: Programs = "refuse",
    prepared: Prepared | None = None,
) -> Edit:
    """Drafts an edit with `build`, checks it, and commits it in one transaction.

    Writers wait only during the commit. If they changed the tree while the edit was drafted, it is drafted again, and
    this time they wait for that too.
    """
    if prepared and prepared.base.is_free and not workspace.daemon():
        if (made := apply_if_free(workspace, *prepared)) is not None:
            return made
        prepared = None
    expect = previews.checked(expect)
    workspace.require_writable()
    workspace.flush()
    call, database, branch = workspace.connection.call, workspace.connection.database, workspace.branch
    caller = workspace.caller()
    open_logs = set(workspace.known_logs)  # a file still counts as a log after this edit stops its program

    def checked(draft: Draft, programs: Programs) -> tuple[protocol.FindPrograms, list[Program]]:
        question = blocking_programs.question_about(workspace, draft, programs)
        found = blocking_programs.find(workspace, question) + blocking_programs.mounts_in_the_way(
            workspace, draft, programs
        )
        current = call(past_housekeeping(database, branch.workspace_id, expect, tip_of(draft.view), draft.source))
        _require_applicable(draft, found, current, dry_run)
        return question, found

    def drafted(
        head: int, ready: Draft | None = None, overruled: Sequence[str] = ()
    ) -> tuple[Draft, protocol.FindPrograms, Edit]:
        draft = ready or Draft(database, branch, call(Trees(database, branch.workspace_id).view(head)), kind, caller)
        open_logs.update(call(log_files.among(draft, files := blocking_programs.list_open_files(workspace))))
        draft.open_logs, draft.mount, draft.overruled = open_logs, workspace.root(), overruled
        if not ready:
            call(build(draft))
        if draft.returns_to_source and draft.source:
            draft.removals = call(removals.for_tree(database, branch, call(draft.trees.view(draft.source)), draft.view))
        call(affected_files.drop_stale_locks(draft, files))
        workspace.on_draft(draft)
        question, found = checked(draft, programs)
        if checks_policy and not dry_run and draft.operations:
            call(policy_checks.check_edit(draft))
        _require_room(workspace, draft, checks_quota=not dry_run)
        if not dry_run:
            call(choose_times(draft))
        return draft, question, msgspec.structs.replace(call(_preview(draft)), programs=found)

    began, purges = time.monotonic(), call(seals.purges(database, branch.workspace_id))
    head = call(workspaces.head(database, branch)).version
    is_current = prepared and (tip_of(prepared.base.view), prepared.base.purges) == (head, purges)
    draft, question, report = drafted(head, prepared.draft if prepared and is_current else None)
    seconds = time.monotonic() - began
    if dry_run or not (draft.operations or draft.is_worth_logging):
        return msgspec.structs.replace(report, dry_run=dry_run)
    require_clear(report, programs)
    returned: list[protocol.Returned] = []
    if ending := [program for program in report.programs if program.outcome != "forced"]:
        expect = None  # the programs write as they exit, so the preview no longer matches
    source = draft.source if draft.returns_to_source else None
    borrow = protocol.Borrow(clear=question if ending else None, changed=draft.changed_directories(), source=source)
    with lease_delegation.borrowed(workspace, kind, borrow, returned) as (loan, heartbeat), mentioning(ending):
        if loan.head != tip_of(draft.view) or call(seals.purges(database, branch.workspace_id)) != purges:
            deadline = time.monotonic() + max(_REDRAFT_SECONDS, 3 * seconds)
            with lease_delegation.sending_heartbeats(heartbeat, lambda: deadline):
                try:
                    draft, _, report = drafted(loan.head)
                except EditConflictError as error:
                    if not (saved := blocking_programs.saved_on_exit(workspace, error.edit)):
                        raise
                    draft, _, report = drafted(loan.head, overruled=saved)
            late = report.programs
        else:
            _, late = checked(draft, programs)
        # Programs that have appeared since cannot be stopped now: they could not exit while their writes wait.
        late = [each if each.outcome == "forced" else msgspec.structs.replace(each, outcome="blocks") for each in late]
        require_clear(msgspec.structs.replace(report, programs=late), programs)
        report = msgspec.structs.replace(report, programs=ending + late)
        if draft.operations or draft.is_worth_logging:
            draft.set_times()
            version = call(_with_certainty(draft, partial(_commit, draft, loan, heartbeat)))
            report = msgspec.structs.replace(report, version=str(version))
    draft.new_times.wait()
    holders, problems, services = msgspec.structs.astuple(returned[0] if returned else protocol.Returned())
    return msgspec.structs.replace(
        report, open_for_writing=holders, warnings=report.warnings + problems, programs=report.programs + services
    )


def apply_if_free(workspace: WorkspaceHandle, draft: Draft, base: appender.Base) -> Edit | None:
    """Commits a small edit of a branch that has no writer, without waiting in line. None if that cannot be done."""
    if not draft.operations:
        return _report(draft)
    if not appender.is_small(draft.operations, draft.generations, draft.chunks):
        return None
    workspace.on_draft(draft)
    _require_room(workspace, draft, checks_quota=base.has_rules)
    writer, attempts = uuid.uuid4(), 0

    async def commit() -> int | None:
        nonlocal attempts
        attempts += 1
        operations = [await draft.header(), *draft.operations]
        head = await appender.append_if_free(
            draft.database, draft.branch, base, writer, operations, draft.generations, draft.chunks
        )
        if head is None and attempts > 1:  # the first attempt may still reach the server, so it is not drafted again
            raise UnavailableError("The connection to the database failed during the commit.", "")
        return head

    async def checked_and_committed() -> Edit | None:
        if base.has_rules or any(op.kind == "unlink" for op in draft.operations):  # the brake is on by default
            await policy_checks.check_edit(draft)
        await choose_times(draft)
        report = await _preview(draft)
        draft.set_times()
        head = await _with_certainty(draft, commit)
        return None if head is None else msgspec.structs.replace(report, version=str(head))

    if made := workspace.connection.call(checked_and_committed()):
        siblings.catch_up(draft.branch)
    return made


def _require_room(workspace: WorkspaceHandle, draft: Draft, checks_quota: bool) -> None:
    """Taking back and deleting must work on a full disk, and beyond the quota."""
    is_write = draft.kind == "edit" and any(op.kind in ("create", "mkdir", "write") for op in draft.operations)
    if checks_quota and (is_write or (draft.chunks and draft.kind not in ("edit", "revert", "undo", "redo"))):
        quotas.require_room(workspace, f"the {draft.kind}")
    if (disk := draft.database.disk) and draft.operations:
        size = on_disk(sum(map(len, draft.chunks.values())), len(draft.operations))
        disk.require(size, "The edit") if is_write else disk.require_spare(size)


def require_clear(edit: Edit, programs: Programs) -> None:
    """Raises EditConflictError if a running program blocks the edit. `edit` may be the report of a dry run."""
    if error := refusal(edit.kind, edit.programs, programs != "refuse"):
        conflicts = [Conflict(p.path, "open", p.objection()) for p in edit.programs if p.outcome == "blocks"]
        refused = msgspec.structs.replace(edit, changes=[], conflicts=conflicts, dry_run=False)
        raise EditConflictError(error.cause, error.hint, refused)


def _require_applicable(draft: Draft, found: list[Program], expect: str | None, dry_run: bool) -> None:
    previews.require_current(expect, tip_of(draft.view), draft.source)
    writers = [program for program in found if program.reason == "writing" and program.outcome == "blocks"]
    conflicts = [conflict_choices.explained(each, draft.kind) for each in draft.conflicts]
    conflicts += [Conflict(p.path, "open", f"{p.name()} has it open for writing") for p in writers]
    settling = "let one side win with --ours or --theirs, or merge those files by hand and then add --ours"
    if draft.kind in conflict_choices.TAKING_BACK:
        has_files = any(conflict.kind != "database" for conflict in draft.conflicts)
        settling = conflict_choices.HINT if has_files else conflict_choices.DATABASE_HINT
    if conflicting := {conflict.path for conflict in conflicts}:
        raise EditConflictError(
            f"The {draft.kind} conflicts at {count(len(conflicting), 'path')}, so nothing was changed.",
            settling
            if draft.conflicts
            else "stop the programs that have them open, or add --stop-programs; --force cuts them off",
            msgspec.structs.replace(_report(draft), changes=[], conflicts=conflicts, dry_run=dry_run, programs=found),
        )


async def _with_certainty(draft: Draft, commit: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """If the connection fails during the commit, waits for the database and repeats the commit, which is safe."""
    try:
        return await commit()
    except NoRoomError:
        raise
    except UnavailableError as error:
        try:
            async with asyncio.timeout(_DOUBT_SECONDS):
                await persist(lambda: workspaces.head(draft.database, draft.branch))
            return await commit()
        except (TimeoutError, UnavailableError):
            hint = f"when it is back, pgfs log shows whether the {draft.kind} was made: it is all there, or not at all"
            raise UnavailableError(error.cause, hint) from None


async def _commit(draft: Draft, loan: Loan, heartbeat: Callable[[], None]) -> int:
    heartbeat()
    database, branch, header = draft.database, draft.branch, await draft.header()
    if draft.returns_to_source and draft.source:
        return await appender.return_to(database, branch, loan, draft.source, header)
    async with Pin(database, branch.workspace_id, None) if draft.chunks else nullcontext():
        await FileContent(database, branch.workspace_id).store(draft.chunks)
        return await appender.append(database, branch, loan, [header, *draft.operations], draft.generations, heartbeat)


async def _preview(draft: Draft) -> Edit:
    if not (draft.returns_to_source and draft.source):
        report = _report(draft)
        return await _with_repositories(draft, report, partial(draft_patches.new_content, draft))
    target = await draft.trees.view(draft.source)
    changes = await removals.changes(draft.database, draft.branch.workspace_id, draft.view, target, draft.removals)
    return await _with_repositories(draft, msgspec.structs.replace(_report(draft), changes=changes), target)


async def _with_repositories(draft: Draft, report: Edit, new: View | events.Drafted) -> Edit:
    found = await events.between(draft.database, draft.branch.workspace_id, report.changes, draft.view, new)
    return msgspec.structs.replace(report, repositories=found)


def _report(draft: Draft) -> Edit:
    changes = [] if draft.kind == "init" else draft.changes()
    head = tip_of(draft.view)
    left, fate = (draft.left_out, "left unchanged") if draft.left_out else (draft.removals.left_out, "left out")
    return Edit(
        draft.kind, str(head), None if draft.source is None else str(draft.source), None,
        previews.seen(head, draft.source),
        changes, [], draft.conflicts, draft.ignored, draft.repositories_left, draft.reversed_kind,
        draft.reversed_step, draft.steps, [], draft.warnings + draft.git_notes + left.warnings(fate),
        left_out=left.spelled(),
    )  # fmt: skip
