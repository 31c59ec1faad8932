-- The interface to the log: one row type, and one function for each way to find rows.
-- Outside schema/ and pgfs/store/log/, no code names the table pgfs_data.operation or relies on its indexes.
--
-- The planner inlines these functions into the calling query, so a caller may filter and join their rows freely.
-- For that they must stay `language sql stable`, without `strict`, `set` or `security definer`, and a caller must not
-- pass a subquery as an argument. They read with the caller's rights, so row security applies to tenants.
-- `offset 0` keeps the planner from using a caller's conditions to choose another index.

-- One operation.
create type pgfs_data.log_row as (
    workspace integer,
    pid       integer,
    version   bigint,
    at        timestamptz,
    inode     bigint,
    replaced  bigint,            -- the inode that a rename overwrote or swapped with
    step      bigint,
    size      bigint,            -- of the inode after the operation
    mode      integer,           -- likewise
    kind      text,
    change    text,              -- set if a person would see a new version of a file
    path      text collate "C",
    old_path  text collate "C",  -- set for a rename or an exchange
    actor     text,              -- null if the writer is unknown
    process   text,
    span      integer,           -- set for the first operation of an edit: how many operations follow it
    source    bigint,            -- likewise: the version that the edit takes files from
    origin    bigint,            -- the inode in `source` that this inode was made from
    detail    json               -- what a merge covered, what an undo took back, or how the clock changed
);

-- Runs

-- One row of `operation` holds a run: operations with consecutive versions, by one caller on one inode at one path.
-- The ordinary columns hold the last. earlier[n] is the one n versions before it, which has no `change`:
--   bits 0-3    its kind, as a position in the list below
--   bits 4-15   its permissions, XOR the last's
--   bits 16-37  how many µs before the last it was made
--   bits 38-62  its size, XOR the last's
-- So a look-up of changes, moves, edits or a segment's start needs only the ordinary columns.
alter table pgfs_data.operation add earlier bigint[], add constraint run check (
    earlier is null
    or array_ndims(earlier) = 1 and array_lower(earlier, 1) is not distinct from 1
       and num_nonnulls(replaced, old_path, span, source, origin, detail) = 0
) not valid;  -- no row has a run yet, so none need be read
alter table pgfs_data.operation alter earlier set statistics 0;

create function pgfs_data.run_start(version bigint, earlier bigint[]) returns bigint language sql immutable
return version - coalesce(cardinality(earlier), 0);

create function pgfs_data.earlier_time(at timestamptz, bits bigint) returns timestamptz language sql stable
return at - ((bits >> 16) & 4194303) * interval '1 microsecond';

-- The last version of the run that holds this one, or else of the next run.
create function pgfs_data.run_end(ws integer, wanted bigint) returns bigint language plpgsql stable strict as $$
begin
    return coalesce((select o.version from pgfs_data.operation o
                     where o.workspace = ws and o.version >= wanted order by o.version limit 1), wanted);
end $$;

create function pgfs_data.last_of_run(r pgfs_data.operation) returns setof pgfs_data.log_row language sql stable as $$
    select r.workspace, r.pid, r.version, r.at, r.inode, r.replaced, r.step, r.size, r.mode, r.kind, r.change, r.path,
           r.old_path, r.actor, r.process, r.span, r.source, r.origin, r.detail
$$;

-- The operation that is `back` versions before the last. `bits` is earlier[back], or 0 for the last itself.
create function pgfs_data.unpacked(r pgfs_data.operation, back bigint, bits bigint)
returns setof pgfs_data.log_row language sql stable as $$
    select r.workspace, r.pid, r.version - back, pgfs_data.earlier_time(r.at, bits), r.inode,
           r.replaced, r.step, r.size # (bits >> 38), r.mode # ((bits >> 4) & 4095)::integer,
           coalesce(('{create,mkdir,mknod,symlink,link,unlink,write,truncate,close,flush,chmod,chown,utimes,'
                     'setxattr,removexattr}'::text[])[bits & 15], r.kind),
           case when back = 0 then r.change end, r.path, r.old_path, r.actor, r.process, r.span, r.source,
           r.origin, r.detail
