-- An edited chunk is stored as a patch: ranges of a similar chunk, its base, and the bytes that are new.
-- Reading a block also takes fewer steps.

-- Such a row has no `data`. Its `size` is that of the patch, and its `length` that of its content.
alter table pgfs_data.chunk
    add base  bytea,  -- the hash of a chunk that has its `data`, so that no read follows a chain
    add patch bytea;  -- see pgfs_data.patched
create index chunk_by_base on pgfs_data.chunk (base, workspace) where base is not null;

-- The slices of a file that was written in pieces are most of what its save costs. This is a tenth smaller than lz4.
alter table pgfs_data.block_version alter slices set compression pglz;

-- A tenant's patches come only through commit_batch, which verifies them.
create policy unpatched on pgfs_data.chunk as restrictive using (true)
with check (pgfs_data.insist(base is null and patch is null, 'a patch comes with a batch'));

create function pgfs_data.uint24(bytes bytea, at integer) returns integer language sql immutable
return get_byte(bytes, at) << 16 | (get_byte(bytes, at + 1) << 8) | get_byte(bytes, at + 2);

-- A patch is a count, that many ranges (start and length) of `base's data || patch`, and the new bytes.
-- Damage gives null or wrong bytes, which the reader's check of the hash finds.
create function pgfs_data.patched(ws integer, base bytea, patch bytea) returns bytea
language plpgsql stable strict as $$
declare
    plain bytea := patch || ''::bytea;
    source bytea := (select c.data || plain from pgfs_data.chunk c where c.workspace = ws and c.hash = patched.base);
    whole bytea := '';
begin
    if octet_length(plain) not between 9 and 2048 then
        return null;
    end if;
    for at in 3..least(6 * pgfs_data.uint24(plain, 0), octet_length(plain) - 6) by 6 loop
        whole := whole || substring(source from pgfs_data.uint24(plain, at) + 1 for pgfs_data.uint24(plain, at + 3));
        exit when octet_length(whole) > 65536;
    end loop;
    return whole;
end $$;

-- What `data` would hold if no chunk were a patch. Null for a chunk in a pack.
create function pgfs_data.data_of(c pgfs_data.chunk) returns bytea language sql stable
return coalesce((c).data, pgfs_data.patched((c).workspace, (c).base, (c).patch));

-- Stores whole the chunks that are patches on these. Call it before these lose their data, with writers locked out.
create function pgfs_data.unpatch(ws integer, bases bytea[]) returns void language plpgsql as $$
begin
    update pgfs_data.chunk c set (data, size, length, base, patch) = (pgfs_data.data_of(c), null, null, null, null)
    where c.base = any (bases) and c.workspace + 0 = ws and sha256(pgfs_data.data_of(c)) = c.hash;
end $$;

-- As in 0003, but for patches.
create or replace function pgfs_data.chunk_data(ws integer, wanted bytea) returns bytea language plpgsql stable as $$
declare
    bytes bytea := (select pgfs_data.data_of(c) || ''::bytea from pgfs_data.chunk c
                    where c.workspace = ws and c.hash = wanted);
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

-- As in 0003, but it joins the slices that continue each other in one chunk, as appends do. Callers then fetch and
-- verify that chunk once.
create or replace function pgfs_data.visible_slices(ws integer, ino bigint, gen bigint, number bigint, view int8multirange)
returns table (start integer, length integer, skip integer, chunk bytea) language plpgsql stable as $$
declare
    hole bytea := pgfs_data.zeros(32);
    uncovered int4multirange := '{[0,1048576)}';
    span int4multirange;
    version bigint;
    plain bytea;
    at integer;
    low integer;
    high integer;
    origin integer;  -- where the chunk's first byte would lie
begin
    for version, plain in
        select r.version, r.slices || ''::bytea from pgfs_data.block_rows(ws, ino, gen, number, view) r order by 1 desc
    loop
        -- A row lies in one segment, of which a view holds a beginning.
        low := 0;
        high := octet_length(plain) / 48;
        while low < high loop
            at := (low + high) / 2;
            if version + pgfs_data.uint32(plain, at * 48) <@ view then
                low := at + 1;
            else
                high := at;
            end if;
        end loop;
        at := low * 48 - 48;
        while at >= 0 loop
            low := pgfs_data.uint32(plain, at + 4);
            high := low + pgfs_data.uint32(plain, at + 8);
            origin := low - pgfs_data.uint32(plain, at + 12);
            chunk := substring(plain from at + 17 for 32);
            loop
                at := at - 48;
                exit when at < 0 or substring(plain from at + 17 for 32) <> chunk
                    or pgfs_data.uint32(plain, at + 4) <> origin + pgfs_data.uint32(plain, at + 12)
                    or pgfs_data.uint32(plain, at + 4) + pgfs_data.uint32(plain, at + 8) <> low;
                low := pgfs_data.uint32(plain, at + 4);
            end loop;
            span := multirange(int4range(low, high));
            if chunk <> hole and uncovered @> span then
                start := low;
                length := high - low;
                skip := low - origin;
                return next;
            elsif chunk <> hole and uncovered && span then
                return query select lower(p), upper(p) - lower(p), lower(p) - origin, chunk from unnest(uncovered * span) p;
            end if;
            uncovered := uncovered - span;
            if isempty(uncovered) then
                return;
            end if;
        end loop;
    end loop;
end $$;
