"""Divides a workspace's stored bytes among branches, paths, actors or steps, in one query and so in one snapshot.

Each row of history, and each use of a chunk, is an `item`. A grouping labels it with the keys of its owners: "=" and a
name, or the kind of a row without a name, or "elsewhere". What has one owner is what deleting that owner would free.

$1 is the workspace, $2 the branch, $3 the path with a final slash, $4 the names that a row's path keeps, $5 the limit.
"""

from collections.abc import Sequence
from typing import Any

from pgfs.model.branches import Branch
from pgfs.model.disk_usage import Grouping, Usage, UsageRow
from pgfs.store.log import usage_items as items
from pgfs.store.pg.database import Database, Row

# The planner cannot know the sizes of these intermediate results, and a nested loop over them would be quadratic.
_SETTINGS = "set local enable_nestloop = off; set local work_mem = '64MB'"

# An inode is at its paths in the branch's tree, or else where the log last saw it. Those elsewhere are left out.
_PLACES = """
    head as materialized (
        select pgfs_data.view_of($1, head) as view from pgfs_data.branch where workspace = $1 and id = $2
    ),
    tree as materialized (
        select inode, (attributes).generation, (attributes).nlink, (attributes).mode,
               rtrim($3, '/') || rtrim(pgfs_data.path_text(path), '/') collate "C" as path
        from pgfs_data.subtree($1, (select pgfs_data.find($1, $3, view) from head), (select view from head))
    ),
    gone as materialized ({gone}),
    place as materialized (
        select inode, array_agg(distinct case when path is null then 'elsewhere'
                                else '=' || coalesce(
                                    (select top from unnest($6::text[]) top where starts_with(path, top || '/')),
                                    '/' || array_to_string((string_to_array(path, '/'))[2:$4 + 1], '/')) end) as keys
        from (select inode, path from tree
              union all
              select inode, null from tree where mode >> 12 <> 4 group by inode having count(*) < max(nlink)
              union all
              select * from gone where starts_with(rtrim(path, '/') || '/', $3)) named
        group by inode
    ),
"""
_LAST_SEEN = "select distinct on (o.inode) o.inode, path from {log} order by o.inode, change is null, version desc"
_GONE = _LAST_SEEN.format(log="pgfs_data.log_all($1) o where not exists (select from tree where tree.inode = o.inode)")
_GONE_WITHIN = """
    with seen as materialized (
        select inode from (select distinct inode from pgfs_data.log_under($1, rtrim($3, '/'))) seen
        where (select nlink > 0 from head, pgfs_data.inode_at($1, inode, view)) is not true
    )
""" + _LAST_SEEN.format(log="seen, pgfs_data.log_of($1, seen.inode) o")

_CHUNKS = "select hash, base, pgfs_data.chunk_bytes(data, size) as bytes from pgfs_data.chunk where {} offset 0"
_ALL_CHUNKS = _CHUNKS.format("workspace = $1")
_ALL_USES = f"{items.chunk_uses(items.BLOCKS)} union all {items.ATTACHMENT_USES}"
_EVERYTHING = f"""
    near as materialized ({_ALL_CHUNKS}),
    item(inode, version, hash, bytes, is_live, actor) as ({items.HISTORY_ROWS} union all {_ALL_USES} {{live}}),
"""
# Only the chunks that are `near` need their owners: those below the path, their bases, and all patches on these.
_WITHIN = f"""
    root as materialized (
        select distinct coalesce(c.base, c.hash) as root
        from (select distinct hash as used from ({items.chunk_uses(items.BLOCKS_PLACED)}) use) own,
             lateral ({_CHUNKS.format("workspace = $1 and hash = used")}) c
    ),
    near as materialized (
        select c.* from root, lateral ({_CHUNKS.format("workspace = $1 and hash = root")}) c
        union all
        select c.* from root, lateral ({_CHUNKS.format("workspace + 0 = $1 and base = root")}) c
    ),
    use as materialized ({items.chunk_uses(items.BLOCKS_NEAR)} union all {items.ATTACHMENT_USES}),
    item(inode, version, hash, bytes, is_live, actor) as (
        {items.HISTORY_ROWS_PLACED} union all select * from use where hash in (select hash from near) {{live}}
    ),
"""

