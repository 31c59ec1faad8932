"""SQL that lists what takes space in workspace $1, for `pgfs du`.

Each query gives rows of (inode, version, chunk hash, bytes, is_live, actor). A row of history has no hash. A use of a
chunk has 0 bytes, since several uses may share the chunk.

The queries whose names end in PLACED cover only the inodes of the caller's relation `place`, and go through indexes.
"""

_ROW = "select {inode}, t.version, null::bytea, pg_column_size(t.*), false, null::text from {source}"
_ENTRY_OWNER = "coalesce(t.inode, t.directory)"


def _of_placed(table: str, condition: str) -> str:
    """A table's rows, as `t`, for each `place.inode`."""
    return f"place, lateral (select * from pgfs_data.{table} where {condition} offset 0) t"


_OWN = "workspace = $1 and inode = place.inode"
HISTORY_ROWS = " union all ".join(
    _ROW.format(inode=inode, source=f"pgfs_data.{table} t where workspace = $1")
    for table, inode in (
        ("operation", "inode"),
        ("inode_version", "inode"),
        ("block_version", "inode"),
        ("entry_version", _ENTRY_OWNER),
    )
)
HISTORY_ROWS_PLACED = " union all ".join(
    _ROW.format(inode="place.inode", source=source)
    for source in (
        "place, pgfs_data.runs_of($1, place.inode) t",
        _of_placed("inode_version", _OWN),
        _of_placed("block_version", _OWN),
        _of_placed("entry_version", "workspace + 0 = $1 and inode = place.inode"),
        _of_placed("entry_version", "workspace = $1 and directory = place.inode and inode is null"),
    )
)

BLOCKS = "select * from pgfs_data.block_version where workspace = $1"
BLOCKS_PLACED = f"select t.* from {_of_placed('block_version', _OWN)}"

# At least the rows that name a chunk of the caller's relation `near`. Row security keeps a tenant from the index.
BLOCKS_NEAR = f"""
    with key as materialized (select distinct pgfs_data.chunk_key(hash, 0) as key from near),
         way as materialized (select count(*) <= 10000 and not pgfs_data.is_tenant() as is_indexed from key)
    select b.*
    from (select distinct found.* from key,
          lateral (select ctid as address from pgfs_data.block_version
                   where pgfs_data.chunk_keys(slices) @> array[key] and workspace + 0 = $1 offset 0) found
          where (table way)) found,
         lateral (select * from pgfs_data.block_version where ctid = address offset 0) b
    union all
    {BLOCKS} and not (table way)
"""


def chunk_uses(blocks: str) -> str:
    """Holes and lost slices match no chunk."""
    return f"""
        select inode, version + pgfs_data.uint32(plain, at) as version, substring(plain from at + 17 for 32) as hash,
               0, false, null::text
        from (select inode, version, slices || ''::bytea as plain from ({blocks}) b offset 0) b,
             generate_series(0, octet_length(plain) - 48, 48) at
    """


ATTACHMENT_USES = """
    select null::bigint, s.version, decode(chunk, 'hex'), 0, false, s.actor
    from pgfs_data.savepoint s, jsonb_array_elements(s.attachments) a, jsonb_array_elements_text(a -> 'chunks') chunk
    where s.workspace = $1
"""


def live_chunk_uses(blocks: str) -> str:
    """The caller defines `tree`, with the inode and generation of each file, and `head`, with that tree's view.

    Most files are a single slice, which is always visible.
    """
    return f"""
        select b.inode, null, visible.chunk, 0, true, null
        from (select b.inode, b.generation, b.block,
                     case when count(*) = 1 and max(octet_length(b.slices)) = 48
                          then (array_agg(substring(b.slices from 17 for 32)))[1] end as only_chunk
              from ({blocks} offset 0) b
              join (select distinct inode, generation from tree) t using (inode, generation)
              where b.version <@ (select view from head) group by 1, 2, 3) b,
             lateral (select b.only_chunk where b.only_chunk is not null
                      union all
                      select chunk
                      from pgfs_data.visible_slices($1, b.inode, b.generation, b.block, (select view from head))
                      where b.only_chunk is null) visible(chunk)
    """
