"""Lets a program judge each step before it runs."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from pgfs.api.handle import WorkspaceHandle
from pgfs.errors import PgfsError
from pgfs.history.journal import decisions, steps
from pgfs.model.steps import Step

log = logging.getLogger(__name__)
Judge = Callable[[Step], str | None]

_PAUSE_SECONDS, _RENEWAL_SECONDS = 0.02, 1


@contextlib.contextmanager
def supervise(workspace: WorkspaceHandle, judge: Judge, *, all_branches: bool = False) -> Iterator[None]:
    """During the block, each step waits for `judge`, which returns None to let it run, or the reason to refuse it.

    Each call of `judge` has a thread of its own. If the call raises, the step is refused.
    """
    supervisor = _Supervisor(workspace, judge, None if all_branches else workspace.branch.id)
    supervisor.register()
    thread = threading.Thread(target=supervisor.listen, name="supervisor", daemon=True)
    thread.start()
    try:
        yield
    finally:
        supervisor.is_over.set()
        thread.join()
        supervisor.leave()


class _Supervisor:
    def __init__(self, workspace: WorkspaceHandle, judge: Judge, branch: int | None) -> None:
        self._database, self._call = workspace.connection.database, workspace.connection.call
        self._workspace, self._actor = workspace.branch.workspace_id, workspace.caller().actor
        self._id, self._judge, self._branch = uuid.uuid4(), judge, branch
        self._judging: dict[int, threading.Thread] = {}
        self.is_over = threading.Event()

    def register(self) -> None:
        self._call(decisions.attend(self._database, self._workspace, self._id, self._branch))
        self._renewed = time.monotonic()

    def listen(self) -> None:
        """After the block ends, this still waits for the judges that are running, so that their vetoes count."""
        while not self.is_over.is_set() or self._judging:
            time.sleep(_PAUSE_SECONDS)
            self._judging = {number: thread for number, thread in self._judging.items() if thread.is_alive()}
            with contextlib.suppress(PgfsError):
                if time.monotonic() - self._renewed > _RENEWAL_SECONDS:
                    self.register()
                for number, step in self._call(decisions.asked_of(self._database, self._workspace, self._id)).items():
                    if number not in self._judging and not self.is_over.is_set():
                        self._judging[number] = threading.Thread(target=self._answer, args=(number, step), daemon=True)
                        self._judging[number].start()

    def leave(self) -> None:
        with contextlib.suppress(PgfsError):  # the registration expires soon anyway
            self._call(decisions.leave(self._database, self._workspace, self._id))

    def _answer(self, number: int, step: int) -> None:
        with contextlib.suppress(PgfsError):  # the next poll finds the step again
            (waiting,) = self._call(steps.numbered(self._database, self._workspace, [step]))
            try:
                veto = self._judge(waiting)
                if not isinstance(veto, str | None):
                    raise TypeError(f"a judge returns None or a reason, not {veto!r}")
            except Exception as error:
                log.exception("the judge of step %s failed", step)
                veto = f"it failed with {error!r}"
            verdict = "approved" if veto is None else "refused"
            self._call(decisions.answer(self._database, self._workspace, number, verdict, self._actor, veto))
