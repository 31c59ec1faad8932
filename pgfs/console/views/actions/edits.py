"""The actions that rewrite the tree."""

import re
from abc import abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from typing import cast
from urllib.parse import quote

from pgfs.api import policy_checks
from pgfs.api.branches import rollbacks
from pgfs.api.edits import merge_restore_undo, revert_replay
from pgfs.api.edits.blocking_programs import list_open_files
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.reading import comparison, timeline
from pgfs.api.steps import step_journal, task_journal
from pgfs.console import diff_layout
from pgfs.console.state import Link, Outcome
from pgfs.console.views.actions import programs
from pgfs.console.views.actions.action import (
    ConsoleAction,
    Contested,
    OutdatedError,
    Preview,
    parsed,
    require_same_trees,
)
from pgfs.console.views.review import settling_url
from pgfs.console.visit import Visit
from pgfs.history.edits.actions import Direction
from pgfs.history.edits.draft import Draft
from pgfs.model import paths
from pgfs.model.changes import Edit, Effect, Rollback
from pgfs.model.edits import EditConflictError, Inverses, Side, checked_side, name_of_reversed, taking_back
from pgfs.model.limits import LAYER_FILES
from pgfs.model.previews import Reviewed
from pgfs.model.programs import written_on_exit
from pgfs.model.timeline import Event
from pgfs.model.versions import spell, tip_of
from pgfs.util.text import count, listed, moment, shortened

_LISTED = 10
_MOST_CONTESTED = 100
_SIDES: tuple[Side, Side] = ("ours", "theirs")


class RollbackAction(ConsoleAction):
    def preview(self) -> Preview:
        plan = self._roll_back(dry_run=True)
        found = comparison.between(self.visit.history, spell(plan.before), spell(plan.target))
        databases = [each for each in plan.changes or () if each.kind == "database"]
        found = found._replace(differences=found.differences + databases)
        layer = sum(paths.is_within(paths.in_tree(each.path), [LAYER_FILES.encode()]) for each in plan.changes or ())
        sandbox = f"It also takes back {count(layer, 'change')} in the sandbox, and stops its newer programs."
        seen = self.reviewed(int(plan.before), int(plan.target))
        has_work = plan.operations_undone or plan.operations_restored
        shown = Preview(
            f"Roll back to {plan.ref}",
            "Roll back",
            "The whole tree goes back, whoever changed it since. Nothing is lost: this can be undone.",
            f"{programs.pids(plan.programs)}/{seen.expect}" if has_work else None,
            diff_layout.lay_out(self.visit, found),
            standing=plan.effects,
            notes=[sandbox] * bool(layer) + plan.warnings,
            logs=seen.logs,
        )
        programs.show(self.visit, shown, plan.programs)
        return shown

    def require_current(self, expect: str) -> None:
        target = self.visit.history.compare(self.visit.text("to"), "now", (), False, False).old
        require_same_trees(self.visit, expect.partition("/")[2], source=spell(tip_of(target)))

    def _roll_back(self, dry_run: bool, expect: str | None = None) -> Rollback:
        chosen = programs.options(self.visit)
        return rollbacks.rollback(self.workspace, self.visit.text("to"), dry_run=dry_run, expect=expect, **chosen)

    def apply(self, expect: str) -> Outcome:
        pids, _, trees = expect.partition("/")
        if self.visit.text("programs"):
            programs.require_seen(self._roll_back(True).programs, pids)
        done = self._roll_back(False, parsed(trees).expect)
        links = [Link("Undo", self.visit.url("/undo", target=spell(done.version)))] if done.version else []
        notes = [f"Still in effect outside the tree: {effect.description}" for effect in done.effects]
        if done.processes:
            notes += [f"Stopped {count(len(done.processes.stopped), 'program')} in the sandbox."]
            notes += done.processes.problems
        return Outcome(f"Rolled back to {done.ref}.", links, done.warnings + notes + _aftermath(done))


