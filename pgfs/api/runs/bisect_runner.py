"""Finds the first step after which a command fails."""

import subprocess
from collections.abc import Sequence

from pgfs.api.arguments import require_words
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.runs.scratch import ScratchBranch, scratch_branch
from pgfs.api.steps.run_namespace import Stream
from pgfs.errors import PgfsError
from pgfs.history import thinning
from pgfs.history.journal import steps
from pgfs.history.search import bisection
from pgfs.model.progress import Show, unseen
from pgfs.model.steps import Bisection
from pgfs.model.versions import View, count_missing, missing_from, spell, tip_of, view_within

_CANNOT_TELL = 125


def bisect(
    workspace: WorkspaceHandle,
    good: str,
    bad: str = "now",
    *,
    command: Sequence[str],
    output: Stream = subprocess.DEVNULL,
    timeout: float | None = None,
    progress: Show = unseen,
) -> Bisection:
    """Finds the first step after which the command fails, by trying it on trees between two refs in a scratch branch.

    Exit status 125 skips a tree.
    """
    require_words(command)
    workspace.flush()
    history, connection, number = workspace.history(), workspace.connection, workspace.branch.workspace_id
    database, call, old, new = connection.database, connection.call, history.view(good), history.view(bad)
    if count_missing(old, new) or not count_missing(new, old):
        raise PgfsError(
            f"{good} is not an earlier tree in the history of {bad}.", "pgfs log shows what was rolled back"
        )
    call(thinning.require_whole(database, number, missing_from(new, old), "bisect", "start from {since}"))

    def writers_between(passing: View, failing: View) -> list[tuple[str | None, int | None]]:
        if writers := call(bisection.writers(database, number, missing_from(failing, passing))):
            return writers
        raise PgfsError(
            f"The command passed at {spell(tip_of(passing))} and failed at {spell(tip_of(failing))},"
            " but no file differs between them.",
            "give a command whose result depends only on the tree",
        )

    with scratch_branch(workspace, "bisect", tip_of(new)) as scratch:
        search = _Search(scratch, command, output, timeout, progress)
        if search.passes(tip_of(new)) is not False:
            raise PgfsError(f"The command does not fail at {bad}.", "name a ref at which it does")
        if not search.passes(tip_of(old)):
            raise PgfsError(f"The command does not pass at {good}.", "name an earlier ref, at which it does")
        for points in (bisection.between_steps, bisection.between_writers):
            writers = writers_between(old, new)
            if len(writers) > 1 or writers[0][1] is None:
                inner = call(points(database, number, missing_from(new, old)))
                old, new = search.narrow(old, new, inner)
    writers = writers_between(old, new)
    found = call(steps.numbered(database, number, {step for _, step in writers if step}))
    return Bisection(
        str(tip_of(old)), str(tip_of(new)), writers[0][1] if len(writers) == 1 else None, found,
        list(dict.fromkeys(actor for actor, _ in writers)), history.diff(spell(tip_of(old)), spell(tip_of(new))),
        search.runs,
    )  # fmt: skip


class _Search:
    def __init__(
        self,
        scratch: ScratchBranch,
        command: Sequence[str],
        output: Stream,
        timeout: float | None,
        progress: Show,
    ) -> None:
        self._scratch, self._command, self._output, self._timeout = scratch, command, output, timeout
        self._progress = progress
        self.runs = 0

    def passes(self, version: int) -> bool | None:
        """None if the command skips this tree. A command that is missing or runs out of time has failed."""
        self._scratch.show(version)
        self.runs += 1
        try:
            status = self._scratch.run(self._command, self._output, self._timeout)
        except PgfsError as error:
            if self.runs == 1 and error.exit_status == 1:
                raise
            status = error.exit_status
        verdict = None if status == _CANNOT_TELL else status == 0
        self._progress(f"{spell(version)} {'is skipped' if verdict is None else 'passes' if verdict else 'fails'}")
        return verdict

    def narrow(self, good: View, bad: View, versions: list[int]) -> tuple[View, View]:
        views = [view for version in versions if (view := view_within(bad, version))]
        while views := [view for view in views if count_missing(view, good) and count_missing(bad, view)]:
            middle = views.pop(len(views) // 2)
            if (verdict := self.passes(tip_of(middle))) is not None:
                good, bad = (middle, bad) if verdict else (good, middle)
        return good, bad
