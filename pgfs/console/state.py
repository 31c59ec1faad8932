"""What the console keeps between requests. All else is in the URL, or in the database.

That includes the reviews that are running. They have background threads, since their checks may take minutes.
"""

import secrets
import threading
from dataclasses import dataclass
from typing import NamedTuple

from pgfs.api.connection import ServerConnection
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.reading import comparison
from pgfs.api.runs import branch_review
from pgfs.errors import PgfsError
from pgfs.model.branches import Branch
from pgfs.model.previews import Reviewed
from pgfs.model.steps import Review
from pgfs.model.versions import spell, tip_of


@dataclass
class ReviewRun:
    seen: Reviewed
    terms: tuple[int, bool]
    """The policy's revision, and whether the review includes the paths that git ignores."""
    thread: threading.Thread | None = None
    progress: str = "starting"
    review: Review | None = None
    error: PgfsError | None = None

    @property
    def is_running(self) -> bool:
        return not (self.review or self.error)

    @property
    def has_passed(self) -> bool:
        return bool(self.review and self.review.passed)

    def passed_tree(self, workspace: WorkspaceHandle, source: int) -> str | None:
        """The version that passed, if only log files have grown on its branch since. A merge then uses that version."""
        if not (self.review and self.has_passed):
            return None
        seen = self.seen._replace(head=int(self.review.version))
        return None if comparison.changed_since(workspace, seen, source) else spell(seen.head)


class Checks:
    def __init__(self) -> None:
        self._runs: dict[tuple[int, str], ReviewRun] = {}
        self._lock = threading.Lock()
        self._is_closing = False
        self.news = 0
        """It rises whenever a run has more to show."""

    def latest(self, workspace: WorkspaceHandle, ref: str) -> ReviewRun | None:
        return self._runs.get((workspace.branch.id, ref))

    def start(
        self, workspace: WorkspaceHandle, ref: str, include_ignored: bool, survey: branch_review.ReviewBasis
    ) -> None:
        seen = comparison.reviewed(workspace, tip_of(survey.ours), tip_of(survey.theirs))
        with self._lock:
            if not ((earlier := self.latest(workspace, ref)) and earlier.is_running):
                run = self._runs[workspace.branch.id, ref] = ReviewRun(seen, (survey.rules.number, include_ignored))
                run.thread = threading.Thread(target=self._run, args=(run, workspace, ref, include_ignored))
                run.thread.start()

    def finish(self) -> None:
        """Waits for the check that is running, so that its scratch mount is removed."""
        self._is_closing = True
        for run in list(self._runs.values()):
            if run.thread:
                run.thread.join()

    def _run(self, run: ReviewRun, workspace: WorkspaceHandle, ref: str, include_ignored: bool) -> None:
        def progress(text: str) -> None:
            if self._is_closing:
                raise PgfsError("The console was stopped.", "start it again, and run the checks once more")
            run.progress = text
            self.news += 1

        try:
            run.review = branch_review.review(workspace, ref, include_ignored=include_ignored, progress=progress)
        except PgfsError as error:
            run.error = error
        finally:
            if run.is_running:
                run.error = PgfsError(
                    "The review stopped unexpectedly.", "look for the cause in the terminal that runs the console"
                )
            self.news += 1


_REMEMBERED_OUTCOMES = 200


class Link(NamedTuple):
    text: str
    url: str


class Outcome(NamedTuple):
    """What a confirmed action did, or why a request failed."""

    summary: str
    links: list[Link]
    notes: list[str]
    error: PgfsError | None = None


class ConsoleState:
    def __init__(self, connection: ServerConnection, branch: Branch, read_key: str) -> None:
        self.connection, self.branch, self.read_key = connection, branch, read_key
        self.checks = Checks()
        self.outcomes: dict[str, Outcome] = {}

    def remember(self, outcome: Outcome) -> str:
        """A URL carries only this key, so that no link can make a page say that something was done."""
        self.outcomes[key := secrets.token_hex(4)] = outcome
        for old in list(self.outcomes)[:-_REMEMBERED_OUTCOMES]:
            self.outcomes.pop(old, None)
        return key
