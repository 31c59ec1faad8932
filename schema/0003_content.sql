-- Reading a file's bytes. A block is one MiB of a file; a slice lays part of a chunk over a block.

create function pgfs_data.uint32(bytes bytea, at integer) returns integer language sql immutable
return get_byte(bytes, at) << 24 | (get_byte(bytes, at + 1) << 16)
     | (get_byte(bytes, at + 2) << 8) | get_byte(bytes, at + 3);

-- Four big-endian integers and a hash each. A hash of zeros makes a hole.
create function pgfs_data.slices(packed bytea)
returns table (n integer, after integer, start integer, length integer, skip integer, chunk bytea)
language plpgsql immutable strict as $$
declare
    plain bytea := packed || ''::bytea;  -- decompressed once, not for each field
begin
    return query
    select at / 48, pgfs_data.uint32(plain, at), pgfs_data.uint32(plain, at + 4),
           pgfs_data.uint32(plain, at + 8), pgfs_data.uint32(plain, at + 12),
           nullif(substring(plain from at + 17 for 32), decode(repeat('00', 32), 'hex'))
    from generate_series(0, octet_length(plain) - 48, 48) at;
end $$;

-- The newest row of a block, and those that lie beneath it.
create function pgfs_data.block_rows(ws integer, ino bigint, gen bigint, number bigint, view int8multirange)
returns table (version bigint, slices bytea) language sql stable rows 2 as $$
    select layer.version, layer.slices
    from ((select * from (select b.version, b.depth from pgfs_data.block_version b
                          where b.workspace = ws and b.inode = ino and b.generation = gen and b.block = number
                            and b.version < upper(view)
                          order by b.version desc limit 1) latest
           where latest.version <@ view)
          union all
          (select b.version, b.depth from pgfs_data.block_version b
           where b.workspace = ws and b.inode = ino and b.generation = gen and b.block = number
             and b.version <= pgfs_data.newest_block(ws, ino, gen, number, view)
           order by b.version desc limit 1)
          limit 1) top,
         lateral (select b.version, b.slices from pgfs_data.block_version b
                  where b.workspace = ws and b.inode = ino and b.generation = gen and b.block = number
                    and b.version <= top.version and b.version <@ view
                  order by b.version desc limit top.depth + 1) layer
$$;

-- The blocks that were ever written, in any view. All others are holes.
create function pgfs_data.written_blocks(ws integer, ino bigint, gen bigint) returns setof bigint
language sql stable as $$
    select distinct b.block from pgfs_data.block_version b
    where b.workspace = ws and b.inode = ino and b.generation = gen
$$;

-- The parts of slices that nothing newer covers.
create function pgfs_data.visible_slices(ws integer, ino bigint, gen bigint, number bigint, view int8multirange)
returns table (start integer, length integer, skip integer, chunk bytea) language plpgsql stable as $$
declare
    uncovered int4multirange := '{[0,1048576)}';
    span int4multirange;
    slice record;
begin
    for slice in
        select s.* from pgfs_data.block_rows(ws, ino, gen, number, view) r, pgfs_data.slices(r.slices) s
        where r.version + s.after <@ view order by r.version desc, s.n desc
    loop
        span := multirange(int4range(slice.start, slice.start + slice.length));
        return query
        select lower(part), upper(part) - lower(part), slice.skip + lower(part) - slice.start, slice.chunk
        from unnest(uncovered * span) part where slice.chunk is not null;
        uncovered := uncovered - span;
        exit when isempty(uncovered);
    end loop;
end $$;

create function pgfs_data.zeros(length integer) returns bytea language sql immutable
return decode(repeat('00', length), 'hex');

-- A slice names such a chunk once gc has taken its content.
create function pgfs_data.is_lost(chunk bytea) returns boolean language sql immutable
return substring(chunk for 16) = decode(repeat('ff', 16), 'hex');

create function pgfs_data.has_lost(ws integer, ino bigint, view int8multirange) returns boolean
language plpgsql stable as $$
begin
    if not (pgfs_data.is_thinned(ws, upper(view) - 1) or pgfs_data.is_thinned(ws, upper(view) - 1, true)) then
        return false;
    end if;
    return exists (select from pgfs_data.inode_at(ws, ino, view) a, pgfs_data.written_blocks(ws, ino, a.generation) n,
                               pgfs_data.visible_slices(ws, ino, a.generation, n, view) s
                   where pgfs_data.is_lost(s.chunk));
end $$;

create function pgfs_data.has_bucket(ws integer) returns boolean language sql stable
return exists (select from pgfs_data.bucket b where b.workspace = ws);

create function pgfs_data.is_packed(ws integer, wanted bytea) returns boolean language sql stable
return coalesce((select c.pack is not null from pgfs_data.chunk c where c.workspace = ws and c.hash = wanted), false);

-- Whether some of a file lies in object storage, which SQL cannot reach.
create function pgfs_data.has_packed(ws integer, ino bigint, view int8multirange) returns boolean
language plpgsql stable as $$
begin
    if not pgfs_data.has_bucket(ws) then
        return false;
    end if;
    return exists (select from pgfs_data.inode_at(ws, ino, view) a, pgfs_data.written_blocks(ws, ino, a.generation) n,
                               pgfs_data.visible_slices(ws, ino, a.generation, n, view) s
                   where pgfs_data.is_packed(ws, s.chunk));
end $$;

create function pgfs_data.is_encrypted(ws integer) returns boolean language sql stable
return exists (select from pgfs_data.workspace w where w.id = ws and w.key_check is not null);

create function pgfs_data.require_clear(ws integer) returns void language plpgsql stable as $$
begin
    if pgfs_data.is_encrypted(ws) then
        perform pgfs_data.refuse('The workspace is encrypted, so SQL cannot read its content.',
                                 'pgfs cat, pgfs grep and pgfs attachment read it with the key');
    end if;
