"""Resolves a name in .pgfs/at or .pgfs/savepoints to the version that it means at this moment."""

import errno
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from pgfs.errors import PgfsError
from pgfs.history import refs, savepoints
from pgfs.model.branches import Branch
from pgfs.model.refs import Ref
from pgfs.model.versions import segment_of
from pgfs.store.pg.database import REFUSALS, Database
from pgfs.vfs.gate import Gate, refusal
from pgfs.vfs.inode_table import Place
from pgfs.vfs.past.reader import PastReader
from pgfs.vfs.past.trees import AT, SAVEPOINTS, PastTree, without_slot
from pgfs.vfs.queue import Queue

DrainOther = Callable[[int], Awaitable[None]]
"""Commits the queue of the branch with this id, if it is mounted on this machine."""


class RefResolver:
    def __init__(
        self, source: PastReader, database: Database, branch: Branch, gate: Gate, queue: Queue | None, drain: DrainOther
    ) -> None:
        """`queue` is that of the branch, if this mount writes it."""
        self._source = source
        self._database = database
        self._branch = branch
        self._gate = gate
        self._queue = queue
        self._drain_other = drain
        self._present: int | None = None

    async def savepoints(self) -> list[tuple[bytes, int]]:
        found = await self._gate.wait(lambda: self._source.query(lambda: savepoints.of(self._database, self._branch)))
        return [(savepoint.name.encode(), int(savepoint.version)) for savepoint in found]

    async def present(self) -> int:
        """The branch's head, once all that this machine has written to it is committed."""
        self._present = await self.version((AT, b"now"), self._present)
        if self._present is None:
            raise refusal(errno.ENOENT)
        return self._present

    async def version(self, place: Place, last: int | None) -> int | None:
        """`last` is what the name meant before. None if it means nothing."""
        directory, name = place
        try:
            text = (name if directory == SAVEPOINTS else without_slot(name)).decode()
        except UnicodeDecodeError:
            return None
        if directory == SAVEPOINTS:
            return await self._gate.wait(
                lambda: self._source.query(lambda: savepoints.version_of(self._database, self._branch, text))
            )
        if last is not None and text.removeprefix("v") == str(last):
            return last
        if text == "now" and self._queue and self._queue.lease.is_held and self._queue.head == last:
            return last
        return await self._gate.wait(lambda: self._resolve(Ref.here(text)))

    async def _resolve(self, ref: Ref) -> int | None:
        queue = self._queue
        named = await self._source.query(lambda: refs.branch_named(self._database, self._branch, ref))
        if not queue or named not in (None, self._branch.id):
            await self._drain_other(self._branch.id if named is None else named)
            return await self._ask(ref)
        # A commit is forced only if it can change the answer: copying from the past would else force one a file.
        committed, is_behind = queue.readable, queue.readable < queue.head
        version = await self._ask(ref)
        if is_behind and version is not None and version >= committed and segment_of(version) == segment_of(committed):
            await queue.drain()
            if queue.is_halted:
                raise refusal(errno.EIO)
            return await self._ask(ref)
        return version

    async def _ask(self, ref: Ref) -> int | None:
        try:
            return await self._source.query(lambda: refs.resolve(self._database, self._branch, ref))
        except PgfsError as error:
            if getattr(error.__cause__, "sqlstate", None) in REFUSALS:
                return None
            raise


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
    """Keeps a ref at one version for the whole run of a cp or a diff.

    These programs give each path from its start. If the ref moved meanwhile, diff would compare a mixture of trees, cp
    would skip files as "replaced", and a copy of `now` into the mount would copy itself without end. Their requests
    look like those of a program that waits for a change, so they are recognised by name.
    """

    def __init__(self) -> None:
        self._trees: OrderedDict[Walk, PastTree] = OrderedDict()

    def tree(self, walk: Walk) -> PastTree | None:
        return self._trees.get(walk)

    def note(self, walk: Walk, tree: PastTree) -> None:
        self._trees[walk] = tree
        self._trees.move_to_end(walk)
        if len(self._trees) > _REMEMBERED:
            self._trees.popitem(last=False)
