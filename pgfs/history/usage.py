"""Divides a workspace's stored bytes among branches, paths, actors or steps, in one query and so in one snapshot.

Each row of history, and each use of a chunk, is an `item`. A grouping labels it with the keys of its owners: "=" and a
name, or the kind of a row without a name, or "elsewhere". What has one owner is what deleting that owner would free.

$1 is the workspace, $2 the branch, $3 the path with a final slash, $4 the names that a row's path keeps, $5 the limit.
"""

from pgfs.model.branches import Branch
from pgfs.model.disk_usage import Grouping, Usage, UsageRow
from pgfs.store.log.usage_items import CHUNK_USES, HISTORY_ROWS, LIVE_CHUNK_USES
from pgfs.store.pg.database import Database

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
                                else '=/' || array_to_string((string_to_array(path, '/'))[2:$4 + 1], '/') end) as keys
        from (select inode, path from tree
              union all
              select inode, null from tree where mode >> 12 <> 4 group by inode having count(*) < max(nlink)
              union all
              select * from gone where starts_with(rtrim(path, '/') || '/', $3)) named
        group by inode
    ),
"""
_LAST_SEEN = """
    select distinct on (inode) inode, path from pgfs_data.log_all($1) o
    where {condition} order by inode, change is null, version desc
"""
_GONE = _LAST_SEEN.format(condition="not exists (select from tree where tree.inode = o.inode)")
_GONE_WITHIN = """
    with seen as materialized (
        select inode from (select distinct inode from pgfs_data.log_under($1, rtrim($3, '/'))) seen
        where (select nlink > 0 from head, pgfs_data.inode_at($1, inode, view)) is not true
    )
""" + _LAST_SEEN.format(condition="exists (table seen) and inode in (table seen)")

_CHUNKS = """
    select hash, base, pgfs_data.chunk_bytes(data, size) as bytes from pgfs_data.chunk where workspace = $1 offset 0
"""
_EVERYTHING = f"""
    near as materialized ({_CHUNKS}),
    far(keys, bytes) as (select null::text[], 0 where false),
    item(inode, version, hash, bytes, is_live, actor) as ({HISTORY_ROWS} union all {CHUNK_USES} {{live}}),
"""
# Only the chunks that are `near` need their owners: those below the path, their bases, and all patches on these.
# The other chunks, and the rows of other inodes, are only added up.
_WITHIN = f"""
    chunk as materialized ({_CHUNKS}),
    use(inode, version, hash, bytes, is_live, actor) as materialized ({CHUNK_USES}),
    own as materialized (
        select coalesce(base, hash) as root from chunk
        where hash in (select hash from use where inode in (select inode from place))
    ),
    near as materialized (select * from chunk where coalesce(base, hash) in (table own)),
    idle as materialized (
        select * from chunk where not exists (select from (select distinct hash from use) u where u.hash = chunk.hash)
    ),
    unused as materialized (
        select coalesce(sum(bytes), 0) as bytes from idle
        where not exists (select from near where near.hash = idle.hash)
          and not exists (select from chunk patch where patch.base = idle.hash
                                                    and not exists (select from idle where idle.hash = patch.hash))
    ),
    far(keys, bytes) as (
        select null, bytes from unused
        union all
        select array['elsewhere'],
               (select coalesce(sum(bytes), 0) from chunk) - (select coalesce(sum(bytes), 0) from near) - bytes
        from unused
    ),
    item(inode, version, hash, bytes, is_live, actor) as (
        select coalesce(p.inode, 0), case when p.inode is not null then version end, null::bytea, sum(bytes),
               false, null
        from ({HISTORY_ROWS}) r(inode, version, hash, bytes) left join place p using (inode) group by 1, 2
        union all
        select * from use where hash in (select hash from near) {{live}}
    ),
"""

_BY_PATH = """
    labelled as (
        select i.*, case when inode is null then '{attachments}' else coalesce(keys, '{unknown}') end as keys
        from item i left join place using (inode)
    )
"""

# Where gc has taken a write's operation, the next one that finished a version of the file tells whose it was.
_BY_AUTHOR = """
    finished as (
        select inode, version >> 36 as segment, array_agg(version order by version) as versions
        from pgfs_data.log_all($1) where change in ('created', 'modified') group by 1, 2
    ),
    author as materialized (
        select version, {key} collate "C" as key from pgfs_data.log_all($1)
    ),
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
        union all
        select keys, null, bytes from far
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
               (select coalesce(sum(frees), 0) from report where key = 'elsewhere') as elsewhere,
               (select coalesce(sum(bytes), 0) from chunk_lot where keys is null) as unused,
               pgfs_data.record_bytes($1) as records,
               $2::integer, $3::text, $4::integer  -- not every grouping uses these
    )
    select * from totals
    left join (select * from report where key <> 'elsewhere' order by frees + shared desc, key limit $5) listed on true
    order by frees + shared desc, key
"""

_LABELS = {
    "path": _BY_PATH,
    "branch": _BY_BRANCH,
    "actor": _BY_AUTHOR.format(key="coalesce('=' || actor, 'unknown')", attached="coalesce('=' || i.actor, 'unknown')"),
    "step": _BY_AUTHOR.format(key="coalesce('=' || step, 'no-step')", attached="'attachments'"),
}


async def within(database: Database, branch: Branch, by: Grouping, path: str, depth: int, limit: int | None) -> Usage:
    """All branches count. The given one says where files are now, and what is live."""
    is_scoped, top = path != "/", path.rstrip("/") + "/"
    query = _QUERY.format(
        places=_PLACES.format(gone=_GONE_WITHIN if is_scoped else _GONE) if is_scoped or by == "path" else "",
        items=(_WITHIN if is_scoped else _EVERYTHING).format(live=f"union all {LIVE_CHUNK_USES}" * (by == "path")),
        labelled=_LABELS[by],
        scoped=_WITHIN_PLACES if is_scoped else "table labelled",
        owners=_BRANCH_OWNERS if by == "branch" else "table lot",
    )
    async with database.transaction() as connection:
        await connection.execute(_SETTINGS)
        found = await connection.fetch(query, branch.workspace_id, branch.id, top, top.count("/") - 1 + depth, limit)
    count, frees, shared, elsewhere, unused, records = map(int, found[0][:6])
    columns = ("frees", "shared", "live", "history", "metadata")[: 5 if by == "path" else 2]
    rows = [
        UsageRow(by if key[0] == "=" else key, key[1:] if key[0] == "=" else None, *(int(row[c]) for c in columns))
        for row in found
        if (key := row["key"])
    ]
    stored, omitted = frees + shared + elsewhere + unused + records, frees - sum(row.frees for row in rows)
    return Usage(by, path, rows, stored, count - len(rows), omitted, shared, elsewhere, unused, records)


async def of_workspaces(database: Database, limit: int | None) -> Usage:
    """They share nothing. Deleted ones count until gc erases them."""
    found = await database.fetch("select name, pgfs_data.stored_bytes(id) from pgfs_data.workspace order by 2 desc, 1")
    rows = [UsageRow("workspace", name, size, 0) for name, size in found[:limit]]
    stored = sum(size for _, size in found)
    return Usage("workspace", None, rows, stored, len(found) - len(rows), stored - sum(row.frees for row in rows))
