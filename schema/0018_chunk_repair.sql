-- Bytes that are written again replace a stored copy that is damaged, or that the server cannot vouch for.
-- 0021 adds the patches that these functions handle.

-- As in 0014, but with room for the padding of an encrypted chunk, which is up to a sixteenth.
create or replace function pgfs_data.is_true_chunk(ws integer, hash bytea, data bytea) returns boolean language sql stable
return octet_length(data) <= 65536 + 4096 + 256
   and (sha256(data) = hash or exists (select from pgfs_data.workspace w where w.id = ws and w.key_check is not null));

create or replace function pgfs_data.is_in_pack(ws integer, pack uuid, start integer, size integer, length integer)
returns boolean language sql stable
return start >= 0 and size between 1 and 65536 + 4096 + 256 and length between 1 and 65536
   and exists (select from pgfs_data.pack p where p.workspace = ws and p.id = is_in_pack.pack and p.state = 'stored'
                                              and p.size - is_in_pack.size >= start);

-- For chunks that have a row already. Only an admin can make a sound chunk unreadable through this.
create function pgfs_data.repair_chunks(ws integer, chunks pgfs_data.chunk[]) returns void
language plpgsql strict security definer set search_path = pg_catalog, pg_temp as $$
declare
    encrypted boolean;
    may_unpack boolean;
    is_sound boolean;
    given record;
begin
    perform pgfs_data.require(ws, 'write');
    encrypted := (select w.key_check is not null from pgfs_data.workspace w where w.id = ws);
    -- The server can verify neither a pack nor an encrypted chunk's id, so that swap rests on the caller's word.
    may_unpack := case when not encrypted or pgfs_data.is_owner(pgfs_data.caller()) then true
                       else ws = any (pgfs_data.granted('admin')) end;
    for given in select c.hash, c.data from unnest(chunks) c loop
        begin
            select case when c.pack is not null then not may_unpack
                        when encrypted then pgfs_data.is_intact(c.hash, c.data, true)
                        else pgfs_data.data_of(c) = given.data end
            into is_sound from pgfs_data.chunk c where c.workspace = ws and c.hash = given.hash;
        exception when data_corrupted or internal_error then
            is_sound := false;
        end;
        continue when is_sound;
        if pgfs_data.is_true_chunk(ws, given.hash, given.data) and pgfs_data.is_intact(given.hash, given.data, encrypted) then
            update pgfs_data.chunk c
            set (data, pack, start, size, length, base, patch) = (given.data, null, null, null, null, null, null)
            where c.workspace = ws and c.hash = given.hash;
        end if;
    end loop;
end $$;

-- They come sorted by hash, so that two branches that add the same ones cannot deadlock. Each has its `data`, also if it
-- has a patch. A patch that does not give that data, as when gc has just removed its base, is repaired like any damage.
create function pgfs_data.store_chunks(ws integer, chunks pgfs_data.chunk[]) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    added bytea[];
begin
    with inserted as (
        insert into pgfs_data.chunk
        select (c).workspace, (c).hash, case when (c).base is null then (c).data end, null, null,
               case when (c).base is not null then octet_length((c).patch) end,
               case when (c).base is not null then octet_length((c).data) end,
               (c).base, case when (c).base is not null then (c).patch end
        from (select unnest(chunks) c) given
        on conflict do nothing returning hash, base
    )
    select coalesce(array_agg(hash), '{}') into added from inserted where base is null;
    if cardinality(added) < cardinality(chunks) then
        perform pgfs_data.repair_chunks(ws, array(select c from (select unnest(chunks) c) given
                                                  where (c).hash not in (select unnest(added))));
    end if;
end $$;

-- As in 0004, but for runs of operations, and for how it stores chunks.
create or replace function pgfs_data.commit_batch(
    ws integer, branch_id integer, expected_head bigint, batch_writer uuid, batch_position bigint,
    batch_digest bytea, operations pgfs_data.operation[], inodes pgfs_data.inode_version[],
    entries pgfs_data.entry_version[], blocks pgfs_data.block_version[], chunks pgfs_data.chunk[]
) returns boolean language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    last pgfs_data.operation := operations[cardinality(operations)];
    new_chain bytea;
begin
    if pgfs_data.is_tenant() then
        return pgfs_data.commit_batch_checked(ws, branch_id, expected_head, batch_writer, batch_position, batch_digest,
                                              operations, inodes, entries, blocks, chunks);
    end if;
    -- A server may default to asynchronous commits, and fsync rests on this one.
    if current_setting('synchronous_commit') not in ('on', 'remote_apply') then
        set local synchronous_commit = on;
    end if;
    perform pgfs_data.keep_chunks(ws);
    update pgfs_data.branch b
    set head = last.version, head_at = last.at, chain = sha256(b.chain || batch_digest)
    where b.workspace = ws and b.id = branch_id and b.head = expected_head and b.lease_holder = batch_writer
    returning b.chain into new_chain;
    if not found then
        return false;
    end if;
    insert into pgfs_data.batch
    values (ws, expected_head + 1, last.version, batch_writer, batch_position, batch_digest, new_chain);
    insert into pgfs_data.operation select * from unnest(operations);
    insert into pgfs_data.inode_version select * from unnest(inodes);
    if (expected_head + 1) >> 9 < (last.version + 1) >> 9 then
        perform pgfs_data.fill_tally(ws, expected_head + 1, last.version);
    end if;
    if cardinality(entries) > 0 then
        insert into pgfs_data.entry_version select * from unnest(entries);
    end if;
    insert into pgfs_data.block_version select * from unnest(blocks);
    if cardinality(chunks) > 0 then
        perform pgfs_data.store_chunks(ws, chunks);
    end if;
    return true;
end $$;
