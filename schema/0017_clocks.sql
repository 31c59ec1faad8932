-- Clocks that jump. docs/storage.md explains what is recorded, and docs/clocks.md what follows from it.

-- An operation that another clock may have dated than the one before it. Only here can times decrease along a timeline.
-- The row comes from the operation's `detail`, and outlasts it.
create table pgfs_data.clock_change (
    workspace   integer not null,
    version     bigint not null,
    at          timestamptz not null,
    previous_at timestamptz not null,  -- of the operation before it on the timeline
    jump        bigint,                -- how far the clock was set in between, in µs; null where nobody could measure it
    step        bigint not null,       -- the first that began after it
    primary key (workspace, version)
);
call pgfs_data.protect('clock_change');

-- An hour in which rows are dated that were not written then. gc goes by when it noted the hour instead.
create table pgfs_data.misdated_hour (
    workspace integer not null,
    hour      timestamptz not null,
    kind      text not null,     -- ahead; behind; or late, if the rows may also have been on their way for long
    noted     double precision,  -- the workspace's `elapsed` when gc first saw the last of those rows
    primary key (workspace, hour)
);
call pgfs_data.protect('misdated_hour');

alter table pgfs_data.workspace
    add clock_at timestamptz not null default clock_timestamp(),  -- a time that has surely come
    add clock    jsonb not null default '{}';                     -- how much time has been seen to pass
update pgfs_data.workspace w
set clock_at = least(clock_at, coalesce(collected_at, (select max(head_at) from pgfs_data.branch where workspace = w.id)));
grant update (clock_at, clock) on pgfs_data.workspace to public;
alter table pgfs_data.workspace alter clock set statistics 0;

create function pgfs_data.hour_of(moment timestamptz) returns timestamptz language sql immutable
return date_bin('1 hour', moment, timestamptz '2000-01-01Z');

-- Times, from three multiranges: those of the first but not the second, and those of the third.
create function pgfs_data.recent(parts text[]) returns tstzmultirange language sql stable
return parts[1]::tstzmultirange - parts[2]::tstzmultirange + parts[3]::tstzmultirange;

create function pgfs_data.note_clock_change() returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    change json := new.detail -> 'clock';
begin
    -- gc and purge change a row by adding it again.
    if change is not null and not exists (select from pgfs_data.clock_change c
                                          where c.workspace = new.workspace and c.version = new.version) then
        insert into pgfs_data.clock_change
        values (new.workspace, new.version, new.at,
                coalesce((select o.at from pgfs_data.segment s,
                               pgfs_data.log_at(new.workspace, case
                                   when new.version > pgfs_data.first_version(s.number) then new.version - 1
                                   else coalesce(s.replaced, s.base) end) o
                          where s.workspace = new.workspace and s.number = pgfs_data.segment_of(new.version)), new.at),
                (change ->> 'jump')::bigint,
                coalesce((select s.id from pgfs_data.step s  -- this very operation's may have begun on either side
                          where s.workspace = new.workspace and s.id = new.step
                            and s.started_at between new.at - interval '1 hour' and new.at),
                         (select w.next_step from pgfs_data.workspace w where w.id = new.workspace)));
    end if;
    return null;
end $$;

create trigger note_clock_change after insert on pgfs_data.operation
for each row when (new.detail is not null) execute function pgfs_data.note_clock_change();

-- For each time that gc will take for a row's age. The argument names its column.
create function pgfs_data.note_misdated() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    slack constant interval := '1 minute';
    ws integer;
    dated timestamptz;
    known timestamptz;
begin
    if current_setting('pgfs.restoring', true) = 'on' then
        return null;
    elsif tg_table_name = 'workspace' then
        ws := new.id;
    else
        ws := new.workspace;
    end if;
    case tg_argv[0]
    when 'head_at' then dated := new.head_at;
    when 'deleted_at' then dated := new.deleted_at;
    when 'needed_at' then dated := coalesce(new.needed_at, new.created_at);
    when 'ended_at' then dated := new.ended_at;
    when 'at' then dated := new.at;
    end case;
    known := (select w.clock_at from pgfs_data.workspace w where w.id = ws);
    if dated < greatest(known, clock_timestamp()) - slack then
        insert into pgfs_data.misdated_hour as h
        values (ws, pgfs_data.hour_of(dated),
                case when clock_timestamp() < known - slack or exists (
                         select from pgfs_data.clock_change c
                         where c.workspace = ws and dated >= c.at and dated < c.previous_at - slack)
                     then 'behind' else 'late' end)
        on conflict (workspace, hour) do update
        set noted = null, kind = case when h.kind = 'behind' then h.kind else excluded.kind end
        where h.noted is not null or h.kind not in ('behind', excluded.kind);
    else
        update pgfs_data.misdated_hour h set noted = null
        where h.workspace = ws and h.hour = pgfs_data.hour_of(dated) and h.noted is not null and h.kind = 'ahead';
    end if;
    return null;