$$;

create function pgfs_data.one_of_run(r pgfs_data.operation, back bigint)
returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.unpacked(r, back, coalesce(r.earlier[back], 0))
$$;

-- The constants tell the planner that a caller who wants changes, moves or edits has nothing to find here.
create function pgfs_data.earlier_of_run(r pgfs_data.operation) returns setof pgfs_data.log_row
language sql stable as $$
    select o.workspace, o.pid, o.version, o.at, o.inode, null::bigint, o.step, o.size, o.mode, o.kind, null::text,
           o.path, null::text collate "C", o.actor, o.process, null::integer, null::bigint, null::bigint,
           null::json
    from unnest(r.earlier) with ordinality packed(bits, back), pgfs_data.unpacked(r, back, bits) o
    where r.earlier is not null
$$;

-- Every operation. Conditions on what a run shares, such as its step or its path, apply before it is unpacked.
create view pgfs_data.log with (security_invoker) as
select o.* from pgfs_data.operation r, pgfs_data.last_of_run(r) o
union all
select o.* from pgfs_data.operation r, pgfs_data.earlier_of_run(r) o;
grant select on pgfs_data.log to public;

-- By version

-- No row if the version does not exist, or if gc has removed its operation.
create function pgfs_data.log_at(ws integer, version bigint)
returns setof pgfs_data.log_row language sql stable rows 1 as $$
    select o.*
    from (select * from pgfs_data.operation r where r.workspace = ws and r.version >= $2 order by r.version limit 1) r,
         pgfs_data.one_of_run(r, r.version - $2) o
    where pgfs_data.run_start(r.version, r.earlier) <= $2
$$;

-- In no particular order.
create function pgfs_data.log_in(ws integer, versions int8multirange)
returns setof pgfs_data.log_row language sql stable as $$
    select o.* from unnest(versions) stretch,
         lateral (select * from pgfs_data.operation
                  where workspace = ws and version >= lower(stretch) and version < upper(stretch) offset 0) r,
         pgfs_data.last_of_run(r) o
    union all
    select o.* from unnest(versions) stretch,
         lateral (select * from pgfs_data.operation
                  where workspace = ws and version between lower(stretch) and pgfs_data.run_end(ws, upper(stretch) - 1)
                    and earlier is not null offset 0) r,
         pgfs_data.earlier_of_run(r) o
    where o.version >= lower(stretch) and o.version < upper(stretch)
$$;

-- The next two include both bounds, and return their rows in order. With a `limit`, and no `order by` of its own,
-- a caller reads only as far as it needs. PostgreSQL runs a select list's series after the sort.
create function pgfs_data.log_forwards(ws integer, first bigint, last bigint default 9223372036854775807)
returns setof pgfs_data.log_row language sql stable as $$
    select o.*
    from (select r, generate_series(r.version - greatest(pgfs_data.run_start(r.version, r.earlier), first),
                                    greatest(r.version - last, 0), -1) as back
          from pgfs_data.operation r
          where r.workspace = ws and r.version between first and pgfs_data.run_end(ws, last) order by r.version) runs,
         pgfs_data.one_of_run(r, back) o
$$;

create function pgfs_data.log_backwards(ws integer, first bigint, last bigint)
returns setof pgfs_data.log_row language sql stable as $$
    select o.*
    from (select r, generate_series(greatest(r.version - last, 0),
                                    r.version - greatest(pgfs_data.run_start(r.version, r.earlier), first)) as back
          from pgfs_data.operation r
          where r.workspace = ws and r.version between first and pgfs_data.run_end(ws, last)
          order by r.version desc) runs,
         pgfs_data.one_of_run(r, back) o
$$;

-- By step

create function pgfs_data.log_of_step(ws integer, step bigint)
returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.log o where o.step = $2 and o.workspace = ws
$$;

