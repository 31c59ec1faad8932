"""How much may be loaded before anyone asks for it."""

from collections.abc import Iterable

_PER_SUCCESS = 8
_MOST = 256
_WORTH_A_QUERY = 16
_REMEMBERED = 4096


class Credit:
    """Each miss, and each guess that was right, pays for a few more guesses. Few are wasted, and a walk speeds up."""

    def __init__(self) -> None:
        self.balance = 0
        self.guessed: dict[int, None] = {}

    def earn(self) -> None:
        self.balance = min(self.balance + _PER_SUCCESS, _MOST)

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
