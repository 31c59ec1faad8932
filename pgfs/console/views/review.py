"""A branch before it is merged into this one: its scope, its risk, its checks and its changes."""

from starlette.responses import RedirectResponse, Response

from pgfs.api.branches import forks
from pgfs.api.reading import comparison, timeline
from pgfs.api.runs import branch_review
from pgfs.console import diff_layout
from pgfs.console.views import Page
from pgfs.console.visit import Visit
from pgfs.history.edits.draft import Draft
from pgfs.model.versions import last_shared, spell, tip_of


def review(visit: Visit) -> Page:
    workspace, source = visit.workspace, visit.text("source")
    if source is None:
        return Page(
            "review_choice", branches=[b for b in forks.list_branches(workspace) if b.name != visit.branch_name]
        )
    drafts: list[Draft] = []
    workspace.on_draft, workspace.known_logs = drafts.append, comparison.active_logs(workspace)
    seen = branch_review.assess(workspace, source, visit.flag("ignored"))
    if seen.review.conflicts:
        found = comparison.between(
            visit.history, spell(last_shared(seen.ours, seen.theirs)), spell(seen.review.version)
        )
    else:
        found = comparison.of_draft(workspace, drafts[-1])
    run = visit.state.checks.latest(workspace, source)
    ours, theirs = tip_of(seen.ours), tip_of(seen.theirs)
    changed = comparison.changed_since(workspace, run.seen, ours, theirs) if run and not run.is_running else []
    has_same_terms = bool(run and run.terms == (seen.rules.number, visit.flag("ignored")))
    has_passed_here = run and has_same_terms and run.passed_tree(workspace, theirs)
    origin = timeline.other_branch_of(visit.history, theirs)
    return Page(
        "review",
        review=seen.review,
        rules=seen.rules.policy.review,
        has_passed=has_passed_here or branch_review.has_passed(workspace, seen),
        run=run,
        changed=changed,
        is_current=has_same_terms and not changed,
        ignored=drafts[-1].ignored,
        settling=origin and "@" not in origin and settling_url(visit, origin),
        shown=diff_layout.lay_out(visit, found),
    )


def settling_url(visit: Visit, source: str) -> str:
    """The merge of this branch into the source. It settles their conflicts where a review then sees the result."""
    return visit.url("/merge", branch=source, source=visit.branch_name, settling=True)


def run_checks(visit: Visit) -> Response:
    source, with_ignored = visit.needed("source"), visit.flag("ignored")
    visit.workspace.known_logs = comparison.active_logs(visit.workspace)
    seen = branch_review.assess(visit.workspace, source, with_ignored)
    visit.state.checks.start(visit.workspace, source, with_ignored, seen)
    return RedirectResponse(visit.here(), 303)
