"""The actions that rewrite the tree."""

from abc import abstractmethod
from typing import Literal, cast

from pgfs.api import comparing, reverting
from pgfs.console import changes
from pgfs.console.state import Link, Outcome
from pgfs.console.views.actions.action import Action, Preview
from pgfs.errors import ConflictError, StaleError
from pgfs.history.draft import Draft
from pgfs.model import paths
from pgfs.model.edits import EditConflictError, Inverses, Side, checked_side, name_of_reversed
from pgfs.model.limits import LAYER_FILES
from pgfs.model.reports import Edit, Effect, Holder, spell
from pgfs.model.text import count
from pgfs.model.versions import segment_of

_LISTED = 10


class RollBack(Action):
    def preview(self) -> Preview:
        plan = self.workspace.rollback(self.visit.text("to"), dry_run=True)
        found = comparing.between(self.visit.history, spell(plan.before), spell(plan.target))
        layer = sum(paths.is_within(paths.in_tree(each.path), [LAYER_FILES.encode()]) for each in plan.changes or ())
        sandbox = f"It also takes back {count(layer, 'change')} in the sandbox, and stops its newer programs."
        return Preview(
            f"Roll back to {plan.ref}",
            "Roll back",
            "The whole tree goes back, whoever changed it since. Nothing is lost: this can be undone.",
            plan.expect if plan.operations_undone or plan.operations_restored else None,
            changes.lay_out(self.visit, found),
            standing=plan.effects,
            notes=[sandbox] * bool(layer),
            command=self.visit.command("rollback", spell(plan.target)),
        )

    def apply(self, expect: str) -> Outcome:
        done = self.workspace.rollback(self.visit.text("to"), expect=expect)
        links = [Link("Undo", self.visit.url("/undo", version=done.version))] if done.version else []
        notes = [f"Still in effect outside the tree: {effect.description}" for effect in done.effects]
        if done.processes:
            notes += [f"Stopped {count(len(done.processes.stopped), 'program')} in the sandbox."]
            notes += done.processes.problems
        return Outcome(f"Rolled back to {done.ref}.", links, notes + _held(done.open_for_writing))


class _Editing(Action):
    """Its preview is current for as long as it would make the very same changes, so a busy tree can be edited too."""

    verb: str
    explanation: str
    back = "undo"

    @abstractmethod
    def subject(self, edit: Edit) -> str: ...

    @abstractmethod
    def edit(self, dry_run: bool) -> Edit: ...

    def vet(self, draft: Draft) -> None:
        """May refuse it."""

    def preview(self) -> Preview:
        drafts: list[Draft] = []
        self.workspace.on_draft = drafts.append
        try:
            edit = self.edit(True)
        except EditConflictError as error:
            edit = error.edit
        self.vet(draft := drafts[-1])
        shown = Preview(f"{self.verb} {self.subject(edit)}", self.verb, self.explanation, None, notes=_left_out(edit))
        shown.conflicts, shown.inverses = edit.conflicts, self._due(edit)
        shown.standing = [each for each in edit.effects if each.state != "undone" and each not in shown.inverses]
        shown.choices = self._choices(edit)
        if not edit.conflicts:
            shown.shown = changes.lay_out(self.visit, comparing.of_draft(self.workspace, draft))
            if draft.operations or draft.is_worth_logging or shown.inverses:
                shown.expect = f"{comparing.digest(self.workspace, draft)}/{_ids(shown.inverses)}"
        if self.side():
            shown.notes.insert(0, f"In each conflict, {'this tree' if self.side() == 'ours' else 'the change'} wins.")
        return shown

    def apply(self, expect: str) -> Outcome:
        digest, _, self._seen_inverses = expect.partition("/")

        def require_same(draft: Draft) -> None:
            self.vet(draft)
            if comparing.digest(self.workspace, draft) != digest:
                raise StaleError("The changes are not those of the preview.", "look again")

        self.workspace.on_draft = require_same
        edit = self.edit(False)
        summary = f"{self.verb} {self.subject(edit)}: done, and {count(len(edit.changes), 'path')} changed."
        links = [
            Link("See the diff", self.visit.url("/diff", from_=spell(edit.before), to=spell(edit.version or ""))),
            Link(self.back.capitalize(), self.visit.url(f"/{self.back}", version=_beginning(edit))),
        ]
        notes = [f"Still in effect outside the tree: {e.description}" for e in edit.effects if e.state != "undone"]
        return Outcome(summary, links if edit.version else [], notes + _left_out(edit) + _held(edit.open_for_writing))

    def side(self) -> Side | None:
        return checked_side(cast(Side | None, self.visit.text("prefer")))

    def inverses(self) -> Inverses:
        return cast(Inverses, self.visit.text("inverses") or "run")

    def require_seen(self, due: list[Effect]) -> None:
        """An effect can be added without moving the tree, and nothing may run that was not shown."""
        if _ids(due) != self._seen_inverses:
            raise StaleError("The inverses are not those of the preview.", "look again")
        self.workspace.on_draft = self.vet  # what they write is taken back with the rest

    def _due(self, edit: Edit) -> list[Effect]:
        return [] if self.inverses() == "skip" else reverting.due_inverses(edit, self.visit.branch)

    def _choices(self, edit: Edit) -> list[Link]:
        here, choices = self.visit.here, []
        if edit.conflicts:
            choices += [Link("Keep what this tree has", here(prefer="ours", expect=None))]
            choices += [Link(f"Let the {edit.kind} win", here(prefer="theirs", expect=None))]
        if due := self._due(edit):
            choices += [Link("Leave the inverses out", here(inverses="skip", expect=None))]
        if any(effect.state != "standing" for effect in due) and self.inverses() != "retry":
            choices += [Link("Run the inverses again", here(inverses="retry", expect=None))]
        if edit.ignored:
            choices += [Link("Take ignored paths too", here(ignored=True, expect=None))]
        return choices


