-- The functions and views of format 1 that must unpack a run: of operations, or of an inode's states.

create or replace function pgfs_data.refuse_version(ws integer, version bigint, spelled text) returns void
language plpgsql stable set search_path = pg_catalog, pg_temp as $$
declare
    gap pgfs_data.thinned;
    earlier bigint := version;
    later bigint;
begin
    while pgfs_data.is_thinned(ws, earlier) loop
        select * into gap from pgfs_data.thinned t
        where t.workspace = ws and not t.partly and t.first <= earlier order by t.first desc limit 1;
        later := coalesce(later, gap.last + 1);
        earlier := case when gap.first > pgfs_data.first_version(pgfs_data.segment_of(gap.first)) then gap.first - 1
                        else (select s.base from pgfs_data.segment s
                              where s.workspace = ws and s.number = pgfs_data.segment_of(gap.first)) end;
    end loop;
    later := (select o.version from pgfs_data.log_forwards(ws, later) o
              where not pgfs_data.is_thinned(ws, o.version)
                and o.version <@ (select pgfs_data.timeline(ws, s.branch) from pgfs_data.segment s
                                  where s.workspace = ws and s.number = pgfs_data.segment_of($2))
              limit 1);
    perform pgfs_data.refuse_thinned(
        format('%s is in history that gc has thinned.', spelled),
        coalesce('the nearest refs that are kept: ' || (
            select string_agg(format('v%s (%s)', o.version, pgfs_data.moment_text(o.at)), ' and ' order by o.version)
            from (select earlier union select later) nearest(kept), pgfs_data.log_at(ws, kept) o
        ), 'pgfs savepoints lists trees that were kept'));
end $$;

-- Expecting a single segment, PostgreSQL would read the whole log once for each. Being strict, this is not inlined, so
-- `rows` counts.
create function pgfs_data.named_segments(ws integer)
returns table (number integer, base bigint, branch_name text, view int8multirange, shown int8multirange)
language sql stable strict rows 2000 as $$
    select s.number, s.base, b.branch_name, b.view, b.shown
    from (select * from pgfs_data.named_branch b where b.ws = $1 offset 0) b
    join pgfs_data.segment s on s.workspace = $1 and s.branch = b.id
$$;

create or replace view pgfs_data.named_segment with (security_invoker) as
select w.id as ws, s.number, s.base, w.name as workspace_name, s.branch_name, s.view, s.shown
from pgfs_data.workspace w, pgfs_data.named_segments(w.id) s;

-- Not from pgfs_data.log: PostgreSQL cannot push a join on `step` or `path` into its union.
create or replace view pgfs.operations with (security_invoker) as
select s.workspace_name as workspace, s.branch_name as branch, o.version, o.at, o.kind, o.path || '' as path, o.actor,
       o.step, o.process, o.old_path || '' as old_path, o.pid, o.size, o.version <@ s.view as in_effect,
       t.source, pgfs_data.branch_name_of(o.workspace, t.source) as source_branch,
       (select e.kind from pgfs_data.edit_around(o.workspace, o.version) e) as via,
       (select e.version from pgfs_data.edit_around(o.workspace, o.version) e) as via_version,
       pgfs_data.is_thinned_at(o.workspace, o.version) as thinned
from pgfs_data.operation r
join pgfs_data.named_segment s on s.ws = r.workspace and s.number = pgfs_data.segment_of(r.version),
     lateral (select generate_series(coalesce(cardinality(r.earlier), 0), 0, -1)) each_one(back),
     pgfs_data.one_of_run(r, back) o,
     lateral (select case when r.version = pgfs_data.first_version(s.number) then s.base else r.source end) t(source)
where o.version <@ s.shown and r.kind <> 'descent';

-- In a filter that no index serves, PostgreSQL calls this for every row. So a setting keeps the latest answers, each
-- after all that it depends on.
create or replace function pgfs.version(workspace text, ref text) returns bigint language plpgsql stable strict as $$
declare
    question text := (statement_timestamp(), pg_current_snapshot(), current_user, current_setting('TimeZone'),
                      workspace, ref)::text;
    known text := coalesce(current_setting('pgfs.resolved', true), '');
    answer bigint;
begin
    if strpos(known, question) > 0 then
        return split_part(split_part(known, question, 2), ' ', 1)::bigint;
    end if;
    answer := (select pgfs_data.resolve(b.workspace, b.id, ref) from pgfs_data.find_branch($1) b);
    perform set_config('pgfs.resolved', right(known, 500) || question || answer || ' ', true);
    return answer;