end $$;

create trigger note_head after update of head_at on pgfs_data.branch
for each row execute function pgfs_data.note_misdated('head_at');
create trigger note_deletion after update of deleted_at on pgfs_data.branch
for each row execute function pgfs_data.note_misdated('deleted_at');
create trigger note_deletion after update of deleted_at on pgfs_data.workspace
for each row execute function pgfs_data.note_misdated('deleted_at');
create trigger note_need after insert or update of needed_at on pgfs_data.savepoint
for each row execute function pgfs_data.note_misdated('needed_at');
create trigger note_end after update of ended_at on pgfs_data.step
for each row execute function pgfs_data.note_misdated('ended_at');
create trigger note_time after insert on pgfs_data.decision
for each row execute function pgfs_data.note_misdated('at');
create trigger note_time after insert on pgfs_data.clock_change
for each row execute function pgfs_data.note_misdated('at');

revoke execute on function pgfs_data.note_clock_change, pgfs_data.note_misdated from public;

-- The last of these versions up to a moment, or else the first. One clock dated them all, so their times rise.
create function pgfs_data.last_version_by(ws integer, versions int8multirange, moment timestamptz) returns bigint
language plpgsql stable strict as $$
declare
    low bigint;
    high bigint;
    probe record;
begin
    select first.version, last.version into low, high
    from unnest(versions) stretch,
         lateral (select o.version, o.at from pgfs_data.log_forwards(ws, lower(stretch)) o limit 1) first,
         lateral (select o.version from pgfs_data.log_backwards(ws, 0, upper(stretch) - 1) o limit 1) last
    where first.at <= moment and first.version <= last.version order by first.version desc limit 1;
    if not found then
        return lower(versions);
    end if;
    -- Branches interleave: bisect instead of using the time index.
    while low < high loop
        select o.version, o.at into probe from pgfs_data.log_forwards(ws, low + (high - low) / 2 + 1) o limit 1;
        if probe.at <= moment then
            low := probe.version;
        else
            high := low + (high - low) / 2;
        end if;
    end loop;
    -- The true one may be among those that are thinned.
    return coalesce((select t.first from pgfs_data.thinned t
                     where t.workspace = ws and not t.partly and t.first = low + 1 and t.began_at <= moment
                       and t.first <@ versions), low);
end $$;

-- How far the asker's clock has been set since it showed these times, if it has and the asker says so.
create function pgfs_data.jump_since(first_at timestamptz, last_at timestamptz) returns interval language sql stable
return (select (span ->> 2)::bigint * interval '1 microsecond'
        from (select span from json_array_elements(nullif(current_setting('pgfs.clock_jumps', true), '')::json)
                               with ordinality given(span, n)
              where extract(epoch from first_at) * 1000000 >= (span ->> 0)::bigint
                and extract(epoch from last_at) * 1000000 <= (span ->> 1)::bigint
              order by n desc limit 1) latest
        where abs((span ->> 2)::bigint) >= 1000000);

-- A branch's timeline, cut at each change of clock. `jump` led to a piece, and `next_jump` leads on to `next_at`.
-- The last piece ends at the present. If the clock cannot have run from there to here, its jump counts as taken back.
create function pgfs_data.clock_pieces(ws integer, branch_id integer, present timestamptz)
returns table (versions int8multirange, first_at timestamptz, last_at timestamptz, next_at timestamptz,
               jump interval, next_jump interval, is_recorded boolean, is_last boolean)
language plpgsql stable strict rows 10 as $$
declare
    line int8multirange := pgfs_data.timeline(ws, branch_id);
    head_at timestamptz := (select b.head_at from pgfs_data.branch b where b.workspace = ws and b.id = branch_id);
begin
    return query
    select line * int8multirange(int8range(c.version, lead(c.version) over later)),
           c.at, lead(c.previous_at, 1, head_at) over later,
           lead(c.at, 1, present + interval '1 microsecond') over later, c.jump,
           case when lead(c.version) over later is not null then lead(c.jump) over later
                else coalesce(pgfs_data.jump_since(c.at, head_at), case
                    when head_at <= present + interval '1 minute'
                         and (c.at + interval '1 day' < c.previous_at and c.previous_at <= present) is not true
                    then interval '0'
                    when head_at - c.jump <= present then -c.jump end) end,
           c.is_recorded, lead(c.version) over later is null
    from (select k.version, k.at, k.previous_at, k.jump * interval '1 microsecond' as jump, true as is_recorded
          from pgfs_data.clock_change k where k.workspace = ws and k.version <@ line
          union all
          -- Format 1 has no such records.
          select o.version, o.at, null, null, false from pgfs_data.log_at(ws, lower(line)) o
          where not exists (select from pgfs_data.clock_change k where k.workspace = ws and k.version = lower(line))) c
    window later as (order by c.version);
