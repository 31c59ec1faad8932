"""The page of the steps and paused actors that are waiting for approval."""

from starlette.responses import RedirectResponse, Response

from pgfs.api import policy_checks
from pgfs.api.steps import step_journal
from pgfs.console.state import Outcome
from pgfs.console.views import Page
from pgfs.console.visit import Visit

_RECENT, _SEARCHED = 20, 1000


def approvals(visit: Visit) -> Page:
    waiting = policy_checks.approvals(visit.workspace)
    numbers = [each.step for each in waiting if each.step]
    latest = reversed(policy_checks.decisions(visit.workspace, limit=_SEARCHED))
    return Page(
        "approvals",
        waiting=waiting,
        steps={step.step: step for step in step_journal.steps(visit.history, *numbers)} if numbers else {},
        recent=[each for each in latest if each.verdict not in ("allowed", "waiting")][:_RECENT],
    )


def answer(visit: Visit) -> Response:
    visit.needed("id")
    decision = policy_checks.approve(visit.workspace, visit.number("id") or 0, deny=visit.flag("deny"))
    summary = f"{decision.verdict.capitalize()}: {decision.action}"
    return RedirectResponse(visit.url("/approvals", done=visit.state.remember(Outcome(summary, [], []))), 303)
