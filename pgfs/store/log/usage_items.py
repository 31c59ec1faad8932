"""SQL that lists what takes space in workspace $1, for `pgfs du`.

Each query gives rows of (inode, version, chunk hash, bytes, is_live, actor). A row of history has no hash. A use of a
chunk has 0 bytes, since several uses may share the chunk.
"""

HISTORY_ROWS = " union all ".join(
    f"select {inode}, version, null::bytea, pg_column_size(t.*), false, null::text"
    f" from pgfs_data.{table} t where workspace = $1"
    for table, inode in (
        ("operation", "inode"),
        ("inode_version", "inode"),
        ("block_version", "inode"),
        ("entry_version", "coalesce(inode, directory)"),
    )
)

# Holes and lost slices match no chunk. An attachment has no inode.
CHUNK_USES = """
    select inode, version + pgfs_data.uint32(plain, at), substring(plain from at + 17 for 32), 0, false, null
    from (select inode, version, slices || ''::bytea as plain from pgfs_data.block_version where workspace = $1
          offset 0) b,
         generate_series(0, octet_length(plain) - 48, 48) at
    union all
    select null, s.version, decode(chunk, 'hex'), 0, false, s.actor
    from pgfs_data.savepoint s, jsonb_array_elements(s.attachments) a, jsonb_array_elements_text(a -> 'chunks') chunk
    where s.workspace = $1
"""

# The caller defines `tree`, with the inode and generation of each file, and `head`, with that tree's view.
# Most files are a single slice, which is always visible.
LIVE_CHUNK_USES = """
    select b.inode, null, visible.chunk, 0, true, null
    from (select b.inode, b.generation, b.block,
                 case when count(*) = 1 and max(octet_length(b.slices)) = 48
                      then (array_agg(substring(b.slices from 17 for 32)))[1] end as only_chunk
          from pgfs_data.block_version b
          join (select distinct inode, generation from tree) t using (inode, generation)
          where b.workspace = $1 and b.version <@ (select view from head) group by 1, 2, 3) b,
         lateral (select b.only_chunk where b.only_chunk is not null
                  union all
                  select chunk
                  from pgfs_data.visible_slices($1, b.inode, b.generation, b.block, (select view from head))
                  where b.only_chunk is null) visible(chunk)
"""
