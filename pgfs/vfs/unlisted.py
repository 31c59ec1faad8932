"""Directories that have been seen but not listed, in the order in which a walk would come to them."""

from collections import OrderedDict

_MOST = 10_000


class Unlisted:
    def __init__(self) -> None:
        self._below: OrderedDict[int, list[int]] = OrderedDict()
        """For each parent, its subdirectories. In both, the next is last."""
        self._count = 0

    def __bool__(self) -> bool:
        return self._count > 0

    def add(self, parent: int, in_order: list[int]) -> None:
        self._count -= len(self._below.pop(parent, ()))
        if kept := in_order[:_MOST]:
            self._below[parent] = kept[::-1]
            self._count += len(kept)
        while self._count > _MOST:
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
