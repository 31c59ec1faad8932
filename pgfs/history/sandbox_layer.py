"""Queries on the sandbox layer: a hidden directory of the tree that holds what sandboxes wrote outside the project."""

import asyncio
import os

from pgfs.model.limits import DATABASES, LAYER, LAYER_FILES
from pgfs.model.versions import View, missing_from
from pgfs.store.pg.database import Database

OPAQUE = (b"trusted.overlay.opaque", b"user.overlay.opaque")
"""overlayfs's attributes on a directory that hides the host's directory at the same path."""
REDIRECT = (b"trusted.overlay.redirect", b"user.overlay.redirect")
"""overlayfs's attributes on a directory that stands for a moved directory of the host."""


async def may_differ(database: Database, workspace: int, one: int, other: int, top: str | None = None) -> bool:
    """Whether the directory `top`, by default the sandbox's part of the layer, may differ between two versions."""
    versions = await database.value(
        "select coalesce(range_agg(s), '{}') from pgfs_data.stretches_between($1, $2, $3) s", workspace, one, other
    )
    return bool(
        await database.value(
            "select pgfs_data.last_thinned($1, $2) is not null"
            " or exists (select from pgfs_data.log_in($1, $2) o"
            "            where (o.path ^@ $3 or o.old_path ^@ $3) and (o.path ^@ $4) is not true)",
            workspace, versions, top or LAYER, None if top else DATABASES,
        )
    )  # fmt: skip


async def newly_hiding(database: Database, workspace: int, old: View, new: View) -> list[bytes]:
    """The host's directories that were removed and made again in `new`, but not in `old`."""
    found = await database.value(
        """
        with stamped as (select pgfs_data.stamped_inodes($1, $4) union select pgfs_data.stamped_inodes($1, $5)),
             hiding as (select is_new, path
                        from stamped s(inode), (values (false, $2::int8multirange), (true, $3)) v(is_new, view),
                             lateral (select from pgfs_data.inode_at($1, s.inode, view) where xattrs && $6 offset 0) a,
                             pgfs_data.paths_at($1, s.inode, view) path)
        select array(select path from hiding where is_new except select path from hiding where not is_new)
        """,
        workspace, old, new, missing_from(old, new), missing_from(new, old), OPAQUE,
    )  # fmt: skip
    top = LAYER_FILES.encode()
    outside = [path.removeprefix(top) for path in found if path.startswith(top + b"/")]
    # Any new directory may have the mark, so only the host can tell whether there is something to hide.
    return await asyncio.to_thread(lambda: list(filter(os.path.isdir, outside)))
