"""Applies an edit atomically, whether or not the branch is mounted."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import msgspec

from pgfs.api import guarding, loans, quotas
from pgfs.daemon import protocol
from pgfs.errors import NoRoomError, UnavailableError
from pgfs.history.diff import Comparison
from pgfs.history.draft import Draft
from pgfs.model import paths, previews
from pgfs.model.edits import EditConflictError, Loan, Programs
from pgfs.model.operations import Caller, Kind
from pgfs.model.reports import Conflict, Edit, Holder
from pgfs.model.text import count
from pgfs.model.versions import tip_of
from pgfs.store import edits, seals, workspaces
from pgfs.store.bodies import Bodies
from pgfs.store.database import persist
from pgfs.store.pins import Pin
from pgfs.store.trees import Trees

if TYPE_CHECKING:
    from pgfs.api.workspace import Workspace

Build = Callable[[Draft], Coroutine[Any, Any, None]]

_DOUBT_SECONDS = 20
_REDRAFT_SECONDS = 30


def apply(
    workspace: "Workspace",
    kind: Kind,
    build: Build,
    dry_run: bool = False,
    expect: str | None = None,
    is_vetted: bool = True,
    programs: Programs = "refuse",
) -> Edit:
    """Writers wait only for the commit, unless they moved the tree while it was drafted: then it is drafted again."""
    expect = previews.checked(expect)
    workspace.require_present()
    workspace.settle()
    call, database, branch = workspace.connection.call, workspace.connection.database, workspace.branch
    caller = workspace.caller()

    def drafted(head: int) -> tuple[Draft, Edit]:
        draft = Draft(database, branch, call(Trees(database, branch.workspace_id).view(head)), kind, caller)
        call(build(draft))
        workspace.on_draft(draft)
        _note_open_files(workspace, draft)
        _require_applicable(draft, expect, dry_run)
        if is_vetted and not dry_run and draft.operations:
            call(guarding.vet(draft))
        if draft.chunks and not dry_run and kind not in ("revert", "undo", "redo"):
            quotas.require_room(workspace, f"the {kind}")
        return draft, call(_preview(draft))

    began, purges = time.monotonic(), call(seals.purges(database, branch.workspace_id))
    draft, report = drafted(call(workspaces.head(database, branch)).version)
    seconds = time.monotonic() - began
    if dry_run or not (draft.operations or draft.is_worth_logging):
        return msgspec.structs.replace(report, dry_run=dry_run)
    holders: list[Holder] = []
    with loans.borrowed(workspace, kind, holders) as (loan, show_life):
        if loan.head != tip_of(draft.view) or call(seals.purges(database, branch.workspace_id)) != purges:
            deadline = time.monotonic() + max(_REDRAFT_SECONDS, 3 * seconds)
            with loans.showing_life(show_life, lambda: deadline):
                draft, report = drafted(loan.head)
            if not (draft.operations or draft.is_worth_logging):
                return report
        else:
            _note_open_files(workspace, draft)
            _require_applicable(draft, expect, dry_run)
        version = call(_commit_with_certainty(draft, loan, show_life))
    return msgspec.structs.replace(report, version=str(version), open_for_writing=holders)


def _note_open_files(workspace: "Workspace", draft: Draft) -> None:
    """New content gets a new inode, so what someone goes on to write to the old one would be lost."""
    daemon, may_cut_off = workspace.daemon(), draft.may_cut_off
    if not (daemon and may_cut_off and (displaced := draft.displaced())):
        return
    for pause in (loans.CLOSING_SECONDS, 0):
        writers = daemon.ask(protocol.ListWriters(), list[tuple[int, Caller]])
        if not (others := {displaced[i]: who for i, who in writers if i in displaced and not may_cut_off(who)}):
            return
        time.sleep(pause)
    draft.conflicts += [
        Conflict(paths.spelled(path), "open", f"{who.process} (pid {who.pid}) has it open for writing")
        for path, who in sorted(others.items())
    ]


def _require_applicable(draft: Draft, expect: str | None, dry_run: bool) -> None:
    previews.require_current(expect, tip_of(draft.view), draft.source)
    if conflicting := {conflict.path for conflict in draft.conflicts}:
        raise EditConflictError(
            f"The {draft.kind} conflicts at {count(len(conflicting), 'path')}, so nothing was changed.",
            "stop the programs that have them open, or cut those off with --theirs"
            if all(conflict.kind == "open" for conflict in draft.conflicts)
            else "settle them in the tree and try again, or let one side win with --ours or --theirs",
            msgspec.structs.replace(_report(draft), changes=[], dry_run=dry_run),
        )


async def _commit_with_certainty(draft: Draft, loan: Loan, show_life: Callable[[], None]) -> int:
    try:
        return await _commit(draft, loan, show_life)
    except NoRoomError:
        raise
    except UnavailableError as error:
        try:
            async with asyncio.timeout(_DOUBT_SECONDS):
                await persist(lambda: workspaces.head(draft.database, draft.branch))
            return await _commit(draft, loan, show_life)
        except (TimeoutError, UnavailableError):
            hint = f"when it is back, pgfs log shows whether the {draft.kind} was made: it is all there, or not at all"
            raise UnavailableError(error.cause, hint) from None


async def _commit(draft: Draft, loan: Loan, show_life: Callable[[], None]) -> int:
    show_life()
    database, branch, header = draft.database, draft.branch, await draft.header()
    if draft.returns_to_source and draft.source:
        return await edits.return_to(database, branch, loan, draft.source, header)
    async with Pin(database, branch.workspace_id, None) if draft.chunks else nullcontext():
        await Bodies(database, branch.workspace_id).store(draft.chunks)
        return await edits.append(database, branch, loan, [header, *draft.operations], draft.bodies, show_life)


async def _preview(draft: Draft) -> Edit:
    if not (draft.returns_to_source and draft.source):
        return _report(draft)
    comparison = Comparison(draft.database, draft.branch.workspace_id, draft.view, await draft.trees.view(draft.source))
    return msgspec.structs.replace(_report(draft), changes=await comparison.differences())


def _report(draft: Draft) -> Edit:
    changes = [] if draft.kind == "init" else draft.changes()
    head = tip_of(draft.view)
    return Edit(
        draft.kind, str(head), None if draft.source is None else str(draft.source), None,
        previews.seen(head, draft.source),
        changes, [], draft.conflicts, draft.ignored, draft.repositories_left, draft.reversed_kind,
        draft.reversed_step, draft.steps, [], draft.warnings,
    )  # fmt: skip