class Restore(_Editing):
    verb, explanation = "Restore", "It becomes exactly as it was. All other paths stay as they are."

    def subject(self, edit: Edit) -> str:
        return f"{self.visit.path.lstrip('/') or 'everything'} from {self.visit.needed('at')}"

    def edit(self, dry_run: bool) -> Edit:
        self.visit.needed("path")
        return self.workspace.restore(self.visit.needed("at"), self.visit.os_path, dry_run=dry_run)


class Revert(_Editing):
    verb, explanation = "Revert", "Only this work is taken back. All other work stays, also in the same files."

    def subject(self, edit: Edit) -> str:
        if step := self.visit.number("step"):
            return f"step {step}" + f" and the {count(len(edit.steps) - 1, 'step')} within it" * (len(edit.steps) > 1)
        since, until = (self.visit.text(name) for name in ("since", "until"))
        bounds = f" after {since}" * bool(since) + f" up to {until}" * bool(until)
        bounds = " outside any step" * self.visit.flag("burst") + bounds
        return f"{'the' if bounds else 'all'} work of {self.visit.text('actor')}{bounds}"

    def edit(self, dry_run: bool) -> Edit:
        text, step = self.visit.text, self.visit.number("step")
        return reverting.revert(
            self.workspace, *([] if step is None else [step]), actor=text("actor"), since=text("since"),
            until=text("until"), outside_steps=self.visit.flag("burst"), prefer=self.side(), inverses=self.inverses(),
            show=self.require_seen, dry_run=dry_run,
        )  # fmt: skip


class Merge(_Editing):
    verb, explanation = "Merge", "Its work is added to this branch, line by line within text files."

    def subject(self, edit: Edit) -> str:
        return f"{self.visit.needed('source')} into {self.visit.branch_name}"

    def edit(self, dry_run: bool) -> Edit:
        source, with_ignored = self.visit.needed("source"), self.visit.flag("ignored")
        return self.workspace.merge(source, prefer=self.side(), include_ignored=with_ignored, dry_run=dry_run)


class Undo(_Editing):
    verb, explanation, back = "Undo", "Your latest action is taken back. What was written since then stays.", "redo"
    direction: Literal["undo", "redo"] = "undo"

    def subject(self, edit: Edit) -> str:
        return name_of_reversed(edit.reversed_kind, edit.reversed_step)

    def edit(self, dry_run: bool) -> Edit:
        return self.workspace.undo(
            prefer=self.side(), inverses=self.inverses(), show=self.require_seen, dry_run=dry_run
        )

    def vet(self, draft: Draft) -> None:
        if (meant := self.visit.number("version")) and draft.detail.reverses != meant:
            latest = name_of_reversed(draft.reversed_kind, draft.reversed_step)
            raise ConflictError(
                f"That is no longer the next thing to {self.direction}: {latest} is.",
                f"{self.verb} in the timeline goes through your actions in order",
            )


class Redo(Undo):
    verb, explanation, back, direction = "Redo", "Your latest undo is taken back.", "undo", "redo"

    def edit(self, dry_run: bool) -> Edit:
        return self.workspace.redo(prefer=self.side(), dry_run=dry_run)


def _beginning(edit: Edit) -> int:
    """An undo knows it by its first version. One that returned to an earlier tree has only that one."""
    before, last = int(edit.before), int(edit.version or 0)
    return before + 1 if segment_of(before) == segment_of(last) else last


def _ids(effects: list[Effect]) -> str:
    return ",".join(str(effect.id) for effect in effects)


def _held(holders: list[Holder]) -> list[str]:
    return [f"{each.process or 'A process'} (pid {each.pid}) has {each.path} open for writing." for each in holders]


def _left_out(edit: Edit) -> list[str]:
    notes = [*edit.warnings, *(f"The git history in {path} is left alone." for path in edit.repositories_left)]
    if edit.ignored:
        named = ", ".join(edit.ignored[:_LISTED]) + ", …" * (len(edit.ignored) > _LISTED)
        notes.append(f"Git ignores {count(len(edit.ignored), 'path')}, so the merge skips: {named}")
    return notes
