"""The pages that show a diff: between any two refs, or of one task or step."""

import json

from pgfs.api.databases import summaries
from pgfs.api.reading import comparison, timeline
from pgfs.api.steps import step_journal, task_journal
from pgfs.console import diff_layout
from pgfs.console.views import Page
from pgfs.console.visit import Visit
from pgfs.errors import PgfsError, ThinnedError, UnavailableError
from pgfs.model.versions import spell

_SUGGESTED, _LISTED_STEPS = 50, 500

_LISTED_READS = 500


def diff(visit: Visit) -> Page:
    history, new = visit.history, visit.text("to") or "now"
    named = [saved.name for saved in reversed(history.savepoints()) if not saved.automatic]
    old = visit.text("from") or next(iter(named), None)
    refs = ["now", "10m ago", "1 hour ago", *named[:_SUGGESTED]]
    page = Page("diff", old=old, new=new, refs=refs, shown=None, seen=None, error=None)
    if old:
        within, actor = [visit.os_path] * (visit.path != "/"), visit.text("actor")
        try:
            found = comparison.between(
                history, old, new, within, actor=actor, outside_steps=visit.flag("burst"), sandbox=visit.flag("sandbox")
            )
            page.values["shown"] = diff_layout.lay_out(visit, found)
            if new == "now" and found.new:
                page.values["seen"] = comparison.reviewed(visit.workspace, found.new)
        except UnavailableError:
            raise
        except PgfsError as error:  # beside the form, where it can be corrected
            page.status, page.values["error"] = 400, error
    return page


def task(visit: Visit) -> Page:
    (found,) = task_journal.listed(visit.history, visit.needed("number"))
    try:
        shown = diff_layout.lay_out(visit, comparison.of_task(visit.history, found.task))
    except ThinnedError:
        shown = None
    steps = step_journal.steps(visit.history, *found.steps[-_LISTED_STEPS:])
    databases = summaries.of_task(visit.history, found.task) if shown else []
    return Page("task", task=found, shown=shown, steps=steps, databases=databases)


def step(visit: Visit) -> Page:
    visit.needed("number")
    history, number = visit.history, visit.number("number") or 0
    (found,) = step_journal.steps(history, number)
    shown, is_outlived, databases = None, False, []
    if found.files is not None:
        start, end = (history.version(f"step:{number}{mark}") for mark in ("^", ""))
        last = max(end, timeline.reach(history, number) or end)
        old, new, is_outlived = spell(start), spell(last), last > end and bool(found.ended_at)
        shown = diff_layout.lay_out(visit, comparison.between(history, old, new, step=number))
        databases = summaries.of_step(history, number, start, last)
    return Page(
        "step",
        step=found,
        shown=shown,
        databases=databases,
        is_outlived=is_outlived,
        event=timeline.of_step(history, found),
        reads=step_journal.some_reads(history, number, _LISTED_READS),
        effects=step_journal.effects_within(history, number),
        arguments=json.dumps(found.arguments, indent=2, ensure_ascii=False) if found.arguments else None,
    )
