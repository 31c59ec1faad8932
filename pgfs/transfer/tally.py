"""The progress of a transfer, and the list of what it could not copy."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Generic, Self, TypeVar

from pgfs.model import paths
from pgfs.model.progress import Show
from pgfs.model.transfers import Omission, amount

T = TypeVar("T")

_ENTRIES_PER_LINE = 64
_SHOWING_SECONDS = 0.1


class Tally:
    """Counts the entries and bytes of one phase of a transfer, shows its progress, and collects its omissions."""

    def __init__(self, verb: str, show: Show) -> None:
        self.entries = self.bytes = 0
        self._verb, self._show = verb, show
        self._omitted: dict[str, tuple[int, bytes]] = {}

    def add_entry(self) -> None:
        self.entries += 1
        if self.entries % _ENTRIES_PER_LINE == 1:
            self.add_bytes(0)

    def add_bytes(self, count: int) -> None:
        """Shows the progress after each MiB, and whenever `count` is 0."""
        self.bytes += count
        if not count or self.bytes >> 20 != (self.bytes - count) >> 20:
            self._show(f"{self._verb}: {amount(self.entries, self.bytes)}")

    def omit(self, what: str, path: bytes) -> None:
        """Records that the destination could not take something at `path`. `what` is shown to the user."""
        count, first = self._omitted.get(what, (0, path))
        self._omitted[what] = count + 1, first

    def omissions(self) -> list[Omission]:
        return [Omission(what, count, paths.spelled(first)) for what, (count, first) in self._omitted.items()]


class BackgroundPhase(Generic[T]):
    """A phase of a transfer that runs in a thread, beside another. Leaving the `with` block abandons it."""

    def __init__(self, verb: str, show: Show, work: Callable[[Tally], T]) -> None:
        self._show, self._work, self._tally = show, work, Tally(verb, self._note)
        self._line, self._is_abandoned = verb, False
        self._worker = ThreadPoolExecutor(1)
        self._future: Future[T] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_abandoned = True
        self._worker.shutdown(wait=False)  # it may be waiting for a database that does not answer

    def start(self) -> Future[T]:
        self._future = self._future or self._worker.submit(self._work, self._tally)
        return self._future

    def result(self) -> T:
        """Waits for the work, and shows its progress meanwhile."""
        while not wait([self.start()], _SHOWING_SECONDS).done:
            self._show(self._line)
        return self.start().result()

    def _note(self, line: str) -> None:
        if self._is_abandoned:
            raise CancelledError
        self._line = line