end $$;

-- The trees that a moment may mean on a branch. `is_elapsed` says that it was counted back from the present.
-- A tree is sure where a clock is known to have shown that moment while it stood. Failing that, the moment lies in a
-- gap between two operations in which the clock may have jumped, or else in one in which it did.
create function pgfs_data.versions_at(
    ws integer, branch_id integer, moment timestamptz, present timestamptz, is_elapsed boolean
) returns table (version bigint, is_sure boolean) language plpgsql stable strict rows 1 as $$
begin
    return query
    with piece as materialized (
        select * from pgfs_data.clock_pieces(ws, branch_id, present)
    ), candidate(version, doubt, gap) as (
        -- Among a piece's operations.
        select found.version, (unseen.gap is not null)::integer, unseen.gap
        from piece p
        cross join lateral (select pgfs_data.last_version_by(ws, p.versions, moment) offset 0) found(version)
        left join lateral (
            select tstzrange(before.at, after.at)
            from (select o.at from pgfs_data.log_backwards(ws, 0, found.version) o limit 1) before,
                 (select o.at
                  from pgfs_data.log_forwards(ws, lower(p.versions - int8multirange(int8range(0, found.version, '[]')))) o
                  limit 1) after
            where (not p.is_recorded or p.is_last and after.at > present + interval '1 minute')
              and before.at < moment and moment < after.at
        ) unseen(gap) on true
        where moment between p.first_at and p.last_at
        union all
        -- After its last, by the clock before the jump or by the one after.
        select pgfs_data.last_version_by(ws, p.versions, 'infinity'), 0, null from piece p
        where moment >= p.last_at and moment < p.next_at - p.next_jump
           or moment >= p.last_at + p.next_jump and moment < p.next_at
        union all
        -- Among its operations by the next clock, if that took this one's jump back or is the one that counts.
        select pgfs_data.last_version_by(ws, p.versions, moment - p.next_jump), 0, null from piece p
        where moment - p.next_jump between p.first_at and p.last_at and p.next_jump <> interval '0'
          and (is_elapsed or p.jump + p.next_jump between interval '-1 minute' and interval '1 minute')
        union all
        -- The clock was set back since the head was written, by who knows how much.
        select upper(p.versions) - 1, 0, null from piece p
        where is_elapsed and p.is_last and p.next_jump is null and p.next_at < p.last_at
        union all
        select pgfs_data.last_version_by(ws, p.versions, 'infinity'), 1 + (p.next_jump is not null)::integer,
               tstzrange(p.last_at, p.next_at)
        from piece p where moment > p.last_at and moment < p.next_at
    ), best as (
        -- A night on which the machine was off is likelier than the year that a wrong clock skipped.
        select c.version, c.doubt, c.gap
        from (select *, min(m.doubt) over () as least_doubt,
                     min(upper(m.gap) - lower(m.gap)) over (partition by m.doubt) as shortest
              from candidate m) c
        where c.doubt = c.least_doubt and (c.gap is null or upper(c.gap) - lower(c.gap) <= 2 * c.shortest)
    )
    select b.version, b.doubt = 0 from best b
    union
    -- What a wrong clock dated elsewhere may have been made in that gap.
    select pgfs_data.last_version_by(ws, p.versions, 'infinity'), false from best b, piece p
    where p.next_at < p.last_at
      and (p.next_at <@ b.gap and moment < p.next_at or b.gap @> p.last_at and moment >= p.last_at);
end $$;

-- The version on a branch's timeline that a time means.
create function pgfs_data.version_meant(
    ws integer, branch_id integer, moment timestamptz, present timestamptz, is_elapsed boolean
) returns bigint language plpgsql stable strict as $$
declare
    here pgfs_data.branch := (select b from pgfs_data.branch b where b.workspace = ws and b.id = branch_id);
    versions bigint[];
    is_sure boolean;
    first record;
