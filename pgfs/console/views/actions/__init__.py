"""The actions that change something. Each is previewed first, and applied only if that preview is still current."""

from starlette.responses import JSONResponse, RedirectResponse, Response

from pgfs.api.reading import overview
from pgfs.console.views import Page
from pgfs.console.views.actions import edits, savepoints_and_forks
from pgfs.console.views.actions.action import ConsoleAction, OutdatedError, require_same_trees
from pgfs.console.visit import Visit
from pgfs.errors import ConflictError, PgfsError, StaleError, UnavailableError
from pgfs.model.paths import spelled

_MOST_WAIVED = 10
ACTIONS: dict[str, type[ConsoleAction]] = {
    "/savepoint": savepoints_and_forks.SavepointAction,
    "/fork": savepoints_and_forks.ForkAction,
    "/delete-savepoint": savepoints_and_forks.DeleteSavepointAction,
    "/delete-branch": savepoints_and_forks.DeleteBranchAction,
    "/rollback": edits.RollbackAction,
    "/restore": edits.RestoreAction,
    "/revert": edits.RevertAction,
    "/merge": edits.MergeAction,
    "/undo": edits.UndoAction,
    "/redo": edits.RedoAction,
}


def preview(visit: Visit, error: PgfsError | None = None) -> Page:
    action = ACTIONS[visit.route](visit)
    shown = action.preview()
    is_blocked = isinstance(error, ConflictError) and any(each.outcome == "blocks" for each in shown.programs)
    is_stale = isinstance(error, StaleError) or is_blocked
    changed = _changed(action, error) if isinstance(error, StaleError) else []
    typed = {field.name: visit.text(field.name) for field in shown.fields}
    waiver = [*action.waived, *changed]
    if shown.expect:
        current = visit.current(shown.expect, visit.route, **shown.parameters)
    else:  # any change may give it something to confirm
        current = visit.current(action.reviewed(visit.history.version("now")).expect)
    return Page(
        "action",
        409 if error else 200,
        preview=shown,
        current=current,
        is_stale=is_stale,
        changed=changed,
        waiver=visit.here(waive=waiver, expect=None, **typed) if 0 < len(changed) <= _MOST_WAIVED else None,
        waived=action.waived,
        error=None if is_stale else error,
    )


def is_current(visit: Visit) -> Response:
    """Tells a page whether it is still current: the preview of `action` if one is named, or else the whole tree."""
    action, expect = ACTIONS.get(visit.text("action") or ""), visit.needed("expect")
    try:
        if action:
            action(visit).require_current(expect)
        else:
            require_same_trees(visit, expect)
    except UnavailableError:
        raise
    except PgfsError:
        return JSONResponse(False)
    return JSONResponse(True)


def _changed(action: ConsoleAction, error: StaleError) -> list[str]:
    """The paths that changed since the preview. Generated directories, and any others if there are too many paths, are
    named in place of their contents.
    """
    if not isinstance(error, OutdatedError):  # a mount's refusal does not list them
        try:
            action.require_current(action.visit.needed("expect"))
        except StaleError as found:
            error = found
    paths = error.paths if isinstance(error, OutdatedError) else ()
    history = action.visit.history
    generated = overview.generated(history, history.version("now"))((path, False) for path in paths)
    changed = {spelled(generated[path].top) if path in generated else path for path in paths}
    for depth in range(max((path.count("/") for path in changed), default=0), 0, -1):
        if len(changed) > _MOST_WAIVED:
            changed = {"/".join(path.split("/")[: depth + 1]) for path in changed}
    return sorted(changed)


def confirm(visit: Visit) -> Page | Response:
    expect, action = visit.needed("expect"), ACTIONS[visit.route](visit)
    try:
        outcome = action.apply(expect)
    except UnavailableError:
        raise
    except PgfsError as error:
        return preview(visit, error)
    return RedirectResponse(visit.url("/", branch=action.branch_afterwards, done=visit.state.remember(outcome)), 303)
