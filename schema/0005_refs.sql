-- Refs. This is their only parser: commands and SQL both come here.

-- For a name that a replica may have yet to receive.
create function pgfs_data.refuse_unknown(cause text, hint text) returns void language sql stable
return pgfs_data.refuse(cause, hint || case when pg_is_in_recovery() then '; if it is new, ' || pgfs_data.lag_hint()
                                            else '' end);

create function pgfs_data.refuse_ahead(spelled text) returns void language plpgsql stable as $$
begin
    raise exception using errcode = 'PF010', message = format('This replica has not reached %s.', spelled),
                          hint = 'the ref now is the latest tree that it has; or ' || pgfs_data.lag_hint();
end $$;

-- Whether a replica can vouch that a branch, whose head the caller has seen, did not change again up to a moment.
-- It is volatile to look at the head after the replay's clock: the caller's snapshot is older than both.
create function pgfs_data.has_replayed(ws integer, branch_id integer, seen bigint, moment timestamptz) returns boolean
language plpgsql volatile as $$
begin
    -- The second is for a mount to commit what it did at that moment.
    if current_setting('transaction_isolation') = 'read committed'
       and pg_last_xact_replay_timestamp() >= moment + interval '1 second' then
        return exists (select from pgfs_data.branch b where b.workspace = ws and b.id = branch_id and b.head = seen);
    end if;
    return false;
end $$;

-- WORKSPACE or WORKSPACE/BRANCH.
create function pgfs_data.find_branch(spelled text) returns pgfs_data.branch language plpgsql stable strict as $$
declare
    workspace_name text := split_part(spelled, '/', 1);
    branch_name text := coalesce(substring(spelled from '/(.*)'), 'main');
    ws integer := (select w.id from pgfs_data.workspace w where w.name = workspace_name and w.deleted_at is null);
    result pgfs_data.branch;
begin
    if ws is null and exists (select from pgfs_data.workspace w where w.name = workspace_name || '@deleted-' || w.id) then
        perform pgfs_data.refuse(format('Workspace "%s" was deleted.', workspace_name),
                                 format('pgfs undelete workspace %s brings it back', workspace_name));
    elsif ws is null then
        perform pgfs_data.refuse_unknown(format('There is no workspace named "%s".', workspace_name), 'pgfs workspaces');
    end if;
    select * into result from pgfs_data.branch b where b.workspace = ws and b.name = branch_name;
    if not found then
        perform pgfs_data.refuse_unknown(format('Workspace "%s" has no branch named "%s".', workspace_name, branch_name),
                                         'pgfs branches');
    end if;
    return result;
end $$;

-- The savepoints that a branch can name: its own, and those on its timeline that it has not named over.
create function pgfs_data.savepoints_of(ws integer, branch_id integer) returns setof pgfs_data.savepoint
language sql stable as $$
    select distinct on (s.name) * from pgfs_data.savepoint s
    where s.workspace = ws
      and (s.branch = branch_id or s.branch < branch_id
           and int8multirange(int8range(s.version, s.version, '[]'),
                              int8range(pgfs_data.first_version(s.branch), pgfs_data.first_version(s.branch), '[]'))
               <@ (select pgfs_data.timeline(ws, branch_id)))
    order by s.name, s.branch desc
$$;

-- The instants at which the session's clock showed this: two when it was set back, none when it skipped.
create function pgfs_data.instants_of(shown timestamp) returns setof timestamptz language sql stable as $$
    select distinct instant
    from unnest(array[-1, 0, 1] :: integer[]) days,
         lateral (select (shown + days * interval '1 day')::timestamptz - days * interval '24 hours') i(instant)
    where instant::timestamp = shown
$$;

-- Patterns take more than linear time, and errors repeat the ref.
create function pgfs_data.short_ref(ref text) returns text language plpgsql stable strict as $$
begin
    if length(ref) > 500 then
        perform pgfs_data.refuse('A ref has at most 500 characters.', 'pgfs savepoints');
    end if;
    return ref;
end $$;

-- Null for text that is not spelled like a time. Digits beyond microseconds are cut, never rounded up.
create function pgfs_data.parse_moment(spelled text, present timestamptz) returns timestamptz
language plpgsql stable as $$
declare
    clock constant text := '\d{1,2}:\d\d(?::\d\d(?:\.\d{1,6})?)?';
    cut text := regexp_replace(pgfs_data.short_ref(spelled), '(^@\d+|:\d\d)[.,](\d{1,6})\d*', '\1.\2');
    m text[];
    instants timestamptz[];
    moment timestamptz;
begin
    if cut ~ '^@\d+(\.\d+)?$' then
        moment := 'epoch'::timestamptz + (substr(cut, 2) || ' seconds')::interval;
    elsif cut ~* ('^\d{4}-\d\d-\d\d[T ]' || clock || ' ?(Z|UTC|[+-]\d\d(:?\d\d)?)$') then
        moment := cut::timestamptz;
    elsif cut ~* ('^\d{4}-\d\d-\d\d([T ]' || clock || ')?$') then
        instants := array(select * from pgfs_data.instants_of(cut::timestamp) order by 1);
        if cardinality(instants) = 0 then
            perform pgfs_data.refuse(format('The clock never showed %s: it was set forward.', spelled),
                                     format('give a zone, as in %s', pgfs_data.moment_text(cut::timestamptz)));
        elsif cardinality(instants) > 1 then
            perform pgfs_data.refuse(format('The clock showed %s twice.', spelled),
                                     format('use %s or %s', pgfs_data.moment_text(instants[1]),
                                            pgfs_data.moment_text(instants[2])));
        end if;
        moment := instants[1];
    elsif cut ~ ('^' || clock || '$') then
        moment := (select max(i) from generate_series(0, 2) days,
                                      pgfs_data.instants_of(present::date - days + cut::time) i
                   where i <= present);
    else
        m := regexp_match(lower(cut), '^((?:\d+(?:\.\d+)? *(?:ms|s|secs?|seconds?|m|mins?|minutes?'
                                      '|h|hrs?|hours?|d|days?|w|weeks?) *)+) ago$');
        moment := present - regexp_replace(m[1], '([a-z])(\d)', '\1 \2', 'g')::interval;
    end if;
    -- No client's calendar goes further.
    if moment not between '0001-01-02Z' and '9999-12-31Z' then
        raise datetime_field_overflow;
    end if;
    return moment;