@dataclass
class _Promise:
    """What an edit's preview showed, which the edit must still match when it is applied."""

    workspace: WorkspaceHandle
    seen: Reviewed
    digest: str
    pids: str
    exit_paths: tuple[str, ...] = ()
    """Programs are stopped after the next draft. From then on, these may change."""

    def require_kept(self, draft: Draft) -> None:
        touched = {path for each in draft.changes() for path in (each.path, each.old_path)}
        touched |= {conflict.path for conflict in draft.conflicts}
        changed = comparison.changed_since(self.workspace, self.seen, tip_of(draft.view), draft.source)
        if overlap := [path for path in changed if path in touched]:
            raise OutdatedError(overlap)
        is_return = self.digest == _returning(draft)
        if not (is_return or self.digest == comparison.digest(self.workspace, draft, self.seen)):
            raise OutdatedError
        if self.exit_paths:
            self.seen, self.exit_paths = self.seen.waiving(self.exit_paths), ()
            self.digest = self.digest if is_return else comparison.digest(self.workspace, draft, self.seen)


class _Editing(ConsoleAction):
    """An edit. Its preview stays current while the edit would make the same changes, so a busy tree can be edited."""

    verb: str
    explanation: str

    @abstractmethod
    def subject(self, edit: Edit) -> str: ...

    @abstractmethod
    def edit(self, dry_run: bool) -> Edit: ...

    def explain(self, draft: Draft) -> str:
        return self.explanation

    def sides(self) -> tuple[str, str]:
        """What ours and theirs keep in a conflict."""
        return "what is there now", "what was there before"

    def offer_sides(self, shown: Preview) -> None:
        """Adds the ways to settle the conflicts, and says which was chosen."""
        for side, kept in zip(_SIDES, self.sides(), strict=True):
            if side == self.side():
                shown.notes.insert(0, f"In each conflict, it keeps {kept}.")
            elif shown.conflicts:
                shown.choices.append(Link(f"Keep {kept}", self.visit.here(prefer=side, expect=None)))

    def offer_review(self, shown: Preview, source: str) -> None:
        shown.obstacle = f"The policy requires a review, and {source} has not passed one as it is now."
        shown.expect, shown.choices = None, [Link(f"Review {source}", self.visit.url("/review", source=source))]

    def known_logs(self) -> frozenset[int]:
        """The inodes to treat as open log files, besides those that are open now."""
        return frozenset()

    def preview(self) -> Preview:
        drafts: list[Draft] = []
        self.workspace.on_draft, self.workspace.known_logs = drafts.append, self.known_logs()
        try:
            edit = self.edit(True)
        except EditConflictError as error:
            edit = error.edit
        draft = drafts[-1]
        title = f"{self.verb} {self.subject(edit)}"
        shown = Preview(title, self.verb, self.explain(draft), None, notes=_left_out(edit))
        shown.conflicts, shown.inverses = [each for each in edit.conflicts if each.kind != "open"], self._due(edit)
        shown.standing = [each for each in edit.effects if each.state != "undone" and each not in shown.inverses]
        shown.choices = self._choices(edit, draft)
        if not draft.conflicts:
            shown.shown = diff_layout.lay_out(self.visit, comparison.of_draft(self.workspace, draft))
            if draft.operations or draft.is_worth_logging or shown.inverses:
                seen = self.reviewed(tip_of(draft.view), draft.source)
                digest = (
                    _returning(draft) if draft.returns_to_source else comparison.digest(self.workspace, draft, seen)
                )
                logs = ",".join(map(str, draft.open_logs))
                shown.expect = "/".join([digest, _ids(shown.inverses), programs.pids(edit.programs), logs, seen.expect])
                shown.logs = [each.path for each in shown.shown.changes.differences if each.path in seen.logs]
        programs.show(self.visit, shown, edit.programs)
        if self.visit.flag("late"):
            shown.notes.insert(0, "It also takes back what this work's background processes wrote later.")
        rules = policy_checks.in_force(self.workspace)
        source = self.workspace.connection.call(policy_checks.unreviewed_source(draft, rules))
        if source and (draft.operations or draft.conflicts):
            self.offer_review(shown, source)
        else:
            self.offer_sides(shown)
        return shown

    def require_current(self, expect: str) -> None:
        self.require_seen(self._due(self._try(self._hold_to(expect))))

    def _hold_to(self, expect: str) -> _Promise:
        """The last draft is made while writers wait, so no write can come between this check and the commit."""
        digest, self._seen_inverses, pids, logs, trees = [*expect.split("/", 4), "", "", "", ""][:5]
        self.workspace.known_logs = frozenset(map(int, re.findall("[0-9]{1,18}", logs)))
        promise = _Promise(self.workspace, parsed(trees), digest, pids)
        self.workspace.on_draft = promise.require_kept
        return promise

    def _try(self, promise: _Promise) -> Edit:
        programs.require_seen((edit := self.edit(True)).programs, promise.pids)
        return edit

    def apply(self, expect: str) -> Outcome:
        promise = self._hold_to(expect)
        if promise.pids or self.visit.text("programs"):
            promise.exit_paths = written_on_exit(self._try(promise).programs, list_open_files(self.workspace))
        edit = self.edit(False)
        summary = f"{self.verb} {self.subject(edit)}: done, and {count(len(edit.changes), 'path')} changed."
        links = []
        if edit.version:
            back, version = taking_back(edit)
            links += [Link("See the diff", self.visit.url("/diff", from_=spell(edit.before), to=version))]
            links += [Link(back.capitalize(), self.visit.url(f"/{back}", target=version))]
        notes = [f"Still in effect outside the tree: {e.description}" for e in edit.effects if e.state != "undone"]
        return Outcome(summary, links, notes + _left_out(edit) + _aftermath(edit))

    def side(self) -> Side | None:
        return checked_side(cast(Side | None, self.visit.text("prefer")))

    def inverses(self) -> Inverses:
        return cast(Inverses, self.visit.text("inverses") or "run")

    def require_seen(self, due: list[Effect]) -> None:
        """An effect can be added without moving the tree, and nothing may run that was not shown."""
        if _ids(due) != self._seen_inverses:
            raise OutdatedError
        self.workspace.on_draft = lambda _: None  # what they write is taken back with the rest

    def _due(self, edit: Edit) -> list[Effect]:
        return [] if self.inverses() == "skip" else revert_replay.due_inverses(edit, self.visit.branch)

    def _choices(self, edit: Edit, draft: Draft) -> list[Link]:
        here, choices = self.visit.here, []
        if due := self._due(edit):
            choices += [Link("Leave the inverses out", here(inverses="skip", expect=None))]
        if any(effect.state != "standing" for effect in due) and self.inverses() != "retry":
            choices += [Link("Run the inverses again", here(inverses="retry", expect=None))]
        if draft.left_late and not self.visit.flag("late"):
            choices += [Link("Take the later writes too", here(late=True, expect=None))]
        if edit.ignored:
            choices += [Link("Take ignored paths too", here(ignored=True, expect=None))]
        return choices