end $$;

-- An encrypted chunk starts with 8 bytes of checksum, one of format, and four that give its content's length.
create function pgfs_data.is_intact(hash bytea, data bytea, encrypted boolean) returns boolean language sql immutable
return case when encrypted then substring(sha256(hash || substring(data from 9)) for 8) = substring(data for 8)
            else sha256(data) = hash end;

create function pgfs_data.chunk_length(data bytea, encrypted boolean) returns integer language sql immutable
return case when not encrypted then octet_length(data)
            when octet_length(data) < 13 then 0
            else pgfs_data.uint32(substring(data from 10 for 4), 0) end;

create function pgfs_data.chunk_data(ws integer, wanted bytea) returns bytea language plpgsql stable as $$
declare
    bytes bytea := (select c.data || ''::bytea from pgfs_data.chunk c where c.workspace = ws and c.hash = wanted);
begin
    if pgfs_data.is_lost(wanted) then
        perform pgfs_data.refuse_thinned('gc has thinned that content, by a rule for its path.', 'pgfs retention');
    elsif sha256(bytes) is distinct from wanted then
        perform pgfs_data.require_clear(ws);
        if pgfs_data.is_packed(ws, wanted) then
            perform pgfs_data.refuse('That content is in object storage, which SQL cannot reach.',
                                     'pgfs cat, pgfs grep and pgfs attachment read it');
        end if;
        perform pgfs_data.refuse(format('Chunk %s is missing or damaged.', encode(wanted, 'hex')), 'pgfs check');
    end if;
    return bytes;
end $$;

-- One block of a file of the given size.
create function pgfs_data.block_data(ws integer, ino bigint, gen bigint, size bigint, number bigint,
                                     view int8multirange)
returns bytea language plpgsql stable as $$
declare
    bytes bytea;
begin
    select coalesce(string_agg(pgfs_data.zeros(s.gap)
                               || substring(pgfs_data.chunk_data(ws, s.chunk) from s.skip + 1 for s.length),
                               '' order by s.start), '')
    into bytes
    from (select v.*, v.start - lag(v.start + v.length, 1, 0) over (order by v.start) as gap
          from pgfs_data.visible_slices(ws, ino, gen, number, view) v) s;
    return bytes || pgfs_data.zeros(least(size - (number << 20), 1 << 20)::integer - octet_length(bytes));
end $$;

-- A file's bytes, or a symlink's target. Null for every other kind.
create function pgfs_data.content(ws integer, ino bigint, view int8multirange,
                                  start bigint default 0, length bigint default null)
returns bytea language plpgsql stable cost 10000 as $$
declare
    a pgfs_data.attributes;
    bytes bytea;
begin
    select * into a from pgfs_data.inode_at(ws, ino, view);
    if not found then
        return null;
    end if;
    length := greatest(least(length, a.size - start), 0);
    if pgfs_data.kind_of(a.mode) <> 'file' then
        return substring(a.target from least(start, a.size)::integer + 1 for length::integer);
    elsif length > 500 << 20 then
        perform pgfs_data.refuse(format('%s bytes are more than the 500 MiB that one SQL value may hold.', length),
                                 'read it in parts: pgfs.read(workspace, path, ref, start, length)');
    end if;
    select string_agg(pgfs_data.block_data(ws, ino, a.generation, a.size, number, view), '' order by number)
    into bytes from generate_series(start >> 20, (start + length - 1) >> 20) number where length > 0;
    return coalesce(substring(bytes from (start % (1 << 20))::integer + 1 for length::integer), '');
end $$;

-- Where the bytes are encrypted, thinned or packed, equal ones that were cut into different slices count as different.
create function pgfs_data.same_content(ws integer, ino_a bigint, view_a int8multirange,
                                       ino_b bigint, view_b int8multirange)
returns boolean language plpgsql stable cost 10000 as $$
declare
    a pgfs_data.attributes;
    b pgfs_data.attributes;
    number bigint;
begin
    select * into a from pgfs_data.inode_at(ws, ino_a, view_a);
    select * into b from pgfs_data.inode_at(ws, ino_b, view_b);
    if (a.mode >> 12, a.size, a.target, a.rdev) is distinct from (b.mode >> 12, b.size, b.target, b.rdev) then
        return false;
    end if;
    for number in
        select * from pgfs_data.written_blocks(ws, ino_a, a.generation) n where n << 20 < a.size
        union
        select * from pgfs_data.written_blocks(ws, ino_b, b.generation) n where n << 20 < b.size
    loop
        -- Equal slices spare reading the chunks.
        continue when
            array(select s::text from pgfs_data.visible_slices(ws, ino_a, a.generation, number, view_a) s
                  order by s.start)
          = array(select s::text from pgfs_data.visible_slices(ws, ino_b, b.generation, number, view_b) s
                  order by s.start);
        if pgfs_data.is_encrypted(ws) or pgfs_data.has_lost(ws, ino_a, view_a) or pgfs_data.has_lost(ws, ino_b, view_b) then
            return false;
        elsif pgfs_data.has_bucket(ws) and exists (
            select from (select * from pgfs_data.visible_slices(ws, ino_a, a.generation, number, view_a)
                         union all
                         select * from pgfs_data.visible_slices(ws, ino_b, b.generation, number, view_b)) s
            where pgfs_data.is_packed(ws, s.chunk)
        ) then
            return false;
        elsif pgfs_data.block_data(ws, ino_a, a.generation, a.size, number, view_a)
           <> pgfs_data.block_data(ws, ino_b, b.generation, b.size, number, view_b) then
            return false;
        end if;
    end loop;
    return true;
end $$;
