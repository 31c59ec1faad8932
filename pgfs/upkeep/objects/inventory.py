"""What a database knows of a workspace's objects, and which of them it may delete.

A copy of a database refers to the same objects as its original. So each database writes below an origin of its own, and
deletes only there. If two have the same origin, each sees objects that it never announced, and deletes nothing.
"""

import re
from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple
from uuid import UUID

from pgfs.store.objects import buckets
from pgfs.store.objects.buckets import BucketLocation
from pgfs.store.pg.database import Database
from pgfs.util.text import hinted

_NAME = re.compile(r"([0-9a-f]{32})/([0-9a-f]{32})")


class Pack(NamedTuple):
    id: UUID
    origin: UUID
    state: str
    size: int
    used: int
    """How many of its bytes chunks still refer to."""
    age: timedelta


class Inventory(NamedTuple):
    workspace: int
    site: BucketLocation
    origins: list[UUID]
    """The database's own origin, and those that it has claimed."""
    purges: int
    packs: list[Pack]
    """Oldest first."""

    @property
    def own(self) -> list[Pack]:
        return [pack for pack in self.packs if pack.origin in self.origins]

    @property
    def inherited(self) -> list[Pack]:
        return [pack for pack in self.packs if pack.origin not in self.origins and pack.state != "deleted"]

    @property
    def folder(self) -> str:
        return self.site.url_of(self.site.prefix)

    def key(self, pack: Pack) -> str:
        return self.site.key(pack.origin, pack.id)

    def parse(self, key: str) -> tuple[UUID, UUID] | None:
        """The origin and the id of a pack's key, if it is below one of `origins`."""
        match = _NAME.fullmatch(key.removeprefix(self.site.prefix))
        return (UUID(match[1]), UUID(match[2])) if match and UUID(match[1]) in self.origins else None

    def probe_objects(self, keys: Iterable[str]) -> list[str]:
        """The keys of leftover objects from tests of the bucket."""
        return [key for key in keys if key.startswith(self.site.prefix + buckets.TRIAL)]

    def foreign_objects(self, keys: Iterable[str]) -> set[str]:
        """The keys below its origins that it never announced.

        List the keys before loading the inventory, since a pack is announced before it is uploaded.
        """
        return {key for key in keys if self.parse(key)} - set(map(self.key, self.packs))


async def load(database: Database, workspace: int) -> Inventory | None:
    row = await database.row(
        f"""
        select array_remove(o.origin || case when b.claimed_by = o.origin then b.claimed end, null), b.purges,
               {buckets.COLUMNS}
        from pgfs_data.bucket b, pgfs_data.origin() o(origin) where b.workspace = $1
        """,
        workspace,
    )
    if row is None:
        return None
    packs = await database.fetch(
        """
        select id, origin, state, size,
               (select coalesce(sum(c.size), 0) from pgfs_data.chunk c where c.pack = p.id and c.workspace + 0 = $1),
               clock_timestamp() - changed_at
        from pgfs_data.pack p where workspace = $1 order by changed_at
        """,
        workspace,
    )
    return Inventory(workspace, BucketLocation(*row[2:]), row[0], row[1], [Pack(*pack) for pack in packs])


class Note(NamedTuple):
    """Tells the user of something that was left undone in object storage."""

    cause: str
    hint: str


def as_text(notes: list[Note]) -> list[str]:
    return [hinted(*note) for note in notes]