-- The next two return their rows in order, as log_forwards and log_backwards do.
create function pgfs_data.log_of_step_forwards(ws integer, step bigint)
returns setof pgfs_data.log_row language sql stable as $$
    select o.*
    from (select r, generate_series(coalesce(cardinality(r.earlier), 0), 0, -1) as back from pgfs_data.operation r
          where r.step = $2 and r.workspace = ws order by r.version) runs,
         pgfs_data.one_of_run(r, back) o
$$;

create function pgfs_data.log_of_step_backwards(ws integer, step bigint)
returns setof pgfs_data.log_row language sql stable as $$
    select o.*
    from (select r, generate_series(0, coalesce(cardinality(r.earlier), 0)) as back from pgfs_data.operation r
          where r.step = $2 and r.workspace = ws order by r.version desc) runs,
         pgfs_data.one_of_run(r, back) o
$$;

-- By file

-- Only the inode's operations that have a `change`.
-- With "workspace = ws", the planner may read the whole workspace by the primary key before the table is analysed.
-- Only the index on (inode, workspace) can serve the comparison of pairs.
create function pgfs_data.log_changes_of(ws integer, ino bigint)
returns setof pgfs_data.log_row language sql stable as $$
    select o.* from pgfs_data.operation r, pgfs_data.last_of_run(r) o
    where r.inode = ino and (r.inode, r.workspace) between (ino, ws) and (ino, ws) and r.change is not null offset 0
$$;

-- In the next two, "|| ''" is the indexes' expression, and the workspace is checked last, for the reason given above.

-- Only the operations at the path that have a `change`.
create function pgfs_data.log_changes_at(ws integer, file text)
returns setof pgfs_data.log_row language sql stable as $$
    select o.* from (select * from pgfs_data.operation where path || '' = file and change is not null offset 0) r,
         pgfs_data.last_of_run(r) o
    where r.workspace = ws
$$;

-- The operations whose path or old path is `top` or lies below it. `top` must not be the root.
create function pgfs_data.log_under(ws integer, top text)
returns setof pgfs_data.log_row language sql stable as $$
    select o.* from (select * from pgfs_data.operation
                     where path || '' = top or path || '' ^@ (top || '/')
                        or old_path || '' = top or old_path || '' ^@ (top || '/') offset 0) r,
         pgfs_data.last_of_run(r) o
    where r.workspace = ws
    union all
    select o.* from (select * from pgfs_data.operation where path || '' = top or path || '' ^@ (top || '/') offset 0) r,
         pgfs_data.earlier_of_run(r) o
    where r.workspace = ws
$$;

-- Rare operations, found without reading the others

-- The first operation of each edit.
create function pgfs_data.log_edits(ws integer) returns setof pgfs_data.log_row language sql stable as $$
    select o.* from pgfs_data.operation r, pgfs_data.last_of_run(r) o
    where r.workspace = ws and pgfs_data.starts_edit(r.span)
$$;

create function pgfs_data.log_directory_moves(ws integer) returns setof pgfs_data.log_row language sql stable as $$
    select o.* from pgfs_data.operation r, pgfs_data.last_of_run(r) o
    where r.workspace = ws and r.old_path is not null and r.mode >> 12 = 4
$$;

-- By time

-- The operations at or after a recent moment. It also reads those of other workspaces: "+ 0" forces the index on `at`.
create function pgfs_data.log_since(ws integer, moment timestamptz)
returns setof pgfs_data.log_row language sql stable as $$
    select o.* from pgfs_data.operation r, pgfs_data.last_of_run(r) o where r.at >= moment and r.workspace + 0 = ws
    union all
    select o.* from pgfs_data.operation r, pgfs_data.earlier_of_run(r) o
    where r.at >= moment and r.workspace + 0 = ws and o.at >= moment
$$;

-- Everything

-- For callers that can afford to read the workspace's whole log, whatever their conditions are.
create function pgfs_data.log_all(ws integer) returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.log where workspace = ws
$$;

-- Appending without a mount

-- Whether the workspace has a quota, or has ever had a policy.
create function pgfs_data.has_rules(ws integer) returns boolean language plpgsql stable as $$
begin
    return exists (select from pgfs_data.policy p where p.workspace = ws)
        or exists (select from pgfs_data.workspace w where w.id = ws and w.quota is not null);