class RestoreAction(_Editing):
    verb, explanation = "Restore", "This path becomes exactly as it was then. All other paths stay as they are."

    def subject(self, edit: Edit) -> str:
        return f"{self.visit.path.lstrip('/') or 'everything'} from {self.visit.needed('at')}"

    def edit(self, dry_run: bool) -> Edit:
        self.visit.needed("path")
        chosen = programs.options(self.visit)
        return merge_restore_undo.restore(
            self.workspace, self.visit.needed("at"), self.visit.os_path, dry_run=dry_run, **chosen
        )


class RevertAction(_Editing):
    verb, explanation = "Revert", "Only this work is taken back. All other work stays, also in the same files."

    def subject(self, edit: Edit) -> str:
        if task := self.visit.number("task"):
            return f"task {task}"
        if step := self.visit.number("step"):
            return f"step {step}" + f" and the {count(len(edit.steps) - 1, 'step')} within it" * (len(edit.steps) > 1)
        since, until = (self.visit.text(name) for name in ("since", "until"))
        bounds = f" after {since}" * bool(since) + f" up to {until}" * bool(until)
        bounds = " outside any step" * self.visit.flag("burst") + bounds
        return f"{'the' if bounds else 'all'} work of {self.visit.text('actor')}{bounds}"

    def apply(self, expect: str) -> Outcome:
        done = super().apply(expect)
        if number := self.visit.number("task"):
            (task,) = task_journal.listed(self.visit.history, number)
            done.notes.extend([f"To reopen the agent's conversation: {task.resume}"] * bool(task.resume))
        return done

    def explain(self, draft: Draft) -> str:
        if number := self.visit.number("task"):
            (task,) = task_journal.listed(self.visit.history, number)
            did = "was asked" if task.prompt else "ran"
            return f"{task.actor} {did}: “{shortened(task.title)}” {self.explanation}"
        if number := self.visit.number("step"):
            return _of_step(self.visit, number) + self.explanation
        return self.explanation

    def edit(self, dry_run: bool) -> Edit:
        text, step = self.visit.text, self.visit.number("step")
        return revert_replay.revert(
            self.workspace, *([] if step is None else [step]), actor=text("actor"), since=text("since"),
            task=self.visit.number("task"),
            until=text("until"), outside_steps=self.visit.flag("burst"), prefer=self.side(), inverses=self.inverses(),
            include_late=self.visit.flag("late"), show=self.require_seen, dry_run=dry_run,
            **programs.options(self.visit),
        )  # fmt: skip