end $$;

-- No index has the time and the version of each operation of a run, so the view cannot find a period by itself.
-- The two select lists are the same.
create function pgfs.operations_between(workspace text, old_ref text, new_ref text default 'now')
returns setof pgfs.operations language sql stable as $$
    select s.workspace_name, s.branch_name, o.version, o.at, o.kind, o.path, o.actor,
           o.step, o.process, o.old_path, o.pid, o.size, o.version <@ s.view,
           t.source, pgfs_data.branch_name_of(o.workspace, t.source),
           (select e.kind from pgfs_data.edit_around(o.workspace, o.version) e),
           (select e.version from pgfs_data.edit_around(o.workspace, o.version) e),
           pgfs_data.is_thinned_at(o.workspace, o.version)
    from (select b.workspace, pgfs_data.timeline(b.workspace, b.id) * multirange(int8range(old, greatest(old, new), '(]'))
          from pgfs_data.find_branch($1) b, pgfs.version($1, old_ref) old, pgfs.version($1, new_ref) new
          where old is not null and new is not null offset 0) period(ws, versions),
         pgfs_data.log_in(period.ws, period.versions) o
    join pgfs_data.named_segment s on s.ws = o.workspace and s.number = pgfs_data.segment_of(o.version),
         lateral (select case when o.version = pgfs_data.first_version(s.number) then s.base else o.source end) t(source)
    where o.kind <> 'descent'
$$;

create function pgfs.operations_between(workspace text, old_ref timestamptz, new_ref text default 'now')
returns setof pgfs.operations language sql stable
as $$ select * from pgfs.operations_between($1, pgfs_data.moment_text($2), $3) $$;

create function pgfs.operations_between(workspace text, old_ref text, new_ref timestamptz)
returns setof pgfs.operations language sql stable
as $$ select * from pgfs.operations_between($1, $2, pgfs_data.moment_text($3)) $$;

create function pgfs.operations_between(workspace text, old_ref timestamptz, new_ref timestamptz)
returns setof pgfs.operations language sql stable
as $$ select * from pgfs.operations_between($1, pgfs_data.moment_text($2), pgfs_data.moment_text($3)) $$;

create or replace function pgfs_data.paths_moved_back(ws integer, replaced bigint, base bigint) returns setof text
language plpgsql stable strict rows 1 cost 5000 as $$
declare
    versions int8multirange := (select range_agg(s) from pgfs_data.stretches_between(ws, replaced, base) s);
    after int8multirange;
    move record;
begin
    for move in
        select distinct o.inode, o.path from unnest(versions) stretch, pgfs_data.operation o
        where o.workspace = ws and o.version >= lower(stretch) and o.version < upper(stretch)
          and o.old_path is not null and o.mode >> 12 = 4
    loop
        after := coalesce(after, pgfs_data.view_of(ws, base));
        return query
        select distinct pgfs_data.path_text(back) || substr(inside.path, length(move.path) + 1)
        from pgfs_data.paths_at(ws, move.inode, after) back,
             lateral (select o.workspace, o.version, o.earlier, o.path from pgfs_data.operation o
                      where o.path || '' ^@ (move.path || '/') and back is not null
                      union all
                      select o.workspace, o.version, o.earlier, o.old_path from pgfs_data.operation o
                      where o.old_path || '' ^@ (move.path || '/') and back is not null offset 0) inside
        where inside.workspace = ws
          and int8range(pgfs_data.run_start(inside.version, inside.earlier), inside.version, '[]') && versions;
    end loop;
end $$;

create or replace view pgfs_data.rollback_change with (security_invoker) as
select named.ws, named.workspace_name, named.branch_name, named.in_effect,
       named.path, null::text collate "C" as old_path, named.version, named.at, 'rolled back' as change,
       named.actor, named.step, effect.inode, effect.size
