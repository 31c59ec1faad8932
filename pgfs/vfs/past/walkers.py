"""Keeps a ref still for the programs that walk a tree without entering it.

cp and diff spell out every path from its start. If the ref moved under them, diff would compare a mixture of trees,
cp would skip files as "replaced", and a copy of `now` into the mount would copy itself without end. Their requests
look like those of a program that is waiting for a change, so only their names tell them apart.
"""

from collections import OrderedDict

from pgfs.vfs.known import Place
from pgfs.vfs.past.trees import PastTree

Walk = tuple[int, bytes, Place]
"""(pid, start time, ref)."""

_PROGRAMS = (b"cp", b"diff")
_REMEMBERED = 256
_START_TIME = 19  # among the fields after the name


def walk_of(pid: int, place: Place) -> Walk | None:
    try:
        with open(f"/proc/{pid}/task/{pid}/stat", "rb", buffering=0) as file:
            name, _, rest = file.read(1024).partition(b"(")[2].rpartition(b") ")
    except OSError:
        return None
    return (pid, rest.split()[_START_TIME], place) if name in _PROGRAMS else None


class Walkers:
    def __init__(self) -> None:
        self._trees: OrderedDict[Walk, PastTree] = OrderedDict()

    def tree(self, walk: Walk) -> PastTree | None:
        return self._trees.get(walk)

    def note(self, walk: Walk, tree: PastTree) -> None:
        self._trees[walk] = tree
        self._trees.move_to_end(walk)
        if len(self._trees) > _REMEMBERED:
            self._trees.popitem(last=False)