end $$;

-- Takes the branch's lease, commits one batch and releases the lease, all in one transaction. Returns false if the
-- lease is held, or if the head or the number of purges is not the expected one, or if the workspace has rules and the
-- batch `is_unchecked`. `batch_writer` is used only for this batch, so the call may be repeated when its reply was lost.
create function pgfs_data.commit_if_free(
    ws integer, branch_id integer, expected_head bigint, batch_writer uuid, batch_position bigint,
    batch_digest bytea, operations pgfs_data.operation[], inodes pgfs_data.inode_version[],
    entries pgfs_data.entry_version[], blocks pgfs_data.block_version[], chunks pgfs_data.chunk[], purges bigint,
    is_unchecked boolean
) returns boolean language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    is_committed boolean := false;
begin
    perform pgfs_data.keep_chunks(ws);
    update pgfs_data.branch b set lease_holder = batch_writer
    where b.workspace = ws and b.id = branch_id and b.head = expected_head and b.lease_holder is null
      and b.deleted_at is null and (select w.deleted_at is null from pgfs_data.workspace w where w.id = ws);
    if not found then
        return exists (select from pgfs_data.batch b where b.workspace = ws and b.writer = batch_writer);
    end if;
    if purges = (select count(*) from pgfs_data.seal s where s.workspace = ws and s.kind = 'purge')
       and not (is_unchecked and pgfs_data.has_rules(ws)) then
        is_committed := pgfs_data.commit_batch(ws, branch_id, expected_head, batch_writer, batch_position, batch_digest,
                                               operations, inodes, entries, blocks, chunks);
    end if;
    update pgfs_data.branch b set lease_holder = null, lease_epoch = b.lease_epoch + is_committed::integer
    where b.workspace = ws and b.id = branch_id;
    return is_committed;
end $$;

-- Single paths. Planning these queries takes longer than running them, so each is planned only once.

-- A directory, and then what each of the names in turn leads to, for as long as there is something.
create function pgfs_data.follow_names(ws integer, dir bigint, names bytea[], view int8multirange)
returns table (inode bigint, state pgfs_data.attributes)
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
begin
    perform pgfs_data.readable(ws, view);
    inode := dir;
    for n in 0 .. cardinality(names) loop
        if n > 0 then
            inode := (select e.inode from pgfs_data.entry_at(ws, follow_names.inode, names[n], view) e);
        end if;
        exit when inode is null;
        state := (select a from pgfs_data.inode_at(ws, follow_names.inode, view) a);
        return next;
    end loop;
end $$;

-- What is at a path. For a file of up to `most` bytes that was written at once, also its block's one row and the chunks.
create function pgfs_data.open_path(
    ws integer, tip bigint, path text, most integer, out view int8multirange, out inode bigint,
    out state pgfs_data.attributes, out written bigint, out slices bytea, out hashes bytea[], out chunks bytea[]
) language plpgsql stable set plan_cache_mode = force_generic_plan as $$
declare
    layers bigint;
begin
    view := pgfs_data.view_of(ws, tip);
    perform pgfs_data.readable(ws, view);
    inode := pgfs_data.find(ws, path, view);
    state := (select a from pgfs_data.inode_at(ws, open_path.inode, view) a);
    if state.mode >> 12 = 8 and state.size between 1 and most then
        select r.version, r.slices, count(*) over () into written, slices, layers
        from pgfs_data.block_rows(ws, open_path.inode, state.generation, 0, view) r;
        if layers = 1 and octet_length(slices) <= 48 * 16 then
            select array_agg(c.hash), array_agg(c.data) into hashes, chunks
            from generate_series(0, octet_length(slices) - 48, 48) at,
                 lateral (select c.hash, pgfs_data.data_of(c) as data from pgfs_data.chunk c
                          where c.workspace = ws and c.hash = substring(slices from at + 17 for 32) offset 0) c;
        else
            written := null;
        end if;
    end if;
end $$;
