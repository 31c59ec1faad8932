"""The actions that change no file: savepoints and forks, and taking those back."""

from shlex import quote

from pgfs.api.branches import deletion, forks, savepoints
from pgfs.api.reading import comparison
from pgfs.console import diff_layout
from pgfs.console.state import Link, Outcome
from pgfs.console.views.actions.action import ConsoleAction, Field, Preview, require_same_trees
from pgfs.model import previews
from pgfs.model.branches import Deletion
from pgfs.model.versions import spell
from pgfs.util import text


class SavepointAction(ConsoleAction):
    def preview(self) -> Preview:
        self.workspace.flush()
        history = self.visit.history
        head, explanation, shown = history.version("now"), "It names the tree as it is now, and copies nothing.", None
        if latest := next((saved for saved in reversed(history.savepoints()) if not saved.automatic), None):
            explanation += f" Below is what has changed since {latest.name}."
            shown = diff_layout.lay_out(self.visit, comparison.between(history, spell(latest.version), spell(head)))
        fields = [Field("name", "Name", "chosen for you"), Field("message", "Message")]
        return Preview("Take a savepoint", "Save", explanation, self.reviewed(head).expect, shown, fields)

    def require_current(self, expect: str) -> None:
        require_same_trees(self.visit, expect)

    def apply(self, expect: str) -> Outcome:
        saved = savepoints.savepoint_as_seen(
            self.workspace, expect, self.visit.text("name"), self.visit.text("message")
        )
        undo = Link("Undo", self.visit.url("/delete-savepoint", name=saved.name))
        return Outcome(f"Saved {saved.name}.", [undo], saved.warnings)


class ForkAction(ConsoleAction):
    def preview(self) -> Preview:
        base, history = self._base(), self.visit.history
        explanation, shown = f"The new branch starts from {spell(base)}. It copies nothing.", None
        if self.visit.text("at") and base != history.version("now"):
            explanation += f" Below is how it will differ from {self.visit.branch_name}."
            shown = diff_layout.lay_out(self.visit, comparison.between(history, "now", spell(base)))
        fields = [Field("name", "Name", "try-1", is_required=True)]
        title = f"Fork {self.visit.branch_name}"
        return Preview(title, "Fork", explanation, self.reviewed(base).expect, shown, fields)

    def require_current(self, expect: str) -> None:
        require_same_trees(self.visit, expect, spell(self._base()))

    def apply(self, expect: str) -> Outcome:
        require_same_trees(self.visit, expect, base := spell(self._base()))
        made, url = forks.fork(self.workspace, self.visit.text("name") or "", at=base), self.visit.url
        links = [Link("Open it", url("/", branch=made.branch)), Link("Undo", url("/delete-branch", name=made.branch))]
        mounting = f"To work in it: pgfs mount DIR -w {quote(f'{made.workspace}/{made.branch}')}"
        return Outcome(f"Forked {made.branch}.", links, [mounting, *made.warnings])

    def _base(self) -> int:
        self.workspace.flush()
        return self.visit.history.version(self.visit.text("at") or "now")


class DeleteSavepointAction(ConsoleAction):
    def preview(self) -> Preview:
        found = self._delete(True)
        explanation = f"No file changes. Its tree stays readable as {spell(found.version or '')} until gc thins it."
        return Preview(f"Delete savepoint {found.name}", "Delete", explanation, spell(found.version or ""))

    def require_current(self, expect: str) -> None:
        previews.require_current(expect, int(self._delete(True).version or 0))

    def apply(self, expect: str) -> Outcome:
        self.require_current(expect)
        return Outcome(f"Deleted savepoint {self._delete(False).name}.", [], [])

    def _delete(self, dry_run: bool) -> Deletion:
        return deletion.delete_savepoint(self.workspace, self.visit.needed("name"), dry_run=dry_run)


class DeleteBranchAction(ConsoleAction):
    def preview(self) -> Preview:
        found = deletion.delete_branch(self.workspace, self.visit.needed("name"), dry_run=True)
        work = next(branch.operations for branch in forks.list_branches(self.workspace) if branch.name == found.name)
        explanation = f"It has {text.count(work, 'operation')} of its own. {self._way_back(found)}"
        return Preview(f"Delete branch {found.name}", "Delete", explanation, spell(found.version or ""))

    def require_current(self, expect: str) -> None:
        found = deletion.delete_branch(self.workspace, self.visit.needed("name"), dry_run=True)
        previews.require_current(expect, int(found.version or 0))

    def apply(self, expect: str) -> Outcome:
        self.require_current(expect)
        name = self.visit.needed("name")
        if name == self.visit.branch_name:
            self.branch_afterwards = self.visit.state.branch.name
        return Outcome(f"Deleted branch {name}.", [], [self._way_back(deletion.delete_branch(self.workspace, name))])

    def _way_back(self, deletion: Deletion) -> str:
        command = f"pgfs -w {quote(self.workspace.branch.workspace)} undelete branch {quote(deletion.name)}"
        return f"Until {text.moment(deletion.expires_at)}, this brings it back: {command}"