# The stored, unused and records' bytes. A chunk is also in use if a patch on it is.
_WORKSPACE_TOTALS = f"""
    with chunk as materialized ({_ALL_CHUNKS}),
    idle as materialized (
        select * from chunk
        where not exists (select from (select distinct hash from ({_ALL_USES}) use) u where u.hash = chunk.hash)
    )
    select pgfs_data.stored_bytes($1), coalesce(sum(bytes), 0), pgfs_data.record_bytes($1) from idle
    where not exists (select from chunk patch where patch.base = idle.hash
                                                and not exists (select from idle where idle.hash = patch.hash))
"""
_TOTALS_OF_EVERYTHING = """
    select null::bigint, coalesce(sum(bytes), 0), pgfs_data.record_bytes($1) from chunk_lot where keys is null
"""
_NO_TOTALS = "select null::bigint, null::bigint, null::bigint"

_BY_PATH = """
    labelled as (
        select i.*, case when inode is null then '{attachments}' else coalesce(keys, '{unknown}') end as keys
        from item i left join place using (inode)
    )
"""

# Where gc has taken a write's operation, the next one that finished a version of the file tells whose it was.
_BY_AUTHOR = """
    finished as (
        select o.inode, version >> 36 as segment, array_agg(version order by version) as versions
        from {changes} where change in ('created', 'modified') group by 1, 2
    ),
    author as materialized (select o.version, {key} collate "C" as key from {authors}),
    labelled as (
        select i.*, array[case when i.inode is null then {attached}
                               else coalesce(own.key, next.key, 'unknown') end] as keys
        from item i
        left join author own on own.version = i.version
        left join finished f on (f.inode, f.segment) = (i.inode, i.version >> 36)
        left join author next
            on next.version = case when own.key is null then f.versions[width_bucket(i.version, f.versions) + 1] end
    )
"""

_ALL_AUTHORS = {"changes": "pgfs_data.log_all($1) o", "authors": "pgfs_data.log_all($1) o"}
_AUTHORS_WITHIN = {
    "changes": "place, pgfs_data.log_changes_of($1, place.inode) o",
    "authors": "(select version from item union select unnest(versions) from finished) v(number),"
    " pgfs_data.log_at($1, number) o",
}

# Many branches may need the same rows. So a key is at first a stretch of versions that the same branches need.
_BY_BRANCH = """
    line as materialized (
        select name, pgfs_data.timeline($1, id) as timeline from pgfs_data.branch where workspace = $1
    ),
    borrowed as materialized (
        select version, pgfs_data.view_of($1, source) as view
        from (select pgfs_data.first_version(number), base from pgfs_data.segment where workspace = $1
              union all
              select version, source from pgfs_data.log_edits($1) where kind = 'merge') taken(version, source)
    ),
    need as materialized (
        select name,
               timeline + coalesce((select range_agg(view) from borrowed where version <@ timeline), '{}') as reach
        from line
    ),
    bounds as materialized (
        select array_agg(distinct bound) as versions
        from need, unnest(reach) part, unnest(array[lower(part), upper(part)]) bound
    ),
    stretch as materialized (
        select n::text as key, '=' || name as owner
        from unnest((select versions from bounds)) with ordinality b(first, n), need where first <@ reach
    ),
    labelled as (
        select i.*, array[width_bucket(version, (select versions from bounds))::text] as keys from item i
    )
"""

_BRANCH_OWNERS = """
    select array_agg(distinct coalesce(s.owner, case when k.key = 'elsewhere' then k.key else 'unknown' end)),
           null::boolean[], bool_or(is_rows), min(bytes)
    from (select row_number() over () as number, is_rows, bytes, unnest(keys) as key
          from (select * from lot offset 0) lot) k
    left join stretch s using (key) group by number
"""

_WITHIN_PLACES = """
    select i.hash, i.bytes, i.is_live,
           case when p.keys is null or p.keys = '{elsewhere}' then '{elsewhere}'
                when 'elsewhere' = any (p.keys) then i.keys || 'elsewhere'::text else i.keys end as keys
    from labelled i left join place p using (inode)
"""