from (
    select r.ws, s.workspace_name, s.branch_name, r.version <@ s.view as in_effect,
           r.path, r.version, r.at, r.actor, r.step, r.base, r.replaced, bool_or(r.moved) as moved
    from (
        select r.ws, r.version, r.at, r.actor, r.step, r.base, r.replaced, o.path, o.moved
        from (select *, pgfs_data.run_end(r.ws, upper(stretch) - 1) as run_end
              from pgfs_data.rollback r, pgfs_data.stretches_between(r.ws, r.replaced, r.base) stretch offset 0) r
        join (select workspace, version, earlier, path || '' as path, old_path is not null as moved
              from pgfs_data.operation
              union all
              select workspace, version, earlier, old_path || '', true from pgfs_data.operation
              where old_path is not null) o
            on o.workspace = r.ws and o.version between lower(r.stretch) and r.run_end
               and pgfs_data.run_start(o.version, o.earlier) < upper(r.stretch)
        union all
        select r.*, path collate "C", false
        from pgfs_data.rollback r, pgfs_data.paths_moved_back(r.ws, r.replaced, r.base) path
    ) r
    join pgfs_data.named_segment s on s.ws = r.ws and s.number = pgfs_data.segment_of(r.version)
    where r.version <@ s.shown
    group by 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
) named,
pgfs_data.rollback_effect(named.ws, named.path, pgfs_data.view_of(named.ws, named.replaced),
                          pgfs_data.view_of(named.ws, named.base), named.moved) effect;

create or replace function pgfs_data.step_bounds(ws integer, step_id bigint, out before bigint, out after bigint)
language plpgsql stable strict as $$
declare
    s pgfs_data.step;
    line int8multirange;
    first bigint;
begin
    select * into s from pgfs_data.step t where t.workspace = ws and t.id = step_id;
    if not found then
        perform pgfs_data.refuse(format('There is no step %s.', step_id), 'pgfs steps');
    end if;
    if s.thinned then
        perform pgfs_data.refuse_thinned(format('gc has thinned the history of step %s.', step_id),
                                         'pgfs savepoints lists trees that were kept');
    end if;
    line := pgfs_data.timeline(ws, s.branch);
    select min(o.version), max(o.version + coalesce(o.span, 0)) into first, after
    from unnest(pgfs_data.step_family(ws, array[step_id])) member, pgfs_data.log_of_step(ws, member) o
    where o.version <@ line and o.at <= coalesce(s.ended_at, 'infinity');
    if first is null then
        before := pgfs_data.version_at(ws, s.branch, s.started_at, s.started_at);
        after := before;
    else
        before := coalesce((select g.replaced from pgfs_data.segment g
                            where g.workspace = ws and g.number = pgfs_data.segment_of(first)
                              and first = pgfs_data.first_version(g.number)), first - 1);
    end if;
end $$;

-- A row of the log counts as one piece, unless a bound, a cut or the end of 512 versions lies inside it.
create or replace function pgfs_data.count_runs(ws integer, low bigint, high bigint, cuts int8multirange)
returns setof pgfs_data.tally language sql stable as $$
    select ws, sum(version - first + 1)::integer, min(first), max(version), min(first_at), max(at), step, edit,
           count(change)::integer, count(*) filter (where change = 'deleted')::integer, actor
    from (
        select *, count(*) filter (where is_break) over (order by version) as part from (
            select o.first, o.version, o.first_at, o.at, o.actor, o.step, o.change,
                   o.first - 1 <@ cuts or o.first_at - lag(o.at) over earlier > '30 s' as is_break,
                   case when o.version <= greatest(max(o.version + o.span) over earlier,
                                                   (select version + span from pgfs_data.edit_around(ws, low)))
                        then greatest(max(o.version) filter (where o.span is not null) over earlier,
                                      (select version from pgfs_data.edit_around(ws, low))) end as edit
            from (select r.version - greatest(back, whole) as first, r.version - back as version,
                         pgfs_data.earlier_time(r.at, coalesce(r.earlier[greatest(back, whole)], 0)) as first_at,
                         pgfs_data.earlier_time(r.at, coalesce(r.earlier[back], 0)) as at,
                         r.actor, r.step, case when back = 0 then r.change end as change, r.span
                  from (select r.version, r.at, r.earlier, r.actor, r.step, r.change, r.span, whole,
                               generate_series(0, r.version - start - whole) as back
                        from pgfs_data.operation r,
                             lateral (select pgfs_data.run_start(r.version, r.earlier)) s(start),
                             lateral (select case when start >= low and r.version <= high and start >> 9 = r.version >> 9
                                                       and (isempty(cuts) or not int8range(start, r.version) && cuts)
                                                  then r.version - start else 0 end) w(whole)
                        where r.workspace = ws and r.version between low and pgfs_data.run_end(ws, high)) r) o
            where o.version between low and high
              and o.version <> pgfs_data.first_version(pgfs_data.segment_of(o.version))
            window earlier as (order by o.version rows unbounded preceding)
        ) marked
    ) parted
    group by version >> 9, part, actor, step, edit
