"""Tells which versions gc has thinned, for work that needs every operation in a range."""

from pgfs.errors import ThinnedError
from pgfs.model.versions import View, spell, tip_of
from pgfs.store.pg.database import Database


async def last_in(database: Database, workspace: int, versions: View) -> int | None:
    """The newest of these versions that is thinned."""
    found: int | None = await database.value("select pgfs_data.last_thinned($1, $2)", workspace, versions)
    return found


async def whole_since(database: Database, workspace: int, versions: View) -> int | None:
    """The first of these versions after the last thinned one. None if none is thinned, or none follows."""
    last = await last_in(database, workspace, versions)
    return last and next((max(first, last + 1) for first, end in versions if end > last), None)


async def is_partial(database: Database, workspace: int, view: View) -> bool:
    """Whether some of the tree's files have lost their content."""
    return bool(await database.value("select pgfs_data.is_thinned($1, $2, true)", workspace, tip_of(view)))


async def require_whole(database: Database, workspace: int, versions: View, purpose: str, hint: str) -> None:
    """Raises if any of the versions is thinned. The hint may contain {since}."""
    if await last_in(database, workspace, versions):
        since = spell(await whole_since(database, workspace, versions) or tip_of(versions))
        raise ThinnedError(f"gc has thinned history before {since}, which {purpose} needs.", hint.format(since=since))