_QUERY = """
    with {places} {items}
    {labelled},
    grouped as materialized (
        select hash, keys, bool_or(is_live) as is_live, sum(bytes) as bytes from ({scoped}) scoped group by hash, keys
    ),
    chunk_lot as materialized (
        select u.keys, u.lives, sum(c.bytes) as bytes
        from near c
        left join (select hash, array_agg(key order by key) as keys, array_agg(is_live order by key) as lives
                   from (select hash, key, bool_or(is_live) as is_live
                         from (select hash, is_live, unnest(keys) as key from grouped where hash is not null
                               union all
                               select c.base, is_live, unnest(keys) from grouped join near c using (hash)
                               where c.base is not null) uses
                         group by hash, key) once
                   group by hash) u using (hash)
        group by 1, 2
    ),
    lot(keys, lives, is_rows, bytes) as (
        select keys, lives, false, bytes from chunk_lot where keys is not null
        union all
        select keys, null, true, bytes from grouped where hash is null
    ),
    owned(keys, lives, is_rows, bytes) as materialized ({owners}),
    report as materialized (
        select key, coalesce(sum(bytes) filter (where not is_shared), 0) as frees,
               coalesce(sum(bytes) filter (where is_shared), 0) as shared,
               coalesce(sum(bytes) filter (where is_live), 0) as live,
               coalesce(sum(bytes) filter (where not is_live), 0) as history,
               coalesce(sum(bytes) filter (where is_rows), 0) as metadata
        from (select unnest(keys) as key, unnest(lives) as is_live, cardinality(keys) > 1 as is_shared, is_rows, bytes
              from owned) parts
        group by key
    ),
    totals as materialized (
        select (select count(*) from report where key <> 'elsewhere') as row_count,
               (select coalesce(sum(frees), 0) from report where key <> 'elsewhere') as all_frees,
               (select coalesce(sum(bytes), 0) from owned where cardinality(keys) > 1) as all_shared,
               workspace.*,
               $2::integer, $3::text, $4::integer, $6::text[]  -- not every grouping uses these
        from ({totals}) workspace(stored, unused, records)
    )
    select * from totals
    left join (select * from report where key <> 'elsewhere' order by frees + shared desc, key limit $5) listed on true
    order by frees + shared desc, key
"""


def _labelled(by: Grouping, is_scoped: bool) -> str:
    log = _AUTHORS_WITHIN if is_scoped else _ALL_AUTHORS
    if by == "actor":
        actor = "coalesce('=' || {}.actor, 'unknown')"
        return _BY_AUTHOR.format(key=actor.format("o"), attached=actor.format("i"), **log)
    if by == "step":
        return _BY_AUTHOR.format(key="coalesce('=' || o.step, 'no-step')", attached="'attachments'", **log)
    return _BY_PATH if by == "path" else _BY_BRANCH


async def within(
    database: Database,
    branch: Branch,
    by: Grouping,
    path: str,
    depth: int,
    limit: int | None,
    totals: bool = True,
    whole: Sequence[str] = (),
) -> Usage:
    """All branches count. The given one says where files are now, and what is live.

    Below the root, only `totals` makes this read the whole workspace. Each directory in `whole` is one row, whatever
    the depth. None of them may lie in another.
    """
    is_scoped, top = path != "/", path.rstrip("/") + "/"
    live = f"union all {items.live_chunk_uses(items.BLOCKS_PLACED if is_scoped else items.BLOCKS)}" * (by == "path")
    query = _QUERY.format(
        places=_PLACES.format(gone=_GONE_WITHIN if is_scoped else _GONE) if is_scoped or by == "path" else "",
        items=(_WITHIN if is_scoped else _EVERYTHING).format(live=live),
        labelled=_labelled(by, is_scoped),
        scoped=_WITHIN_PLACES if is_scoped else "table labelled",
        owners=_BRANCH_OWNERS if by == "branch" else "table lot",
        totals=_TOTALS_OF_EVERYTHING if not is_scoped else _WORKSPACE_TOTALS if totals else _NO_TOTALS,
    )
    async with database.transaction() as connection:
        await connection.execute(_SETTINGS)
        found = await connection.fetch(
            query, branch.workspace_id, branch.id, top, top.count("/") - 1 + depth, limit, whole
        )
    count, frees, shared, stored, unused, records = (int(figure or 0) for figure in found[0][:6])
    columns = ("frees", "shared", "live", "history", "metadata")[: 5 if by == "path" else 2]

    def figures(row: Row) -> dict[str, Any]:
        return {column: int(row[column]) for column in columns}

    rows = [
        UsageRow(by if key[0] == "=" else key, key[1:] if key[0] == "=" else None, **figures(row))
        for row in found
        if (key := row["key"])
    ]
    omitted, counted = frees - sum(row.frees for row in rows), frees + shared + unused + records
    elsewhere = stored - counted if stored else 0
    return Usage(by, path, rows, counted + elsewhere, count - len(rows), omitted, shared, elsewhere, unused, records)


async def of_workspaces(database: Database, limit: int | None) -> Usage:
    """They share nothing. Deleted ones count until gc erases them."""
    found = await database.fetch("select name, pgfs_data.stored_bytes(id) from pgfs_data.workspace order by 2 desc, 1")
    rows = [UsageRow("workspace", name, size, 0) for name, size in found[:limit]]
    stored = sum(size for _, size in found)
    return Usage("workspace", None, rows, stored, len(found) - len(rows), stored - sum(row.frees for row in rows))
