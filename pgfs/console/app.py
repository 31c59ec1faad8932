"""The routes. A view is a plain function, which runs in a thread, as the service layer blocks."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from pgfs.console import rendering
from pgfs.console.access import NO_TOKEN, AccessCheck, Keys
from pgfs.console.state import ConsoleState, Outcome
from pgfs.console.views import Page, actions, approvals, branches, diffs, file_browser, review, storage, timeline
from pgfs.console.visit import Visit
from pgfs.errors import (
    ConflictError,
    LockedError,
    PgfsError,
    RefusedError,
    ThinnedError,
    UnavailableError,
    UsageError,
    of_system,
)

log = logging.getLogger(__name__)

View = Callable[[Visit], Page | Response]

_LARGEST_FORM = 1 << 16
_STATUSES = (
    (UsageError, 400),
    (RefusedError, 403),
    (FileNotFoundError, 404),
    (ConflictError, 409),
    (ThinnedError, 410),
    (LockedError, 423),
    (UnavailableError, 503),
)


class _Views(NamedTuple):
    get: View
    post: View | None = None


def _pulse(visit: Visit) -> Response:
    found = rendering.pulse_of(visit)
    return JSONResponse({"stamp": found.stamp, "approvals": found.approvals})


ROUTES = {
    "/": _Views(timeline.timeline),
    "/task": _Views(diffs.task),
    "/step": _Views(diffs.step),
    "/diff": _Views(diffs.diff),
    "/files": _Views(file_browser.browse),
    "/versions": _Views(file_browser.versions),
    "/blame": _Views(file_browser.blamed),
    "/deleted": _Views(file_browser.deleted),
    "/search": _Views(file_browser.search),
    "/raw": _Views(file_browser.raw),
    "/branches": _Views(branches.branches),
    "/review": _Views(review.review, review.run_checks),
    "/approvals": _Views(approvals.approvals, approvals.answer),
    "/storage": _Views(storage.storage),
    "/pulse": _Views(_pulse),
    "/current": _Views(actions.is_current),
    **{route: _Views(actions.preview, actions.confirm) for route in actions.ACTIONS},
}


def build(state: ConsoleState, keys: Keys) -> ASGIApp:
    async def answer(request: Request) -> Response:
        views, form = ROUTES[request.scope["path"]], None
        if request.method == "POST":
            form = await _form(request)
            if not keys.is_token(form.pop("token", None) or request.query_params.get("token")):
                return PlainTextResponse(NO_TOKEN, 401)
        visit = Visit(state, request.scope["path"], dict(request.query_params), form)
        view = views.post if views.post and form is not None else views.get
        return await run_in_threadpool(_show, view, visit, _came_from(request, visit))

    def astray(request: Request, error: Any) -> Response:
        cause = "There is no such page." if error.status_code == 404 else f"{error.detail}."
        return rendering.failure(
            Visit(state, "/", {}, None), PgfsError(cause, "start from the timeline"), error.status_code
        )

    routes = [Route(path, answer, methods=["GET", "POST"][: 1 + bool(each.post)]) for path, each in ROUTES.items()]
    assets = Starlette(routes=[Mount("/assets", StaticFiles(packages=[("pgfs.console", "assets")]))])
    return AccessCheck(Starlette(routes=routes, exception_handlers={HTTPException: astray}), assets, keys)


async def _form(request: Request) -> dict[str, str]:
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > _LARGEST_FORM:
            raise HTTPException(413, f"A form may have at most {_LARGEST_FORM >> 10} KiB")
    return dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))


def _came_from(request: Request, visit: Visit) -> Visit | None:
    """The console's page from which a person followed a link or sent a form, to which an error returns."""
    origin, referrer = f"http://{request.headers['host']}/", request.headers.get("referer", "")
    if request.headers.get("sec-fetch-mode") != "navigate" or not referrer.startswith(origin):
        return None
    if (shown := visit.state.outcomes.get(visit.query.get("done", ""))) and shown.error:
        return None  # that page fails too
    page = urlsplit(referrer)
    return Visit(visit.state, page.path, dict(parse_qsl(page.query)), None) if page.path in ROUTES else None


def _show(view: View, visit: Visit, came_from: Visit | None) -> Response:
    pulse = None
    try:
        pulse = None if view in (_pulse, actions.is_current, file_browser.raw) else rendering.pulse_of(visit)
        shown = view(visit)
        if isinstance(shown, Response):
            return shown
        return rendering.render(visit, shown.template, pulse, shown.status, **shown.values)
    except PgfsError as error:
        if came_from and not isinstance(error, UnavailableError):
            return RedirectResponse(came_from.here(done=visit.state.remember(Outcome("", [], [], error))), 303)
        usual = 404 if type(error) is PgfsError else 500
        status = next((code for kind, code in _STATUSES if isinstance(error, kind)), usual)
        return rendering.failure(visit, error, status, None if status == 503 else pulse)
    except OSError as error:
        return rendering.failure(visit, of_system(error), 500)
    except Exception as error:
        log.exception("%s failed", visit.route)
        return rendering.failure(visit, PgfsError(f"pgfs has a bug: {error!r}.", "report the console's output"), 500)
