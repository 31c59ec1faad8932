"""A branch's own segments and eras, and the conversion of a time into a version among them."""

from datetime import datetime, timedelta
from itertools import pairwise
from typing import NamedTuple, Self

from pgfs.errors import PgfsError
from pgfs.model.branches import Branch
from pgfs.model.versions import View
from pgfs.store.pg.database import Database, Row
from pgfs.store.trees import Trees
from pgfs.util.ranges import Ranges

TICK = timedelta(microseconds=1)
_LAST_STEP = (1 << 63) - 1
LAST_IN_TALLY = 511
"""A tally covers an aligned 512 versions."""


class Era(NamedTuple):
    """A part of a branch's history in which the clock was not set back, so that times give the order of its events."""

    versions: range
    steps: range
    first_at: datetime


class BranchSegments(NamedTuple):
    """What every stage of a page needs to know about the branch. It is read once for each page."""

    database: Database
    branch: Branch
    starts: list[Row]
    """The first operation of each segment, oldest first."""
    versions: View
    """All of the branch's own versions, including those that were rolled back."""
    view: View
    """The view of the branch's head."""
    eras: list[Era]
    """Oldest first."""

    @classmethod
    async def read(cls, database: Database, branch: Branch) -> Self:
        starts = await database.fetch(
            """
            select o.version, o.at, o.kind, o.actor, o.detail::text, s.base, s.replaced, b.head
            from pgfs_data.branch b
            join pgfs_data.segment s on s.workspace = $1 and s.branch = b.id
            cross join pgfs_data.log_at($1, pgfs_data.first_version(s.number)) o
            where b.workspace = $1 and b.id = $2 and b.deleted_at is null order by s.number
            """,
            branch.workspace_id, branch.id,
        )  # fmt: skip
        if not starts:
            raise PgfsError(f"{branch} has been deleted.", "pgfs branches")
        lasts = [*(row["replaced"] for row in starts[1:]), starts[0]["head"]]
        versions = tuple((row["version"], last) for row, last in zip(starts, lasts, strict=True))
        view = await Trees(database, branch.workspace_id).view(lasts[-1])
        setbacks = await database.fetch(
            "select version, max(step) over (order by version), at from pgfs_data.clock_change"
            " where workspace = $1 and at < previous_at and version <@ $2::int8multirange and version > $3 order by 1",
            branch.workspace_id, versions, versions[0][0],
        )  # fmt: skip
        bounds = [(0, 0, starts[0]["at"]), *map(tuple, setbacks), (lasts[-1] + 1, _LAST_STEP, None)]
        eras = [Era(range(this[0], later[0]), range(this[1], later[1]), this[2]) for this, later in pairwise(bounds)]
        return cls(database, branch, starts, versions, view, eras)

    async def until(self, head: int) -> Self:
        """The branch as it was when this was its head."""
        starts = [row for row in self.starts if row["version"] <= head]
        view = await Trees(self.database, self.branch.workspace_id).view(head)
        return self._replace(starts=starts, versions=self.between(0, head), view=view)

    @property
    def began_at(self) -> datetime:
        began: datetime = self.starts[0]["at"]
        return began

    async def last_before(self, era: Era, moment: datetime | None) -> int:
        """The era's last version before a time, or its very last. If there is none, a number below all its versions."""
        own = self.between(era.versions.start - 1, era.versions.stop - 1)
        if moment is None:
            return own[-1][1]
        if moment <= era.first_at:
            return own[0][0] - 1
        version: int = await self.database.value(
            "select pgfs_data.last_version_by($1, $2, $3)", self.branch.workspace_id, own, moment - TICK
        )
        return version

    def between(self, after: int, until: int) -> View:
        """The branch's own versions after `after`, up to and including `until`."""
        clipped = ((max(first, after + 1), min(last, until)) for first, last in self.versions)
        return tuple((first, last) for first, last in clipped if first <= last)

    async def thinned(self, since: int) -> Ranges:
        rows = await self.database.fetch(
            "select first, last + 1 from pgfs_data.thinned where workspace = $1 and not partly and last >= $2",
            self.branch.workspace_id, since,
        )  # fmt: skip
        return Ranges((row[0], row[1]) for row in rows)
