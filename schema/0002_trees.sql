-- Reading the tree at a version. A `view` is the set of versions that make up that tree.
-- Compute a view once and pass it as a value: the SQL functions here are inlined into their callers.

create function pgfs_data.refuse(cause text, hint text) returns void language plpgsql stable as $$
begin
    raise exception using errcode = 'PF001', message = cause, hint = hint;
end $$;

create function pgfs_data.refuse_thinned(cause text, hint text) returns void language plpgsql stable as $$
begin
    raise exception using errcode = 'PF002', message = cause, hint = hint;
end $$;

create function pgfs_data.moment_text(moment timestamptz) returns text language sql stable
return coalesce(to_char(moment at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'), moment::text);

create function pgfs_data.lag_hint() returns text language sql stable
return 'try again, or ask the primary'
       || coalesce('; the last commit that this replica has is from '
                   || pgfs_data.moment_text(pg_last_xact_replay_timestamp()), '');

-- For a version that the caller got from another server.
create function pgfs_data.refuse_absent(version bigint) returns void language plpgsql stable as $$
begin
    if pg_is_in_recovery() then
        raise exception using errcode = 'PF011', message = format('This replica has not reached v%s.', version),
                              hint = pgfs_data.lag_hint();
    end if;
    raise exception using errcode = 'PF012', message = format('The database does not have v%s.', version),
        hint = 'history is missing, as after a failover to an asynchronous standby; pgfs log shows what is left';
end $$;

create function pgfs_data.segment_of(version bigint) returns integer language sql immutable
return (version >> 36)::integer;

create function pgfs_data.first_version(segment integer) returns bigint language sql immutable
return segment::bigint << 36;

-- As "is not null", but known to be rare even before the table is analysed.
create function pgfs_data.starts_edit(span integer) returns boolean language sql immutable
return span between 0 and 2147483647;

create function pgfs_data.view_of(ws integer, tip bigint) returns int8multirange
language plpgsql stable strict cost 500 as $$
begin
    -- Callers keep views, and without its segment this one would lack all that lies beneath.
    if pg_is_in_recovery() then
        perform pgfs_data.refuse_absent(tip)
        where not exists (select from pgfs_data.segment s where s.workspace = ws and s.number = pgfs_data.segment_of(tip))
          and not pgfs_data.is_thinned(ws, tip);
    end if;
    return (
        with recursive tips(version) as (
            select tip
            union all
            select (select s.base from pgfs_data.segment s
                    where s.workspace = ws and s.number = pgfs_data.segment_of(t.version))
            from tips t where t.version is not null
        )
        select range_agg(int8range(pgfs_data.first_version(pgfs_data.segment_of(version)), version, '[]'))
        from tips where version is not null
    );
end $$;

create function pgfs_data.is_thinned(ws integer, version bigint, in_part boolean default false) returns boolean
language sql stable as $$
    select coalesce((select t.last >= version from pgfs_data.thinned t
                     where t.workspace = ws and t.partly = in_part and t.first <= version
                     order by t.first desc limit 1), false)
$$;

-- Null if it is thinned, so that whatever is read through it is unknown, and not wrong.
create function pgfs_data.kept_view(ws integer, tip bigint) returns int8multirange
language plpgsql stable strict cost 500 as $$
begin
    return case when not pgfs_data.is_thinned(ws, tip) then pgfs_data.view_of(ws, tip) end;
end $$;

-- The newest of these versions that is thinned, if any is.
create function pgfs_data.last_thinned(ws integer, versions int8multirange, in_part boolean default false) returns bigint
language sql stable as $$
    select upper(versions * multirange(int8range(t.first, t.last, '[]'))) - 1 from pgfs_data.thinned t
    where t.workspace = ws and t.partly = in_part and t.first < upper(versions)
      and versions && int8range(t.first, t.last, '[]')
    order by t.first desc limit 1
$$;

-- The nearest versions of its segment, or beneath it, that can be read.
create function pgfs_data.refuse_version(ws integer, version bigint, spelled text) returns void
language plpgsql stable as $$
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
    later := (select min(o.version) from pgfs_data.operation o
              where o.workspace = ws and o.version >= later and not pgfs_data.is_thinned(ws, o.version)
                and o.version <@ (select pgfs_data.timeline(ws, s.branch) from pgfs_data.segment s
                                  where s.workspace = ws and s.number = pgfs_data.segment_of($2)));
    perform pgfs_data.refuse_thinned(
        format('%s is in history that gc has thinned.', spelled),
        coalesce('the nearest refs that are kept: ' || (
            select string_agg(format('v%s (%s)', o.version, pgfs_data.moment_text(o.at)), ' and ' order by o.version)
            from pgfs_data.operation o where o.workspace = ws and o.version = any (array[earlier, later])
        ), 'pgfs savepoints lists trees that were kept'));
end $$;

-- True, or an error. A statement that asks this sees its whole tree: the server has it, and gc has not removed it.
create function pgfs_data.readable(ws integer, view int8multirange) returns boolean language plpgsql stable as $$
begin
    if pgfs_data.is_tenant() then
        perform pgfs_data.require(ws, 'read');  -- or a token that has ended would see an empty tree
    end if;
    if exists (select from (select t.last from pgfs_data.thinned t
                            where t.workspace = ws and not t.partly and t.first < upper(view)
                            order by t.first desc limit 1) gap where gap.last >= upper(view) - 1) then
        perform pgfs_data.refuse_version(ws, upper(view) - 1, 'v' || upper(view) - 1);
    end if;
    -- Batches commit in order, and a segment after its base, so whoever has the tip has all the rest.
    if upper(view) is not null and pgfs_data.segment_of(upper(view) - 1) is distinct from (
        select pgfs_data.segment_of(b.last_version) from pgfs_data.batch b
        where b.workspace = ws and b.last_version >= upper(view) - 1 order by b.last_version limit 1
    ) then
        perform pgfs_data.refuse_absent(upper(view) - 1);
    end if;
    return true;
end $$;

-- All of a branch's segments, after its parent's timeline up to the fork.
create function pgfs_data.timeline(ws integer, branch_id integer) returns int8multirange
language plpgsql stable strict as $$
begin
    return (
        with recursive lineage(branch, tip) as (
            select b.id, b.head from pgfs_data.branch b where b.workspace = ws and b.id = branch_id
            union all
            select parent.branch, fork.base
            from lineage l
            join pgfs_data.segment fork on fork.workspace = ws and fork.number = l.branch
            join pgfs_data.segment parent
                on parent.workspace = ws and parent.number = pgfs_data.segment_of(fork.base)
        )
        select range_agg(int8range(pgfs_data.first_version(s.number),
                                   least(pgfs_data.first_version(s.number + 1) - 1, l.tip), '[]'))
        from lineage l
        join pgfs_data.segment s
            on s.workspace = ws and s.branch = l.branch and s.number <= pgfs_data.segment_of(l.tip)
    );
end $$;

-- Signed and big-endian.
create function pgfs_data.number_at(bytes bytea, at integer, width integer) returns bigint language sql immutable
return ('x' || encode(substring(bytes from at + 1 for width), 'hex'))::bit(64)::bigint >> (64 - 8 * width);

-- The last of a run's earlier states that is in the view: for each of pgfs_data.attributes, the bits in which it
-- differs from the row. `earlier` is a count, and then for each field a byte (its number and width) and its values.
create function pgfs_data.earlier_state(earlier bytea, first bigint, view int8multirange) returns bigint[]
language plpgsql immutable strict as $$
declare
    plain bytea := earlier || ''::bytea;  -- decompressed once, not for each field
    states integer := pgfs_data.number_at(plain, 0, 4);
    at integer := 4;
    width integer := get_byte(plain, at) & 15;
    low integer := 0;
    high integer := states;
    middle integer;
    bits bigint[] := array_fill(0, array[14]);
begin
    -- A run lies in one segment, of which a view holds a beginning.
    while high - low > 1 loop
        middle := (low + high) / 2;
        if first + pgfs_data.number_at(plain, at + 1 + middle * width, width) <@ view then
            low := middle;
        else
            high := middle;
        end if;
    end loop;
    loop
        at := at + 1 + states * width;
        exit when at >= length(plain) or states < 1;
        width := get_byte(plain, at) & 15;
        bits[get_byte(plain, at) >> 4] := pgfs_data.number_at(plain, at + 1 + low * width, width);
    end loop;
    return bits;
end $$;

-- The view's last version before a given one. Unlike an intersection, this does not read every range.
create function pgfs_data.last_before(view int8multirange, bound bigint) returns bigint
language plpgsql immutable strict as $$
declare
    low bigint := 0;
    high bigint := bound;
    middle bigint;
begin
    while high - low > 1 loop
        middle := low + (high - low) / 2;
        if view && int8range(middle, bound) then
            low := middle;
        else
            high := middle;
        end if;
    end loop;
    return low;
end $$;

-- The next three find a key's newest row in a view, when a newer one lies outside it. Other branches may have
-- written thousands, so after each few they leap to the view's next range.
create function pgfs_data.newest_state(ws integer, ino bigint, view int8multirange) returns bigint
language plpgsql stable strict as $$
declare
    bound bigint := upper(view) - 1;
    newest bigint;
begin
    while newest is null and bound is not null loop
        select max(version) filter (where version <@ view),
               case when count(*) = 64 then pgfs_data.last_before(view, min(version)) end into newest, bound
        from (select version from pgfs_data.inode_version
              where workspace = ws and inode = ino and version <= bound order by version desc limit 64) few;
    end loop;
    return newest;
end $$;

create function pgfs_data.newest_entry(ws integer, dir bigint, entry bytea, view int8multirange) returns bigint
language plpgsql stable strict as $$
declare
    bound bigint := upper(view) - 1;
    newest bigint;
begin
    while newest is null and bound is not null loop
        select max(version) filter (where version <@ view),
               case when count(*) = 64 then pgfs_data.last_before(view, min(version)) end into newest, bound
        from (select version from pgfs_data.entry_version
              where workspace = ws and directory = dir and name = entry and version <= bound
              order by version desc limit 64) few;
    end loop;
    return newest;
end $$;

create function pgfs_data.newest_block(ws integer, ino bigint, gen bigint, number bigint, view int8multirange)
returns bigint language plpgsql stable strict as $$
declare
    bound bigint := upper(view) - 1;
    newest bigint;
begin
    while newest is null and bound is not null loop
        select max(version) filter (where version <@ view),
               case when count(*) = 64 then pgfs_data.last_before(view, min(version)) end into newest, bound
        from (select version from pgfs_data.block_version
              where workspace = ws and inode = ino and generation = gen and block = number and version <= bound
              order by version desc limit 64) few;
    end loop;
    return newest;
end $$;

create type pgfs_data.attributes as (
    mode integer, uid bigint, gid bigint, nlink integer, size bigint, allocated bigint, generation bigint,
    rdev bigint, atime bigint, atime_ns integer, mtime bigint, mtime_ns integer, ctime bigint,
    ctime_ns integer, target bytea, xattrs bytea[]
);

create function pgfs_data.inode_at(ws integer, ino bigint, view int8multirange)
returns setof pgfs_data.attributes language sql stable rows 1 as $$
    select mode # e[1]::integer, uid # e[2], gid # e[3], nlink # e[4]::integer,
           size # e[5], allocated # e[6], generation # e[7], rdev # e[8],
           atime # e[9], atime_ns # e[10]::integer, mtime # e[11], mtime_ns # e[12]::integer,
           ctime # e[13], ctime_ns # e[14]::integer, target, xattrs
    from (
        select i.*, case when i.last_version <@ view then '{0,0,0,0,0,0,0,0,0,0,0,0,0,0}'
                         else pgfs_data.earlier_state(i.earlier, i.version, view) end as e
        from ((select * from (select * from pgfs_data.inode_version
                              where workspace = ws and inode = ino and version < upper(view)
                              order by version desc limit 1) latest
               where version <@ view)
              union all
              (select * from pgfs_data.inode_version
               where workspace = ws and inode = ino and version <= pgfs_data.newest_state(ws, ino, view)
               order by version desc limit 1)) i
        limit 1
    ) newest
$$;

-- No row, or a null, where the name is absent.
create function pgfs_data.entry_at(ws integer, dir bigint, entry bytea, view int8multirange)
returns table (inode bigint) language sql stable rows 1 as $$
    (select latest.inode from (select * from pgfs_data.entry_version
                               where workspace = ws and directory = dir and name = entry and version < upper(view)
                               order by version desc limit 1) latest
     where version <@ view)
    union all
    (select e.inode from pgfs_data.entry_version e
     where workspace = ws and directory = dir and name = entry
       and version <= pgfs_data.newest_entry(ws, dir, entry, view)
     order by version desc limit 1)
    limit 1
$$;

create function pgfs_data.checkpoint_at(ws integer, dir bigint, view int8multirange)
returns setof pgfs_data.checkpoint language sql stable rows 1 as $$
    select * from pgfs_data.checkpoint c
    where c.workspace = ws and c.directory = dir and c.version < upper(view) and c.version <@ view
    order by c.version desc limit 1
$$;

create function pgfs_data.entries_since_checkpoint(ws integer, dir bigint, view int8multirange)
returns setof pgfs_data.entry_version language sql stable as $$
    select * from pgfs_data.entry_version e
    where e.workspace::bigint = ws and e.directory = dir and e.version <@ view and e.version < upper(view)
      and e.version > (select coalesce(max(c.version), 0) from pgfs_data.checkpoint_at(ws, dir, view) c)
$$;

create function pgfs_data.entries_at(ws integer, dir bigint, view int8multirange)
returns table (name bytea, inode bigint) language sql stable as $$
    select name, inode from (
        select distinct on (name) name, inode from (
            select e.name, e.inode, e.version from pgfs_data.entries_since_checkpoint(ws, dir, view) e
            union all
            select unnest(c.names), unnest(c.inodes), c.version from pgfs_data.checkpoint_at(ws, dir, view) c
        ) candidates
        order by name, version desc
    ) newest
    where inode is not null
$$;

-- The names that an inode has. "+ 0" keeps the planner from reading all of a workspace that it takes for small.
create function pgfs_data.places_at(ws integer, ino bigint, view int8multirange)
returns table (directory bigint, name bytea) language sql stable rows 1 as $$
    select once.directory, once.name
    from (select distinct e.directory, e.name from pgfs_data.entry_version e
          where e.workspace + 0 = ws and e.inode = ino and e.version <@ view) once,
         pgfs_data.entry_at(ws, once.directory, once.name, view) still
    where still.inode = ino
$$;

-- Paths are bytes here, and the root's is empty.
create function pgfs_data.paths_at(ws integer, ino bigint, view int8multirange) returns setof bytea
language plpgsql stable rows 1 as $$
begin
    return query
    with recursive up(inode, path) as (
        select ino, ''::bytea
        union all
        select p.directory, '/'::bytea || p.name || up.path
        from up, pgfs_data.places_at(ws, up.inode, view) p
    )
    select up.path from up where up.inode = 1;
end $$;

-- What sandboxes wrote outside the tree is stored under a name that no listing shows.
create function pgfs_data.is_in_layer(path bytea) returns boolean language sql immutable
return substring(path || '/'::bytea for 13) = '/.pgfs-layer/'::bytea;

create function pgfs_data.kind_of(mode integer) returns text language sql immutable
return case mode >> 12
    when 8 then 'file' when 4 then 'directory' when 10 then 'symlink' when 1 then 'fifo'
    when 12 then 'socket' when 2 then 'character device' when 6 then 'block device'
end;

-- An inode and all that lies below it, with paths relative to it.
create function pgfs_data.subtree(ws integer, top bigint, view int8multirange)
returns table (path bytea, inode bigint, attributes pgfs_data.attributes) language plpgsql stable as $$
begin
    return query
    with recursive down(path, inode, attributes) as (
        select ''::bytea, top, a from pgfs_data.inode_at(ws, top, view) a
        union all
        select d.path || '/'::bytea || e.name, e.inode, a
        from down d, pgfs_data.entries_at(ws, d.inode, view) e, pgfs_data.inode_at(ws, e.inode, view) a
        where pgfs_data.kind_of((d.attributes).mode) = 'directory'
    )
    select * from down;
end $$;

-- Null where the bytes are not UTF-8, or hold a zero byte.
create function pgfs_data.as_text(bytes bytea) returns text language plpgsql immutable strict as $$
begin
    return convert_from(bytes, 'UTF8');
exception when character_not_in_repertoire or untranslatable_character then
    return null;
end $$;

-- A byte that is not UTF-8 becomes \xNN. A backslash that would read as such an escape becomes \x5c.
create function pgfs_data.path_text(path bytea) returns text language plpgsql immutable strict as $$
declare
    plain text := encode(path, 'escape');
begin
    if strpos(plain, '\') = 0 then
        return coalesce(nullif(plain, ''), '/');
    end if;
    plain := pgfs_data.as_text(path);
    if strpos(plain, '\x') = 0 then
        return plain;
    end if;
    return (
        select string_agg(case when m[1] is null then '\x' || m[2]
                               else convert_from(decode(m[1], 'hex'), 'UTF8') end, '' order by n)
        from regexp_matches(
            encode(path, 'hex'),
            '((?!5c78(?:3563|(?:3[89]|6[1-6])(?:3[0-9]|6[1-6])))[0-7].'
            '|(?:c[2-9a-f]|d.)[89ab].'
            '|(?:e0[ab].|e[1-9abcef][89ab].|ed[89].)[89ab].'
            '|(?:f0[9ab].|f[1-3][89ab].|f48.)[89ab].[89ab].)|(..)', 'g') with ordinality r(m, n)
    );
end $$;

create function pgfs_data.path_names(path text) returns bytea[] language plpgsql immutable strict as $$
begin
    if '..' = any (string_to_array(path, '/')) then
        perform pgfs_data.refuse('A path in history cannot contain "..".', 'spell it from the root, as in /src/app.py');
    end if;
    return array(
        select case when strpos(name, '\') = 0 then convert_to(name, 'UTF8') else (
            select string_agg(case when m[1] is null then convert_to(m[2], 'UTF8') else decode(m[1], 'hex') end,
                              '' order by n)
            from regexp_matches(name, '\\x(5c|[89a-f][0-9a-f])|(.)', 'g') with ordinality r(m, n)
        ) end
        from unnest(string_to_array(path, '/')) with ordinality u(name, i)
        where name not in ('', '.') order by i
    );
end $$;

-- Null where nothing is at the path. Symlinks are not followed.
create function pgfs_data.find(ws integer, path text, view int8multirange) returns bigint
language plpgsql stable strict as $$
declare
    ino bigint := 1;
    entry bytea;
begin
    foreach entry in array pgfs_data.path_names(path) loop
        select e.inode into ino from pgfs_data.entry_at(ws, ino, entry, view) e;
        exit when ino is null;
    end loop;
    return ino;
end $$;
