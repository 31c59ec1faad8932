"""Stores and lists the files that steps opened for reading."""

import re
from collections.abc import Collection, Iterator, Sequence

from pgfs.model import credentials, paths
from pgfs.model.branches import Branch
from pgfs.model.limits import LAYER
from pgfs.model.steps import Read
from pgfs.store.pg.database import Database

# Each step's paths come as one text, which takes a tenth of the memory of a row for each.
_BY_STEP = f"""
    select b.name, s.id, s.actor, own.paths
    from pgfs_data.step s join pgfs_data.branch b on b.workspace = $1 and b.id = s.branch,
         lateral (select string_agg(path, '/' order by path collate "C") as paths
                  from pgfs_data.step_read r, pgfs_data.split_reads(r.paths) path
                  where r.workspace = $1 and r.step = s.id and ($3::text is null or path ~ $3)
                    and not path ^@ '{LAYER}/') own
    where s.workspace = $1 and s.id = any($2) and own.paths is not null order by s.id
"""
_PATH = re.compile(r"(/.+?)(?:/(?=/)|\Z)", re.DOTALL)


async def add(database: Database, branch: Branch, last_purge: int, reads: Sequence[tuple[int, bytes]]) -> bool:
    """Stores each (step, path) once. False, and nothing is stored, if there was a purge after `last_purge`."""
    is_stored: bool = await database.value(
        "select pgfs_data.add_reads($1, $2, $3, $4, $5)",
        branch.workspace_id, branch.id, last_purge, [step for step, _ in reads], [paths.as_text(p) for _, p in reads],
    )  # fmt: skip
    return is_stored


async def of_steps(
    database: Database, workspace: int, steps: Collection[int], only_secrets: bool = False
) -> Iterator[Read]:
    """In the order of the steps, and then of the paths."""
    rows = await database.fetch(_BY_STEP, workspace, list(steps), credentials.SECRET_FILE if only_secrets else None)
    found = (
        Read(branch, step, actor, match[1], credentials.is_secret_file(match[1]))
        for branch, step, actor, joined in rows
        for match in _PATH.finditer(joined)
    )
    return (read for read in found if read.secret or not only_secrets)
