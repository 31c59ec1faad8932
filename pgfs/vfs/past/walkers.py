"""Keeps a ref still for the programs that walk a tree without entering it.

cp and diff spell out every path from its start. If the ref moved under them, diff would compare a mixture of trees,
cp would skip files as "replaced", and a copy of `now` into the mount would copy itself without end. Their requests
look like those of a program that is waiting for a change, so only their names tell them apart.
"""

from collections import OrderedDict

from pgfs.vfs.known import Place
from pgfs.vfs.past.snapshots import Snapshot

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
        self._snapshots: OrderedDict[Walk, Snapshot] = OrderedDict()

    def snapshot(self, walk: Walk) -> Snapshot | None:
        return self._snapshots.get(walk)

    def note(self, walk: Walk, snapshot: Snapshot) -> None:
        self._snapshots[walk] = snapshot
        self._snapshots.move_to_end(walk)
        if len(self._snapshots) > _REMEMBERED:
            self._snapshots.popitem(last=False)
