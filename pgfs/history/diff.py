"""What differs between two trees."""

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
_FILES_PER_QUERY, _SMALL_BYTES = 250, 64 << 10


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
        changed = await self._changed()
        for first in range(0, len(changed), _FILES_PER_QUERY):
            differences, olds, news = zip(*changed[first : first + _FILES_PER_QUERY], strict=True)
            small = zip(await self._small_sides(self.old, olds), await self._small_sides(self.new, news), strict=True)
            for difference, old, new, (old_side, new_side) in zip(differences, olds, news, small, strict=True):
                yield Patch(
                    difference, await self._filled(self.old, old, old_side), await self._filled(self.new, new, new_side)
                )

    async def _changed(self) -> list[tuple[Difference, int | None, int | None]]:
        rows = await self.database.fetch(
            """
            select spelled, change, pgfs_data.kind_of(mode), old, new
            from pgfs_data.changed_paths($1, $2, $3), pgfs_data.path_text(path) spelled
            where cardinality($4::text[]) = 0
               or exists (select from unnest($4) prefix where spelled || '/' ^@ (rtrim(prefix, '/') || '/'))
            order by path, change desc
            """,
            self.workspace, as_multirange(self.old), as_multirange(self.new), self.within,
        )  # fmt: skip
        return [(Difference(*row[:3]), row[3], row[4]) for row in rows]

    async def _small_sides(self, view: View, inodes: Sequence[int | None]) -> list[Side | None]:
        """With the content of those that are small."""
        rows = await self.database.fetch(
            """
            select a.mode, case when pgfs_data.kind_of(a.mode) = 'directory' then 0 else a.size end,
                   case when a.size <= $4 then coalesce(pgfs_data.content($1, wanted.inode, $2), '') end
            from unnest($3::bigint[]) with ordinality wanted(inode, n)
            left join pgfs_data.inode_at($1, wanted.inode, $2) a on true order by n
            """,
            self.workspace, as_multirange(view), inodes, _SMALL_BYTES,
        )  # fmt: skip
        return [None if row[0] is None else Side(*row) for row in rows]

    async def _filled(self, view: View, inode: int | None, side: Side | None) -> Side | None:
        if inode is None or side is None or side.content is not None or side.size > MAX_TEXT_BYTES:
            return side
        trees = Trees(self.database, self.workspace)
        attributes = (await trees.attributes(view, [inode]))[inode]
        pieces = [piece async for piece in files.content(trees, view, inode, attributes)]
        return Side(side.mode, side.size, b"".join(pieces))
