-- What a workspace stores: rows and compressed chunks, without indexes and unused room in pages.

-- With the rest of its row. Unlike the size of a whole row, this does not fetch the data.
create function pgfs_data.chunk_bytes(data bytea, size integer) returns integer language sql stable
return coalesce(pg_column_size(data), size + 28) + 64;

-- The rows that belong to no file.
create function pgfs_data.record_bytes(ws integer) returns bigint language sql stable as $$
    select coalesce(sum(bytes), 0)::bigint from (
        select pg_column_size(t.*) from pgfs_data.segment t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.savepoint t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.batch t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.seal t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.thinned t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.checkpoint t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.tally t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.step t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.policy t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.decision t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.effect t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.review t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.drill t where workspace = ws
    ) rows(bytes)
$$;

create function pgfs_data.stored_bytes(ws integer) returns bigint language sql stable as $$
    select pgfs_data.record_bytes(ws) + coalesce(sum(bytes), 0) from (
        select pgfs_data.chunk_bytes(data, size) from pgfs_data.chunk where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.operation t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.inode_version t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.entry_version t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.block_version t where workspace = ws
    ) rows(bytes)
$$;
