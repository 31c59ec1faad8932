-- The files that each step opened for reading. Like the step, they are not versioned.

-- A row holds many paths, so that they share its header and its index entry, and PostgreSQL compresses them.
create table pgfs_data.step_read (
    workspace integer not null,
    step      integer not null,  -- half the size of step.id, since many steps have a row for only one file
    paths     text not null,     -- without their first slash, and joined by two slashes
    foreign key (workspace, step) references pgfs_data.step on delete cascade
);
create index step_read_by_step on pgfs_data.step_read (workspace, step) with (fillfactor = 100);  -- steps only rise
call pgfs_data.protect('step_read');  -- a writer adds to it only through add_reads

create function pgfs_data.split_reads(paths text) returns setof text language sql immutable as $$
    select '/' || path from string_to_table(paths, '//') path
$$;

-- Adds the paths that each step does not have yet, so a repeated call changes nothing. It skips the steps of other
-- branches. False if there was a purge after `last_purge`: the paths might bring a purged name back, so none is added.
create function pgfs_data.add_reads(ws integer, branch_id integer, last_purge bigint, steps bigint[], paths text[])
returns boolean language plpgsql strict security definer set search_path = pg_catalog, pg_temp as $$
declare
    reader bigint;
begin
    perform pgfs_data.require(ws, 'write');
    perform pg_advisory_xact_lock_shared(1885824628, ws);  -- waits for a purge that is under way
    if exists (select from pgfs_data.seal s where s.workspace = ws and s.kind = 'purge' and s.id > last_purge) then
        return false;
    end if;
    for reader in
        select s.id from pgfs_data.step s
        where s.workspace = ws and s.id = any(array(select distinct unnest(steps))) and s.branch = branch_id
        order by s.id for no key update
    loop
        insert into pgfs_data.step_read
        select ws, reader, string_agg(substr(path, 2), '//' order by path collate "C")
        from (select path, sum(octet_length(path)) over (order by path collate "C") / 32768 as lot
              from (select given.path from unnest(steps, paths) given(step, path) where given.step = reader
                    except
                    select pgfs_data.split_reads(r.paths) from pgfs_data.step_read r
                    where r.workspace = ws and r.step = reader) fresh) numbered
        group by lot;
    end loop;
    return true;
end $$;

create view pgfs.reads with (security_invoker) as
select w.name as workspace, b.name as branch, s.id as step, s.actor, path
from pgfs_data.step_read r
join pgfs_data.step s on s.workspace = r.workspace and s.id = r.step
join pgfs_data.workspace w on w.id = r.workspace and w.deleted_at is null
join pgfs_data.branch b on b.workspace = s.workspace and b.id = s.branch
cross join pgfs_data.split_reads(r.paths) path
where not path ^@ '/.pgfs-layer/';  -- those say that a step connected to a development database
grant select on pgfs.reads to public;

-- As in 0013, but for step_read.
create or replace function pgfs_data.record_bytes(ws integer) returns bigint language sql stable as $$
    select coalesce(sum(bytes), 0)::bigint from (
        select pg_column_size(t.*) from pgfs_data.segment t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.savepoint t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.batch t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.seal t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.thinned t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.checkpoint t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.tally t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.step t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.step_read t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.policy t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.decision t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.effect t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.review t where workspace = ws
        union all select pg_column_size(t.*) from pgfs_data.drill t where workspace = ws
    ) rows(bytes)
$$;
