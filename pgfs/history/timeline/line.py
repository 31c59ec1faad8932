"""A branch's own segments, and where a moment falls among them."""

from datetime import datetime, timedelta
from typing import NamedTuple, Self

from pgfs.errors import PgfsError
from pgfs.model.ranges import Ranges
from pgfs.model.reports import Branch
from pgfs.model.versions import View
from pgfs.store.database import Database, Row
from pgfs.store.trees import Trees

TICK = timedelta(microseconds=1)
LAST_IN_TALLY = 511
"""A tally covers an aligned 512 versions."""


class Line(NamedTuple):
    database: Database
    branch: Branch
    starts: list[Row]
    """The first operation of each segment, oldest first."""
    versions: View
    """Also those that were rolled back."""
    view: View
    head_at: datetime

    @classmethod
    async def read(cls, database: Database, branch: Branch) -> Self:
        starts = await database.fetch(
            """
            select o.version, o.at, o.kind, o.actor, o.detail::text, s.base, s.replaced, b.head, b.head_at
            from pgfs_data.branch b
            join pgfs_data.segment s on s.workspace = $1 and s.branch = b.id
            cross join lateral (select * from pgfs_data.operation
                                where workspace = $1 and version = pgfs_data.first_version(s.number) limit 1) o
            where b.workspace = $1 and b.id = $2 and b.deleted_at is null order by s.number
            """,
            branch.workspace_id, branch.id,
        )  # fmt: skip
        if not starts:
            raise PgfsError(f"{branch} has been deleted.", "pgfs branches")
        lasts = [*(row["replaced"] for row in starts[1:]), starts[0]["head"]]
        versions = tuple((row["version"], last) for row, last in zip(starts, lasts, strict=True))
        view = await Trees(database, branch.workspace_id).view(lasts[-1])
        return cls(database, branch, starts, versions, view, starts[0]["head_at"])

    @property
    def began_at(self) -> datetime:
        began: datetime = self.starts[0]["at"]
        return began

    async def last_before(self, moment: datetime | None) -> int:
        """0 if there is no such version of its own."""
        if moment is None or moment > self.head_at:
            return self.versions[-1][1]
        if moment <= self.began_at:
            return 0
        version: int = await self.database.value(
            "select pgfs_data.version_at($1, $2, $3, $3)", self.branch.workspace_id, self.branch.id, moment - TICK
        )
        return version

    def between(self, after: int, until: int) -> View:
        clipped = ((max(first, after + 1), min(last, until)) for first, last in self.versions)
        return tuple((first, last) for first, last in clipped if first <= last)

    async def thinned(self, since: int) -> Ranges:
        rows = await self.database.fetch(
            "select first, last + 1 from pgfs_data.thinned where workspace = $1 and not partly and last >= $2",
            self.branch.workspace_id, since,
        )  # fmt: skip
        return Ranges((row[0], row[1]) for row in rows)
