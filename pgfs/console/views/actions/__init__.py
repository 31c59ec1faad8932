"""Whatever changes something is shown first, and then done only if that preview is still current."""

from starlette.responses import RedirectResponse, Response

from pgfs.console.views import Page
from pgfs.console.views.actions import edits, marks
from pgfs.console.views.actions.action import Action
from pgfs.console.visit import Visit
from pgfs.errors import PgfsError, StaleError, UnavailableError

ACTIONS: dict[str, type[Action]] = {
    "/savepoint": marks.Save,
    "/fork": marks.Fork,
    "/delete-savepoint": marks.DeleteSavepoint,
    "/delete-branch": marks.DeleteBranch,
    "/rollback": edits.RollBack,
    "/restore": edits.Restore,
    "/revert": edits.Revert,
    "/merge": edits.Merge,
    "/undo": edits.Undo,
    "/redo": edits.Redo,
}


def preview(visit: Visit, error: PgfsError | None = None) -> Page:
    shown = ACTIONS[visit.route](visit).preview()
    is_stale = isinstance(error, StaleError)
    return Page("action", 409 if error else 200, preview=shown, is_stale=is_stale, error=None if is_stale else error)


def confirm(visit: Visit) -> Page | Response:
    expect, action = visit.needed("expect"), ACTIONS[visit.route](visit)
    try:
        outcome = action.apply(expect)
    except UnavailableError:
        raise
    except PgfsError as error:
        return preview(visit, error)
    return RedirectResponse(visit.url("/", branch=action.branch_afterwards, done=visit.state.remember(outcome)), 303)
