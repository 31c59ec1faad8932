-- Appending to history.

-- Until the transaction ends. Shared, so that whatever removes chunks can shut writers out.
create function pgfs_data.keep_chunks(ws integer) returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock_shared(1885824627, ws);
end $$;

-- Until the transaction ends, gc thins nothing more. Call it before building on a version.
create function pgfs_data.hold(ws integer, version bigint, whole boolean) returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock_shared(1885824628, ws);
    -- Not readable(): a restore brings segments and savepoints before the batches that they name.
    if pgfs_data.is_tenant() then
        perform pgfs_data.require(ws, 'read');
    end if;
    if pgfs_data.is_thinned(ws, version) then
        perform pgfs_data.refuse_version(ws, version, 'v' || version);
    end if;
    if whole and pgfs_data.is_thinned(ws, version, true) then
        perform pgfs_data.refuse_thinned(
            format('gc has thinned some files of v%s, by a rule for their paths.', version),
            format('pgfs restore v%s . --skip-thinned brings back the rest, and names them', version));
    end if;
end $$;

create function pgfs_data.hold_for_row() returns trigger language plpgsql as $$
begin
    if tg_table_name = 'segment' then
        perform pgfs_data.hold(new.workspace, new.base, true) where new.base is not null;
    elsif new.version is null then
        perform pgfs_data.keep_chunks(new.workspace);
    else
        perform pgfs_data.hold(new.workspace, new.version, false);
    end if;
    return new;
end $$;

create trigger hold before insert on pgfs_data.segment for each row execute function pgfs_data.hold_for_row();
create trigger hold before insert on pgfs_data.savepoint for each row execute function pgfs_data.hold_for_row();
create trigger hold before insert on pgfs_data.pin for each row execute function pgfs_data.hold_for_row();

-- Commits one batch if the writer holds the lease and the head is the expected one; else returns false.
create function pgfs_data.commit_batch(
    ws integer, branch_id integer, expected_head bigint, batch_writer uuid, batch_position bigint,
    batch_digest bytea, operations pgfs_data.operation[], inodes pgfs_data.inode_version[],
    entries pgfs_data.entry_version[], blocks pgfs_data.block_version[], chunks pgfs_data.chunk[]
) returns boolean language plpgsql as $$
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
    values (ws, (operations[1]).version, last.version, batch_writer, batch_position, batch_digest, new_chain);
    insert into pgfs_data.operation select * from unnest(operations);
    insert into pgfs_data.inode_version select * from unnest(inodes);
    if (operations[1]).version >> 9 < (last.version + 1) >> 9 then
        perform pgfs_data.fill_tally(ws, (operations[1]).version, last.version);
    end if;
    if cardinality(entries) > 0 then
        insert into pgfs_data.entry_version select * from unnest(entries);
    end if;
    insert into pgfs_data.block_version select * from unnest(blocks);
    -- Chunks come sorted by hash, so that two branches that write the same ones cannot deadlock.
    insert into pgfs_data.chunk select (c).* from (select unnest(chunks) c) given on conflict do nothing;
    return true;
end $$;

-- Starts a segment with its one operation: on a new branch if that has a name, and else on one that is locked.
create function pgfs_data.open_segment(
    started pgfs_data.segment, branch_name text, batch_writer uuid, batch_position bigint, batch_digest bytea,
    operations pgfs_data.operation[], inodes pgfs_data.inode_version[]
) returns void language plpgsql as $$
declare
    ws integer := started.workspace;
    first pgfs_data.operation := operations[1];
    new_chain bytea;
begin
    if pgfs_data.is_tenant() then
        perform pgfs_data.open_segment_checked(started, branch_name, batch_writer, batch_position, batch_digest,
                                               operations, inodes);
        return;
    end if;
    if branch_name is not null then
        insert into pgfs_data.branch (workspace, id, name, head, head_at, chain)
        values (ws, started.branch, branch_name, first.version, first.at, coalesce(
            (select b.chain from pgfs_data.batch b where b.workspace = ws and b.last_version >= started.base
             order by b.last_version limit 1), pgfs_data.zeros(32)));
    end if;
    insert into pgfs_data.segment select (started).*;
    update pgfs_data.branch b set head = first.version, head_at = first.at, chain = sha256(b.chain || batch_digest)
    where b.workspace = ws and b.id = started.branch returning b.chain into new_chain;
    insert into pgfs_data.operation select * from unnest(operations);
    insert into pgfs_data.inode_version select * from unnest(inodes);
    insert into pgfs_data.batch
    values (ws, first.version, first.version, batch_writer, batch_position, batch_digest, new_chain);
end $$;

-- Writes a checkpoint where a listing has to read far more rows than it returns.
create function pgfs_data.checkpoint_if_wasteful(ws integer, dir bigint, tip bigint) returns void
language plpgsql as $$
declare
    view int8multirange := pgfs_data.view_of(ws, tip);
    since bigint := coalesce((select c.version from pgfs_data.checkpoint_at(ws, dir, view) c), 0);
    -- Rows that were rolled back have to be read too.
    unread bigint := (select count(*) from pgfs_data.entry_version e
                      where e.workspace::bigint = ws and e.directory = dir and e.version > since and e.version <= tip);
begin
    if pgfs_data.is_tenant() then
        perform pgfs_data.checkpoint_checked(ws, dir, tip);
        return;
    end if;
    perform pg_advisory_xact_lock_shared(1885824628, ws);  -- as hold() does
    insert into pgfs_data.checkpoint
    select ws, dir, tip, coalesce(array_agg(e.name), '{}'), coalesce(array_agg(e.inode), '{}')
    from pgfs_data.entries_at(ws, dir, view) e
    having unread > 2 * count(*) + 200 and not pgfs_data.is_thinned(ws, tip)
    on conflict do nothing;
end $$;

-- Tells this database from a restored dump of it, which has the same workspaces. A standby counts as the same.
create function pgfs_data.database_identity() returns text language plpgsql stable as $$
declare
    number text := (select oid from pg_database where datname = current_database());
begin
    return (select to_hex(system_identifier) from pg_control_system()) || '.' || number;
exception when insufficient_privilege then
    return number;
end $$;