exception when data_exception then
    perform pgfs_data.refuse(format('"%s" is not a valid time.', spelled),
                             'write a time as 2026-12-25 14:03, 14:03 or "10m ago"');
end $$;

-- The last version on a branch's timeline up to a moment.
create function pgfs_data.version_at(ws integer, branch_id integer, moment timestamptz, present timestamptz)
returns bigint language plpgsql stable strict as $$
declare
    low bigint;
    high bigint;
    probe record;
begin
    -- The mount's clock may run ahead of this one.
    if moment > greatest(present, (select b.head_at from pgfs_data.branch b
                                   where b.workspace = ws and b.id = branch_id)) then
        perform pgfs_data.refuse(format('%s is in the future.', pgfs_data.moment_text(moment)),
                                 format('the latest refs are now and %s', pgfs_data.moment_text(present)));
    end if;
    if pg_is_in_recovery() then
        perform pgfs_data.refuse_ahead(pgfs_data.moment_text(moment)) from pgfs_data.branch b
        where b.workspace = ws and b.id = branch_id
          and case when moment > b.head_at then not pgfs_data.has_replayed(ws, b.id, b.head, moment) end;
    end if;
    select first.version, last.version into low, high
    from (select pgfs_data.timeline(ws, branch_id) offset 0) t(line), unnest(t.line) stretch,
         lateral (select o.version, o.at from pgfs_data.operation o
                  where o.workspace = ws and o.version = lower(stretch) limit 1) first,
         lateral (select o.version from pgfs_data.operation o
                  where o.workspace = ws and o.version < upper(stretch) order by o.version desc limit 1) last
    where first.at <= moment order by first.version desc limit 1;
    if not found then
        select o.version, o.at into probe from pgfs_data.operation o
        where o.workspace = ws order by o.version limit 1;
        perform pgfs_data.refuse(format('%s is before the workspace began.', pgfs_data.moment_text(moment)),
                                 format('the earliest refs are %s and v%s',
                                        pgfs_data.moment_text(probe.at), probe.version));
    end if;
    -- Times rise with versions on one timeline, but branches interleave: bisect instead of using the time index.
    while low < high loop
        select o.version, o.at into probe from pgfs_data.operation o
        where o.workspace = ws and o.version > low + (high - low) / 2 order by o.version limit 1;
        if probe.at <= moment then
            low := probe.version;
        else
            high := low + (high - low) / 2;
        end if;
    end loop;
    -- The true one may be among those that are thinned.
    return coalesce((select t.first from pgfs_data.thinned t
                     where t.workspace = ws and not t.partly and t.first = low + 1 and t.began_at <= moment
                       and t.first <@ pgfs_data.timeline(ws, branch_id)), low);
end $$;

-- Whether a name would read as some other form of ref.
create function pgfs_data.is_reserved_name(name text) returns boolean language plpgsql stable as $$
begin
    return name = 'now' or name ~ '^v?\d{11,}$' or name ~ '^step:'
        or pgfs_data.parse_moment(name, now()) is not null;
exception when sqlstate 'PF001' then
    return true;
end $$;

-- Where a ref stands in history, even if its tree is thinned.
create function pgfs_data.locate(ws integer, branch_id integer, ref text, present timestamptz)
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
        return pgfs_data.version_at(ws, here.id, moment, present);
    end if;

    saved := (select s.version from pgfs_data.savepoints_of(ws, here.id) s where s.name = spelled);
    other := (select b.head from pgfs_data.branch b where b.workspace = ws and b.name = spelled and qualified is null);
    if saved is not null and other is not null then
        perform pgfs_data.refuse(format('"%s" names both a savepoint and a branch.', spelled),
                                 format('use %s@%s for the savepoint, or %2$s@now for the branch', here.name, spelled));
    elsif coalesce(saved, other) is not null then
        return coalesce(saved, other);
    elsif spelled ~ '^(v[0-9]+|[0-9]{11,})$' then
        other := substring(spelled from '^v?([0-9]{1,18})$')::bigint;
        if not (exists (select from pgfs_data.operation o where o.workspace = ws and o.version = other)
                or pgfs_data.is_thinned(ws, other)) then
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

create function pgfs_data.resolve(ws integer, branch_id integer, ref text,
                                  present timestamptz default clock_timestamp())
returns bigint language plpgsql stable strict as $$
declare
    version bigint := pgfs_data.locate(ws, branch_id, ref, present);
begin
    if pgfs_data.is_thinned(ws, version) then
        perform pgfs_data.refuse_version(ws, version, btrim(ref));
    end if;
    return version;
end $$;

-- Sets the time zone for this transaction: by name if the server knows it, else by its present offset.
create function pgfs_data.use_zone(name text, offset_seconds integer) returns void language plpgsql as $$
begin
    perform set_config('TimeZone', name, true);
    if name is null or extract(timezone from now()) <> offset_seconds then
        raise invalid_parameter_value;
    end if;
exception when invalid_parameter_value then
    perform set_config('TimeZone', (offset_seconds / 3600.0)::text, true);
end $$;