$$;

create or replace function pgfs_data.drop_tally() returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    block record;
begin
    for block in select distinct workspace, pgfs_data.run_start(version, earlier) & ~511 as low, version | 511 as high
                 from gone
    loop
        delete from pgfs_data.tally where workspace = block.workspace and first between block.low and block.high;
    end loop;
    return null;
end $$;

create or replace function pgfs_data.has_version(ws integer, wanted bigint, wanted_at timestamptz) returns boolean
language sql stable
return coalesce(
    (select o.at = wanted_at from pgfs_data.log_at(ws, wanted) o),
    (select b.first_version <= wanted from pgfs_data.batch b  -- gc or purge has removed the operation
     where b.workspace = ws and b.last_version >= wanted order by b.last_version limit 1),
    false);

-- An operation that records a change of clock may also have any time.
create or replace function pgfs_data.vet_rows(
    ws integer, first bigint, since timestamptz, operations pgfs_data.operation[], inodes pgfs_data.inode_version[],
    entries pgfs_data.entry_version[], blocks pgfs_data.block_version[]
) returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    logged pgfs_data.log_row[] := array(
        select o from generate_subscripts(operations, 1) n,
                      generate_series(0, coalesce(cardinality((operations[n]).earlier), 0)) back,
                      pgfs_data.one_of_run(operations[n], back) o
        order by n, back desc);
    last bigint := first + cardinality(logged) - 1;
begin
    perform pgfs_data.insist(
        array_ndims(operations) = 1 and array_lower(operations, 1) = 1
        and pgfs_data.segment_of(last) = pgfs_data.segment_of(first)
        and not exists (select from unnest(logged) with ordinality o
                        where (o.workspace = ws and o.version = first + o.ordinality - 1) is not true),
        'operations take the versions that follow the head');
    perform pgfs_data.insist(
        not exists (select from (select o.at, o.detail, lag(o.at, 1, since) over (order by o.version) as previous
                                 from unnest(logged) o) o
                    where o.at not between o.previous and greatest(o.previous, clock_timestamp()) + interval '1 day'
                          and (o.detail -> 'clock' ->> 'after')::bigint
                              is distinct from extract(epoch from o.previous) * 1000000
                       or o.at not between '1900-01-01Z' and '9000-01-01Z'
                       or abs((o.detail -> 'clock' ->> 'jump')::bigint) > 1e16),
        'an operation''s time is not before the last one''s, nor more than a day ahead of the server''s clock,'
        ' unless it records that its clock has changed');
    perform pgfs_data.insist(
        not exists (select from (select i.workspace, i.version, i.last_version from unnest(inodes) i
                                 union all select e.workspace, e.version, e.version from unnest(entries) e
                                 union all select b.workspace, b.version, b.version from unnest(blocks) b) r
                    where (r.workspace = ws and r.version >= first and r.last_version between r.version and last)
                          is not true),
        'a batch''s rows have its own workspace and versions');
end $$;

create or replace function pgfs_data.open_segment_checked(
    started pgfs_data.segment, branch_name text, batch_writer uuid, batch_position bigint, batch_digest bytea,
    operations pgfs_data.operation[], inodes pgfs_data.inode_version[]
) returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    ws integer := started.workspace;
    since timestamptz;
begin
    perform pgfs_data.insist(pgfs_data.require(ws, 'write'), 'it names no workspace');
    perform pgfs_data.insist(
        started.number = (select w.next_segment - 1 from pgfs_data.workspace w where w.id = ws for no key update)
        and not exists (select from pgfs_data.segment s where s.workspace = ws and s.number >= started.number),
        'a segment takes the next number');
    select o.at into since from pgfs_data.log_at(ws, started.base) o;
    perform pgfs_data.insist(found and cardinality(operations) = 1 and (operations[1]).earlier is null
                             and octet_length(batch_digest) = 32,
                             'a segment starts from a version that exists, with one operation');
    if branch_name is null then
        select b.head_at into since from pgfs_data.branch b
        where b.workspace = ws and b.id = started.branch and b.head = started.replaced
          and b.lease_holder = batch_writer and b.deleted_at is null for no key update;
        perform pgfs_data.insist(found, 'a rollback holds the lease, and records the head that it replaces');
    else
        perform pgfs_data.insist(
            started.branch = started.number and started.replaced is null and branch_name ~ '^[^/@]{1,128}$',
            'a fork has its first segment''s number, and a name without / or @');
    end if;
    perform pgfs_data.vet_rows(ws, pgfs_data.first_version(started.number), since, operations, inodes, '{}', '{}');
    perform pgfs_data.open_segment(started, branch_name, batch_writer, batch_position, batch_digest, operations, inodes);
