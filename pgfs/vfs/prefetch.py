"""What prefetching may load, and in which order. A *guess* is a load that no request has asked for yet."""

from collections import OrderedDict
from collections.abc import Iterable

_PER_SUCCESS = 8
_MAX_BUDGET = 256
_WORTH_A_QUERY = 16
_REMEMBERED = 4096
_MAX_QUEUED = 10_000


class PrefetchBudget:
    """A cache miss, or a guess that was used, allows eight more guesses. So a walk speeds up, and little is wasted."""

    def __init__(self) -> None:
        self.balance = 0
        self.guessed: dict[int, None] = {}

    def earn(self) -> None:
        self.balance = min(self.balance + _PER_SUCCESS, _MAX_BUDGET)

    def confirm(self, inode: int) -> bool:
        """Call for one in `guessed`. Returns whether it is time to guess again."""
        del self.guessed[inode]
        self.earn()
        return self.balance >= _WORTH_A_QUERY

    def spend(self, inodes: Iterable[int]) -> None:
        for inode in inodes:
            self.balance -= 1
            self.guessed[inode] = None
        if len(self.guessed) > _REMEMBERED:
            self.guessed = dict.fromkeys(list(self.guessed)[_REMEMBERED // 2 :])


class PrefetchQueue:
    """The directories that have been seen but not listed, in the order in which a depth-first walk reaches them."""

    def __init__(self) -> None:
        self._below: OrderedDict[int, list[int]] = OrderedDict()
        """For each parent, its subdirectories. In both, the next is last."""
        self._count = 0

    def __bool__(self) -> bool:
        return self._count > 0

    def add(self, parent: int, in_order: list[int]) -> None:
        self._count -= len(self._below.pop(parent, ()))
        if kept := in_order[:_MAX_QUEUED]:
            self._below[parent] = kept[::-1]
            self._count += len(kept)
        while self._count > _MAX_QUEUED:
            self._count -= len(self._below.popitem(last=False)[1])

    def prefer(self, parent: int) -> None:
        if parent in self._below:
            self._below.move_to_end(parent)

    def pop(self) -> int:
        waiting = self._below[next(reversed(self._below))]
        if len(waiting) == 1:
            self._below.popitem()
        self._count -= 1
        return waiting.pop()