begin
    select array_agg(distinct v.version order by v.version), bool_or(v.is_sure) into versions, is_sure
    from pgfs_data.versions_at(ws, branch_id, moment, present, is_elapsed) v;
    -- The mount's clock may run ahead of this one, or have done so.
    if moment > greatest(present, here.head_at) and is_sure is not true then
        perform pgfs_data.refuse(format('%s is in the future.', pgfs_data.moment_text(moment)),
                                 format('the latest refs are now and %s', pgfs_data.moment_text(present)));
    elsif pg_is_in_recovery() and moment > here.head_at and here.head = any (versions) then
        perform pgfs_data.refuse_ahead(pgfs_data.moment_text(moment))
        where not pgfs_data.has_replayed(ws, branch_id, here.head, moment);
    end if;
    if versions is null then
        select o.version, o.at into first from pgfs_data.log_forwards(ws, 0) o limit 1;
        perform pgfs_data.refuse(format('%s is before the workspace began.', pgfs_data.moment_text(moment)),
                                 format('the earliest refs are %s and v%s',
                                        pgfs_data.moment_text(first.at), first.version));
    elsif cardinality(versions) > 1 then
        perform pgfs_data.refuse(
            format('%s could mean %s trees, since the clock was changed.', pgfs_data.moment_text(moment),
                   case when cardinality(versions) = 2 then 'two' else cardinality(versions)::text end),
            (select 'use ' || string_agg('v' || v || coalesce(' (dated ' || pgfs_data.moment_text(o.at) || ')', ''),
                                         ' or ' order by v) || '; pgfs log lists them in their true order'
             from unnest(versions) v left join pgfs_data.log_at(ws, v) o on true));
    end if;
    return versions[1];
end $$;

-- Whether a step began after a version, if the clock was set back between them. Else null, and their times tell.
create function pgfs_data.is_step_after(ws integer, branch_id integer, step_id bigint, version bigint) returns boolean
language sql stable
return (select bool_or(step_id >= c.step) from pgfs_data.clock_change c
        where c.workspace = ws and c.at < c.previous_at and (step_id >= c.step) = (is_step_after.version < c.version)
          and c.version <@ pgfs_data.timeline(ws, branch_id));

-- For a time that pgfs has stored itself: the latest that it may mean, and the first version for one before them all.
create or replace function pgfs_data.version_at(ws integer, branch_id integer, moment timestamptz, present timestamptz)
returns bigint language plpgsql stable strict as $$
begin
    return coalesce((select max(v.version)
                     from pgfs_data.versions_at(ws, branch_id, moment, greatest(present, clock_timestamp()), false) v),
                    lower(pgfs_data.timeline(ws, branch_id)));
end $$;

-- As in 0005, but for what a time means.
create or replace function pgfs_data.locate(ws integer, branch_id integer, ref text, present timestamptz)
returns bigint language plpgsql stable strict as $$
declare
    qualified text[] := regexp_match(pgfs_data.short_ref(ref), '^([^@]+)@(.+)$');
    spelled text := btrim(coalesce(qualified[2], ref));
    here pgfs_data.branch;
    moment timestamptz;
    saved bigint;
    other bigint;
begin
    select * into here from pgfs_data.branch b
    where b.workspace = ws and case when qualified is null then b.id = branch_id else b.name = qualified[1] end;
    if not found then
        perform pgfs_data.refuse_unknown(format('There is no branch named "%s".', qualified[1]), 'pgfs branches');
    elsif spelled = 'now' then
        return here.head;
    end if;

    if spelled ~ '^step:' then
        return pgfs_data.resolve_step(ws, spelled);
    end if;

    moment := pgfs_data.parse_moment(spelled, present);
    if moment is not null then
        return pgfs_data.version_meant(ws, here.id, moment, present, spelled ~* 'ago$');
    end if;

    saved := (select s.version from pgfs_data.savepoints_of(ws, here.id) s where s.name = spelled);
    other := (select b.head from pgfs_data.branch b where b.workspace = ws and b.name = spelled and qualified is null);
    if saved is not null and other is not null then
        perform pgfs_data.refuse(format('"%s" names both a savepoint and a branch.', spelled),
                                 format('use %s@%s for the savepoint, or %2$s@now for the branch', here.name, spelled));
    elsif coalesce(saved, other) is not null then
        return coalesce(saved, other);
    elsif spelled ~ '^task:' then
        return pgfs_data.resolve_task(ws, here.id, spelled);
    elsif spelled ~ '^(v[0-9]+|[0-9]{11,})$' then
        other := substring(spelled from '^v?([0-9]{1,18})$')::bigint;
        if not (exists (select from pgfs_data.log_at(ws, other)) or pgfs_data.is_thinned(ws, other)) then
            perform pgfs_data.refuse_ahead(spelled) where pg_is_in_recovery();
            perform pgfs_data.refuse(format('There is no version or savepoint "%s".', spelled), 'pgfs log');
        end if;
        -- An edit is one instant: its middle is no tree that anyone saw.
        return greatest(other, (select o.version + o.span from pgfs_data.operation o
                                where o.workspace = ws and o.version <= other and pgfs_data.starts_edit(o.span)
                                order by o.version desc limit 1));
    elsif qualified is not null and spelled ~ '^\d{9,}(\.\d+)?$' then
        return pgfs_data.locate(ws, here.id, '@' || spelled, present);
    end if;
    perform pgfs_data.refuse_unknown(format('"%s" is not a savepoint, a branch, a version, a step or a time.', spelled),
                                     'pgfs savepoints');
end $$;