class MergeAction(_Editing):
    verb, explanation = "Merge", "That branch's changes are added to this one, line by line in text files."

    def subject(self, edit: Edit) -> str:
        return f"{self.visit.needed('source')} into {self.visit.branch_name}"

    def sides(self) -> tuple[str, str]:
        return f"{self.visit.branch_name}'s", f"{self.visit.needed('source')}'s"

    def choices(self) -> dict[str, Side]:
        return {path: side for side in _SIDES for path in self.visit.paths(side)}

    def offer_sides(self, shown: Preview) -> None:
        chosen, named, reasons = self.choices(), dict(zip(_SIDES, self.sides(), strict=True)), defaultdict(list)
        for conflict in shown.conflicts:
            reasons[conflict.path].append(conflict.reason)

        def link(path: str, side: Side) -> Link:
            lists = {each: [p for p, won in (chosen | {path: side}).items() if won == each] for each in _SIDES}
            return Link(f"Keep {named[side]}", self.visit.here(expect=None, **lists) + f"#contested-{quote(path)}")

        shown.contested = [
            Contested(path, reasons.get(path, []), [(link(path, side), chosen.get(path) == side) for side in _SIDES])
            for path in sorted({*chosen, *list(reasons)[:_MOST_CONTESTED]})
        ]
        which = "every other conflict" if chosen else "every conflict"
        for side, kept in named.items():
            if side == self.side():
                shown.notes.insert(0, f"In {which}, it keeps {kept}.")
            elif len(reasons) > 1:
                shown.choices.append(Link(f"Keep {kept} in {which}", self.visit.here(prefer=side, expect=None)))

    def offer_review(self, shown: Preview, source: str) -> None:
        super().offer_review(shown, source)
        if shown.conflicts:
            shown.obstacle = f"{shown.obstacle} To pass, it must merge without conflicts."
            shown.choices = [Link(f"Settle the conflicts on {source}", settling_url(self.visit, source))]

    def apply(self, expect: str) -> Outcome:
        done = super().apply(expect)
        if self.visit.flag("settling"):
            own, target = self.visit.branch_name, self.visit.needed("source")
            done.links.insert(
                0, Link(f"Review {own} for {target}", self.visit.url("/review", branch=target, source=own))
            )
        return done

    def known_logs(self) -> frozenset[int]:
        return comparison.active_logs(self.workspace)

    def edit(self, dry_run: bool) -> Edit:
        source, with_ignored = self.visit.needed("source"), self.visit.flag("ignored")
        if (run := self.visit.state.checks.latest(self.workspace, source)) and run.has_passed:
            self.workspace.flush()
            source = run.passed_tree(self.workspace, self.visit.history.version(source)) or source
        return merge_restore_undo.merge(
            self.workspace,
            source,
            prefer=self.side(),
            choices=self.choices(),
            include_ignored=with_ignored,
            dry_run=dry_run,
            **programs.options(self.visit),
        )


