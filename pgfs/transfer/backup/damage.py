"""Finds the files that are affected by missing or damaged chunks."""

from collections.abc import Collection

from pgfs.model import paths
from pgfs.model.backups import DamagedFile
from pgfs.store.log import scans
from pgfs.store.pg.database import Database

_ATTACHMENTS = """
    select decode(named, 'hex'), a ->> 'name', s.name
    from pgfs_data.savepoint s, jsonb_array_elements(s.attachments) a, jsonb_array_elements_text(a -> 'chunks') named
    where s.workspace = $1 and decode(named, 'hex') in (select unnest($2::bytea[]))
"""


async def users_of(database: Database, workspace: int, chunks: Collection[bytes]) -> dict[DamagedFile, set[bytes]]:
    """The files and savepoint attachments that refer to any of the chunks, each with the chunks that it needs."""
    found: dict[DamagedFile, set[bytes]] = {}
    if not chunks:
        return found
    for inode, needed, present, last_path in await database.fetch(scans.FILES_USING_CHUNKS, workspace, list(chunks)):
        files = [DamagedFile(paths.spelled(path), True) for path in present]
        for file in files or [DamagedFile(last_path or f"inode {inode}", False)]:
            found.setdefault(file, set()).update(needed)
    for digest, name, savepoint in await database.fetch(_ATTACHMENTS, workspace, list(chunks)):
        found.setdefault(DamagedFile(name, False, savepoint), set()).add(digest)
    return found


def in_order(files: Collection[DamagedFile]) -> list[DamagedFile]:
    """Sorts the files for a report, those in a branch's present tree first. Their old versions are not listed again."""
    present = {file.path for file in files if file.present}
    listed = {file for file in files if file.present or file.savepoint or file.path not in present}
    return sorted(listed, key=lambda file: (not file.present, file.savepoint or "", file.path))
