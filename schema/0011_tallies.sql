-- Who worked when, so that a timeline need not read every operation.

-- One row is a run: what one actor did in one step or edit, within an aligned 512 versions and without a pause.
-- It is derived from operation. The rows of any 512 may be deleted together, and those are then counted when asked.
create table pgfs_data.tally (
    workspace  integer not null,
    operations integer not null,
    first      bigint not null,
    last       bigint not null,
    first_at   timestamptz not null,
    last_at    timestamptz not null,
    step       bigint,
    edit       bigint,            -- the version of its first operation
    changes    integer not null,  -- new versions of files
    deletions  integer not null,
    actor      text,
    primary key (workspace, first)
);

-- A run also ends after each of the versions in `cuts`.
create function pgfs_data.count_runs(ws integer, low bigint, high bigint, cuts int8multirange)
returns setof pgfs_data.tally language sql stable as $$
    select ws, count(*)::integer, min(version), max(version), min(at), max(at), step, edit, count(change)::integer,
           count(*) filter (where change = 'deleted')::integer, actor
    from (
        select *, count(*) filter (where is_break) over (order by version) as part from (
            select o.version, o.at, o.actor, o.step, o.change,
                   o.version - 1 <@ cuts or o.at - lag(o.at) over earlier > '30 s' as is_break,
                   case when o.version <= greatest(max(o.version + o.span) over earlier,
                                                   (select version + span from pgfs_data.edit_around(ws, low)))
                        then greatest(max(o.version) filter (where o.span is not null) over earlier,
                                      (select version from pgfs_data.edit_around(ws, low))) end as edit
            from pgfs_data.operation o
            where o.workspace = ws and o.version between low and high
              and o.version <> pgfs_data.first_version(pgfs_data.segment_of(o.version))
            window earlier as (order by o.version rows unbounded preceding)
        ) marked
    ) parted
    group by version >> 9, part, actor, step, edit
$$;

-- For each 512 that end among these versions.
create function pgfs_data.fill_tally(ws integer, low bigint, high bigint) returns void language plpgsql as $$
begin
    insert into pgfs_data.tally select * from pgfs_data.count_runs(ws, low & ~511, ((high + 1) & ~511) - 1, '{}')
    on conflict do nothing;
end $$;

-- As count_runs, within one segment. Only work outside steps and edits is sure to be cut.
create function pgfs_data.runs(ws integer, low bigint, high bigint, cuts int8multirange)
returns setof pgfs_data.tally language plpgsql stable as $$
begin
    return query
    with stored as materialized (
        select * from pgfs_data.tally t
        where t.workspace = ws and t.first >= (low + 511) & ~511 and t.first < (high + 1) & ~511
    ), usable as materialized (
        select * from stored s where s.first >> 9 not in (
            select c.first >> 9 from stored c
            where c.step is null and c.edit is null and int8range(c.first, c.last) && cuts)
    )
    select * from usable
    union all
    select counted.*
    from unnest(multirange(int8range(low, high, '[]'))
                - (select coalesce(range_agg(int8range(u.first & ~511, u.first | 511, '[]')), '{}') from usable u)) gap,
         pgfs_data.count_runs(ws, lower(gap), upper(gap) - 1, cuts) counted;
end $$;

-- gc and purge change a row by deleting it.
create function pgfs_data.drop_tally() returns trigger language plpgsql as $$
declare
    block record;
begin
    for block in select distinct workspace, version & ~511 as low from gone loop
        delete from pgfs_data.tally where workspace = block.workspace and first between block.low and block.low | 511;
    end loop;
    return null;
end $$;

create trigger drop_tally after delete on pgfs_data.operation referencing old table as gone
for each statement execute function pgfs_data.drop_tally();
