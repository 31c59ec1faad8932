"""Finds the versions that `pgfs log` lists, for a path, an actor and kinds of operation."""

from collections.abc import AsyncIterator
from itertools import islice

import msgspec

from pgfs.model.branches import Branch
from pgfs.model.databases import DEFINITION, SERVER_ACTOR
from pgfs.model.limits import DATABASES, LAYER
from pgfs.store.pg.database import Database

LAST_VERSION = (1 << 63) - 2
PAGE = 1000
_VERSIONS_PER_SEARCH = 200_000


class LogSelection(msgspec.Struct, frozen=True):
    path: str = "/"
    """That path and all below it, also under former names."""
    actor: str | None = None
    kinds: tuple[str, ...] = ()
    after: int = 0
    until: int = LAST_VERSION
    expand: bool = False
    """Whether the parts of an edit are listed one by one."""
    oldest_first: bool = False
    needed: int | None = None
    """How many entries the caller will take, if it knows."""


# $1 workspace, $2 branch, $3 and $4 the versions' bounds, $5 actor, $6 kinds, $7 how many.
_WINDOW = "pgfs_data.timeline($1, $2) * int8multirange(int8range($3, $4, '(]'))"
_WANTED = """
    ($5::text is null or o.actor = $5) and o.kind <> 'descent'
    and (cardinality($6::text[]) = 0 or o.kind = any ($6) {or_its_edit})
"""
# A program's own writes are listed as they would be in a mount, without the operation that opens their edit.
_NO_OPENING = "and (o.kind <> 'edit' or 'edit' = any ($6))"
# Of a database's files, only a client's writes to its log are listed, and the making or removal of its definition.
# An operation that has a savepoint is found too, for that name's sake.
_NO_HOUSEKEEPING = f"""
    and (o.path is null or not (o.path ^@ '{DATABASES}' or o.path = '{LAYER}' and o.process = 'pgfs')
         or o.process is distinct from 'pgfs' and o.actor is distinct from '{SERVER_ACTOR}'
         or o.path like '{DATABASES}/%/{DEFINITION}' and o.change is not null
         or o.version = any (array(select version from pgfs_data.savepoints_of($1, $2))))
"""
_OR_ITS_EDIT = "or (select e.kind from pgfs_data.edit_around($1, o.version) e) = any ($6)"
_EDIT_PARTS = """
    (select coalesce(range_agg(int8range(version, version + span, '(]')), '{}') from pgfs_data.log_edits($1)
     where version <= $4 and kind <> 'edit')
"""

# $8 the path, $9 the bound below which former names matter.
_AT_PATH = """
    with trail as materialized (
        select path collate "C", range_agg(versions) as versions
        from pgfs_data.trails($1, $8, pgfs_data.timeline($1, $2) * int8multirange(int8range($9, null, '()')))
        group by 1
    ), direct as materialized (
        select t.path, found.version, found.version <@ t.versions as counts
        from trail t, lateral (
            select version from pgfs_data.log_under($1, t.path)
            union all
            select o.version from pgfs_data.operations_around($1, t.path, '{(,)}') o
            where o.old_path is not null and t.path not in (o.path, o.old_path)
              and coalesce(pgfs_data.find($1, t.path, pgfs_data.kept_view($1, o.version)),
                           pgfs_data.find($1, t.path, pgfs_data.kept_view($1, o.version - 1))) is not null
            offset 0
        ) found
    ), linked as materialized (
        -- A write is logged under one of a file's hard links only.
        select o.version
        from (select inode from pgfs_data.log_changes_at($1, $8)
              union  -- gc may have removed the operation that gave it this name
              select pgfs_data.find($1, $8, pgfs_data.view_of($1, head)) from pgfs_data.branch
              where workspace = $1 and id = $2) named,
             pgfs_data.log_changes_of($1, named.inode) o
        where o.change = 'modified' and o.old_path is null and o.path <> $8
          and pgfs_data.find($1, $8, pgfs_data.kept_view($1, o.version)) = o.inode
    ), crossing as (
        select r.version
        from (select path, range_agg(int8range(version, version, '[]')) as touched
              from (select path, version from direct union all select $8, version from linked) d group by path) d
        join trail t using (path)
        join pgfs_data.rollback r on r.ws = $1 and r.version <@ t.versions
        where exists (select from pgfs_data.stretches_between($1, r.replaced, r.base) s where s && d.touched)
    )
    select version from direct where counts union select version from linked union select version from crossing
"""


async def pages(database: Database, branch: Branch, wanted: LogSelection) -> AsyncIterator[list[int]]:
    """Yields versions in order. An edit is given by its first operation or, in a path's log, by its
    operations there.
    """
    after, until = wanted.after, wanted.until
    count = min(wanted.needed or PAGE, PAGE) if wanted.path == "/" else _VERSIONS_PER_SEARCH
    while after < until:
        arguments = (branch.workspace_id, branch.id, after, until, wanted.actor, wanted.kinds, count)
        found: list[int] = await (
            database.value(_everywhere(wanted), *arguments)
            if wanted.path == "/"
            else database.value(_at_path(wanted), *arguments, wanted.path, wanted.after)
        )
        rest = iter(found)
        while page := list(islice(rest, PAGE)):
            yield page
        if len(found) < count:
            return
        count = max(count, min(2 * count, PAGE))  # many operations on a database make one entry
        after, until = (found[-1], until) if wanted.oldest_first else (after, found[-1] - 1)


def _everywhere(wanted: LogSelection) -> str:
    order, direction = ("asc", "forwards") if wanted.oldest_first else ("desc", "backwards")
    return f"""
        select array(
            select o.version
            from (select * from unnest({_WINDOW} {"" if wanted.expand else "-" + _EDIT_PARTS}) stretch
                  order by stretch {order}) stretches,
                 lateral (select o.version from pgfs_data.log_{direction}($1, lower(stretch), upper(stretch) - 1) o
                          where {_WANTED.format(or_its_edit=_OR_ITS_EDIT * wanted.expand)}
                                {_NO_OPENING * (not wanted.expand)} {_NO_HOUSEKEEPING} limit $7) o
            order by stretch {order}, o.version {order} limit $7)
    """


def _at_path(wanted: LogSelection) -> str:
    return f"""
        select array(
            select o.version
            from (select version from ({_AT_PATH}) found where version <@ (select {_WINDOW})
                  order by version {"asc" if wanted.oldest_first else "desc"} offset 0) found,
                 pgfs_data.log_at($1, found.version) o
            where {_WANTED.format(or_its_edit=_OR_ITS_EDIT)}
            order by found.version {"asc" if wanted.oldest_first else "desc"} limit $7)
    """