class UndoAction(_Editing):
    """Undoes the change that `target` names, or else the user's latest."""

    verb, explanation = "Undo", "Only this change is taken back. What was written since then stays."
    direction: Direction = "undo"

    def preview(self) -> Preview:
        if self.visit.text("target"):
            return super().preview()
        own, newer = timeline.next_to_reverse(self.workspace, self.direction)
        by_hand = self._work_by_hand(own.latest.version if own else 0) if self.direction == "undo" else None
        if not (newer or by_hand):
            shown = super().preview()
            if own and shown.shown and shown.shown.counts:  # without changes, only a bare undo moves past it
                shown.parameters = {"target": own.ref}
            return shown
        said, choices, visit = [], [], self.visit
        if by_hand and by_hand.before and by_hand.after:
            names = listed([path[1:] for path in sorted(by_hand.work.paths, key=paths.looks_like_log)], 3)
            said += ["Undo covers steps, and actions such as a merge."]
            said += [f"It does not cover what you or your programs have written outside any step ({names})."]
            bounds = {"since": spell(by_hand.before), "until": spell(by_hand.after)}
            choices += [Link("Revert those writes", visit.url("/revert", actor=by_hand.actor, burst=True, **bounds))]
        if newer:
            said += [f"The latest change is step {newer.step} of {newer.actor} ({shortened(newer.subject)})."]
            choices += [Link(f"Undo step {newer.step}", visit.here(target=f"step:{newer.step}", expect=None))]
        if own:
            said += [f"Your own last action is {own.name}."]
            choices += [Link(f"Undo {own.name}", visit.here(target=own.ref, expect=None))]
        return Preview("Undo which change?", self.verb, " ".join(said), None, choices=choices)

    def _work_by_hand(self, after: int) -> Event | None:
        """The user's latest burst that is newer than this version, and that did more than write logs."""
        for event in timeline.timeline(self.visit.history, actor=self.workspace.caller().actor, size=_LISTED).events:
            is_newer = event.kind == "burst" and event.fate == "standing" and event.before and event.before >= after
            if is_newer and event.after and not all(map(paths.looks_like_log, event.work.paths)):
                return event
        return None

    def subject(self, edit: Edit) -> str:
        return name_of_reversed(edit.reversed_kind, edit.reversed_step)

    def explain(self, draft: Draft) -> str:
        history, version = self.visit.history, draft.detail.reverses
        if draft.reversed_step:
            return _of_step(self.visit, draft.reversed_step) + self.explanation
        at = timeline.moments(history, [version]).get(version) if version else None
        return f"It was {'made' if draft.kind == 'undo' else 'undone'} at {moment(at)}. " * bool(at) + self.explanation

    def edit(self, dry_run: bool) -> Edit:
        return merge_restore_undo.undo(
            self.workspace, self.visit.text("target"), prefer=self.side(), inverses=self.inverses(),
            show=self.require_seen, include_late=self.visit.flag("late"), dry_run=dry_run,
            **programs.options(self.visit),
        )  # fmt: skip


class RedoAction(UndoAction):
    verb, explanation, direction = "Redo", "The undone change is brought back. Later changes stay.", "redo"

    def edit(self, dry_run: bool) -> Edit:
        return merge_restore_undo.redo(
            self.workspace,
            self.visit.text("target"),
            prefer=self.side(),
            dry_run=dry_run,
            **programs.options(self.visit),
        )


def _of_step(visit: Visit, number: int) -> str:
    (step,) = step_journal.steps(visit.history, number)
    return f"{step.actor} ran it at {moment(step.started_at)}: {shortened(step.subject or step.tool)}. "


def _returning(draft: Draft) -> str:
    """Stands in for the digest, which would change: after any write, the same undo or redo is drafted as a merge."""
    return f"reverses-{draft.detail.reverses}"


def _ids(effects: list[Effect]) -> str:
    return ",".join(str(effect.id) for effect in effects)


def _aftermath(done: Edit | Rollback) -> list[str]:
    warnings = filter(None, (holder.warning() for holder in done.open_for_writing))
    return [*(program.account() for program in done.programs), *warnings]


def _left_out(edit: Edit) -> list[str]:
    notes = [*edit.warnings, *(f"The git history in {path} is left alone." for path in edit.repositories_left)]
    if edit.ignored:
        named = ", ".join(edit.ignored[:_LISTED]) + ", …" * (len(edit.ignored) > _LISTED)
        notes.append(f"Git ignores {count(len(edit.ignored), 'path')}, so the merge skips: {named}")
    return notes
