"""What differs between two trees."""

import stat
from collections.abc import AsyncIterator, Sequence

import msgspec

from pgfs.history import files
from pgfs.model.patches import Patch, Side
from pgfs.model.reports import Difference
from pgfs.model.versions import View
from pgfs.store.database import Database, as_multirange
from pgfs.store.trees import Trees

MAX_TEXT_BYTES = 16 << 20
"""A larger file is compared like a binary one."""


class Comparison(msgspec.Struct, frozen=True):
    database: Database
    workspace: int
    old: View
    new: View
    within: Sequence[str] = ()
    """Only these paths, and what lies below them."""

    async def differences(self) -> list[Difference]:
        return [difference for difference, _, _ in await self._changed()]

    async def patches(self) -> AsyncIterator[Patch]:
        for difference, old, new in await self._changed():
            yield Patch(difference, await self._side(self.old, old), await self._side(self.new, new))

    async def _changed(self) -> list[tuple[Difference, int | None, int | None]]:
        rows = await self.database.fetch(
            """
            select spelled, change, pgfs_data.kind_of(mode), old, new
            from pgfs_data.changed_paths($1, $2, $3), pgfs_data.path_text(path) spelled
            where cardinality($4::text[]) = 0
               or exists (select from unnest($4) prefix where spelled || '/' ^@ (rtrim(prefix, '/') || '/'))
            order by path
            """,
            self.workspace, as_multirange(self.old), as_multirange(self.new), self.within,
        )  # fmt: skip
        return [(Difference(*row[:3]), row[3], row[4]) for row in rows]

    async def _side(self, view: View, inode: int | None) -> Side | None:
        if inode is None:
            return None
        trees = Trees(self.database, self.workspace)
        attributes = (await trees.attributes(view, [inode]))[inode]
        if not (stat.S_ISREG(attributes.mode) or stat.S_ISLNK(attributes.mode)):
            return Side(attributes.mode, 0, b"")
        if attributes.size > MAX_TEXT_BYTES:
            return Side(attributes.mode, attributes.size, None)
        pieces = [piece async for piece in files.content(trees, view, inode, attributes)]
        return Side(attributes.mode, attributes.size, b"".join(pieces))
