"""Reviews that run in the background, since their checks may take minutes."""

import threading
from dataclasses import dataclass

from pgfs.api import reviewing
from pgfs.api.workspace import Workspace
from pgfs.errors import PgfsError
from pgfs.model.steps import Review


@dataclass
class Run:
    seen: object
    """The trees and the policy that it is about."""
    thread: threading.Thread | None = None
    progress: str = "starting"
    review: Review | None = None
    error: PgfsError | None = None

    @property
    def is_running(self) -> bool:
        return not (self.review or self.error)


class Checks:
    def __init__(self) -> None:
        self._runs: dict[tuple[int, str], Run] = {}
        self._lock = threading.Lock()
        self._is_closing = False
        self.news = 0
        """It rises whenever a run has more to show."""

    def latest(self, workspace: Workspace, ref: str) -> Run | None:
        return self._runs.get((workspace.branch.id, ref))

    def start(self, workspace: Workspace, ref: str, include_ignored: bool, seen: object) -> None:
        with self._lock:
            if not ((earlier := self.latest(workspace, ref)) and earlier.is_running):
                run = self._runs[workspace.branch.id, ref] = Run(seen)
                run.thread = threading.Thread(target=self._run, args=(run, workspace, ref, include_ignored))
                run.thread.start()

    def finish(self) -> None:
        """Waits for the check that is running, so that its scratch mount is removed."""
        self._is_closing = True
        for run in list(self._runs.values()):
            if run.thread:
                run.thread.join()

    def _run(self, run: Run, workspace: Workspace, ref: str, include_ignored: bool) -> None:
        def progress(text: str) -> None:
            if self._is_closing:
                raise PgfsError("The console was stopped.", "start it again, and run the checks once more")
            run.progress = text
            self.news += 1

        try:
            run.review = reviewing.review(workspace, ref, include_ignored=include_ignored, progress=progress)
        except PgfsError as error:
            run.error = error
        finally:
            if run.is_running:
                run.error = PgfsError("The review broke off.", "the console's terminal has the cause")
            self.news += 1