end $$;

create or replace function pgfs_data.checkpoint_checked(ws integer, dir bigint, tip bigint) returns void
language plpgsql strict security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform pgfs_data.require(ws, 'write');
    perform pgfs_data.insist(exists (select from pgfs_data.log_at(ws, tip)), 'a checkpoint is of a version that exists');
    perform pgfs_data.checkpoint_if_wasteful(ws, dir, tip);
end $$;

create or replace function pgfs_data.guard_addition() returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    w pgfs_data.workspace;
begin
    perform pgfs_data.require(new.workspace, 'write');
    if new.workspace = any (pgfs_data.granted('admin')) then
        return new;
    elsif tg_table_name = 'savepoint' then
        perform pgfs_data.insist(
            exists (select from pgfs_data.log_at(new.workspace, new.version)),
            'a savepoint names a version that exists');
        return new;
    end if;
    select * into w from pgfs_data.workspace where id = new.workspace;
    perform pgfs_data.insist(new.id + 1 = case tg_table_name when 'step' then w.next_step else w.next_entry end,
                             'a record takes the next number');
    if tg_table_name = 'decision' then
        perform pgfs_data.insist(new.decided_by is null and new.verdict <> 'approved', 'an approval is asked for first');
    end if;
    return new;
end $$;

-- As in 0002, with the shorter forms of a field that docs/internals/storage.md describes.
create or replace function pgfs_data.earlier_state(earlier bytea, first bigint, view int8multirange) returns bigint[]
language plpgsql immutable strict as $$
declare
    plain bytea := earlier || ''::bytea;  -- decompressed once, not for each field
    states integer := pgfs_data.number_at(plain, 0, 4);
    at integer := 4;
    form integer := get_byte(plain, at) & 15;
    field integer;
    width integer;
    low integer := 0;
    high integer := states;
    middle integer;
    passed integer;
    bits bigint[] := array_fill(0, array[14]);
begin
    -- A run lies in one segment, of which a view holds a beginning.
    while high - low > 1 loop
        middle := (low + high) / 2;
        if first + (case form when 0 then middle else pgfs_data.number_at(plain, at + 1 + middle * form, form) end)
           <@ view then
            low := middle;
        else
            high := middle;
        end if;
    end loop;
    at := at + 1 + states * form;
    while at < length(plain) and states > 0 loop
        field := get_byte(plain, at) >> 4;
        form := get_byte(plain, at) & 15;
        if form = 0 then
            bits[field] := bits[get_byte(plain, at + 1)];
            at := at + 2;
        elsif form = 13 then
            bits[field] := bits[get_byte(plain, at + 1)] # pgfs_data.number_at(plain, at + 2, 8);
            at := at + 10;
        elsif form = 14 then
            if low < pgfs_data.number_at(plain, at + 1, 4) then
                bits[field] := (pgfs_data.number_at(plain, at + 9, 8) + low * pgfs_data.number_at(plain, at + 5, 4))
                               # pgfs_data.number_at(plain, at + 17, 8);
            end if;
            at := at + 25;
        elsif form <= 8 then
            bits[field] := pgfs_data.number_at(plain, at + 1 + low * form, form);
            at := at + 1 + states * form;
        else
            width := 1 << (form - 9);
            passed := 0;
            for repeat in 0 .. get_byte(plain, at + 1) - 1 loop
                passed := passed + get_byte(plain, at + 2 + repeat * (1 + width));
                if passed > low then
                    bits[field] := pgfs_data.number_at(plain, at + 3 + repeat * (1 + width), width);
                    exit;
                end if;
            end loop;
            at := at + 2 + get_byte(plain, at + 1) * (1 + width);
        end if;
    end loop;
    return bits;
end $$;
