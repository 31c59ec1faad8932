"""The progress of a transfer, and the list of what it could not copy."""

from pgfs.model import paths
from pgfs.model.progress import Show
from pgfs.model.transfers import Omission, amount

_ENTRIES_PER_LINE = 64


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
