-- What differs between two trees, or only below some paths. The cost follows the smaller of the two: the changes
-- between the trees, or what lies below those paths.

-- A path with the inode that it leads to in each tree, and that inode's attributes. Null where it leads nowhere.
create type pgfs_data.compared_path as (
    path bytea, old bigint, new bigint, before pgfs_data.attributes, after pgfs_data.attributes
);

-- Whether a path is `top` or lies below it.
create function pgfs_data.is_within(path bytea, top bytea) returns boolean language sql immutable
return substring(path || '/'::bytea for length(top) + 1) = top || '/'::bytea;

-- The names that an inode has in both trees.
create function pgfs_data.places_in_both(ws integer, ino bigint, a int8multirange, b int8multirange)
returns table (directory bigint, name bytea) language sql stable rows 1 as $$
    select p.* from pgfs_data.places_at(ws, ino, a) p, pgfs_data.entry_at(ws, p.directory, p.name, b) e
    where e.inode = ino
$$;

-- In the directories that have the same path in both trees: each name that leads to another inode, and each inode that
-- stays but may have changed. The planner cannot know the sizes of these steps, and a nested loop would be quadratic.
create function pgfs_data.changed_places(ws integer, a int8multirange, b int8multirange)
returns setof pgfs_data.compared_path language plpgsql stable set enable_nestloop = off set jit = off as $$
declare
    versions int8multirange := pgfs_data.difference(a, b);
begin
    return query
    with recursive staying as materialized (
        select s as inode, x, y, (x).mode >> 12 = 4 as is_directory
        from pgfs_data.stamped_inodes(ws, versions) s,
             lateral (select x from pgfs_data.inode_at(ws, s, a) x where x.nlink > 0 offset 0) old,
             lateral (select y from pgfs_data.inode_at(ws, s, b) y where y.nlink > 0 and (x).nlink > 0 offset 0) new
    ), files as materialized (
        select s.*, p.* from staying s, pgfs_data.places_in_both(ws, s.inode, a, b) p where not s.is_directory
    ), up(inode, directory, name) as (
        select d.inode, p.*
        from (select directory from files union select inode from staying where is_directory) d(inode),
             pgfs_data.places_in_both(ws, d.inode, a, b) p
        union
        select up.directory, p.* from up, pgfs_data.places_in_both(ws, up.directory, a, b) p
    ), down(inode, path) as (
        select 1::bigint, ''::bytea
        union all
        select up.inode, down.path || '/'::bytea || up.name from down join up on up.directory = down.inode
    ), directories as materialized (
        select d.path, s.* from staying s join down d using (inode)
    )
    select d.path || '/'::bytea || f.name, f.inode, f.inode, f.x, f.y from files f join down d on d.inode = f.directory
    union all
    select d.path, d.inode, d.inode, d.x, d.y from directories d
    union all
    select d.path || '/'::bytea || e.name, e.old, e.new,
           (select i from pgfs_data.inode_at(ws, e.old, a) i where e.old is not null),
           (select i from pgfs_data.inode_at(ws, e.new, b) i where e.new is not null)
    from directories d, lateral (select * from pgfs_data.changed_entries(ws, d.inode, a, b, versions) offset 0) e;
end $$;

-- Whether it is cheaper to list these paths in both trees than to go through the changes between the trees.
create function pgfs_data.holds_little(ws integer, a int8multirange, b int8multirange, tops bytea[]) returns boolean
language plpgsql stable strict as $$
declare
    most bigint := (select greatest(sum(upper(s) - lower(s)) / 4, 100) from unnest(pgfs_data.difference(a, b)) s);
begin
    return most > (
        with recursive down(inode, is_old) as (
            select pgfs_data.find(ws, pgfs_data.path_text(top), case when is_old then a else b end), is_old
            from unnest(tops) top, unnest(array[true, false]) is_old
            union all
            select e.inode, is_old from down, pgfs_data.entries_at(ws, down.inode, case when is_old then a else b end) e
        )
        select count(*) from (select from down limit most) few
    );
end $$;

-- Each path that may hold something else in the two trees. A directory and a file at one path get a row each.
-- With `tops`, of which none lies below another, only those paths and what lies below them.
drop function pgfs_data.suspect_paths;
create function pgfs_data.suspect_paths(ws integer, a int8multirange, b int8multirange, tops bytea[])
returns setof pgfs_data.compared_path language plpgsql stable as $$
declare
    versions int8multirange := pgfs_data.difference(a, b);
    is_listed boolean := coalesce(pgfs_data.holds_little(ws, a, b, tops), false);
begin
    return query
    with places as materialized (
        select p.*, p.old is distinct from p.new
                    and (4 in ((p.before).mode >> 12, (p.after).mode >> 12)) is true as is_deep
        from pgfs_data.changed_places(ws, a, b) p
        where not is_listed
          and (tops is null or exists (select from unnest(tops) top
                                       where pgfs_data.is_within(p.path, top) or pgfs_data.is_within(top, p.path)))
    ), deep as materialized (
        select p.path, p.old, p.new from places p where p.is_deep
        union all
        select top, pgfs_data.find(ws, spelled, a), pgfs_data.find(ws, spelled, b)
        from unnest(tops) top, pgfs_data.path_text(top) spelled where is_listed
    ), found as (
        select p.path, p.old, p.new, p.before, p.after from places p where not p.is_deep
        union all
        select coalesce(x.path, y.path), x.inode, y.inode, x.attributes, y.attributes
        from (select d.path || s.path as path, s.inode, s.attributes
              from deep d, pgfs_data.subtree(ws, d.old, a) s where d.old is not null) x
        full join (select d.path || s.path as path, s.inode, s.attributes
                   from deep d, pgfs_data.subtree(ws, d.new, b) s where d.new is not null) y
            on x.path = y.path and ((x.attributes).mode >> 12 = 4) = ((y.attributes).mode >> 12 = 4)
        where x.inode is distinct from y.inode or pgfs_data.is_stamped(ws, x.inode, versions)
    )
    select * from found f
    where tops is null or is_listed or exists (select from unnest(tops) top where pgfs_data.is_within(f.path, top));
end $$;

-- Paths whose kind, mode or content differ. A directory that came or went is listed only if it is
-- empty, since otherwise what it holds implies it. Where one replaces a file, the file is deleted.
drop function pgfs_data.changed_paths;
create function pgfs_data.changed_paths(ws integer, a int8multirange, b int8multirange, tops bytea[] default null)
returns table (path bytea, change text, old bigint, new bigint, mode integer,
               before pgfs_data.attributes, after pgfs_data.attributes) language sql stable as $$
    select s.path, case when s.old is null then 'added' when s.new is null then 'deleted' else 'modified' end,
           s.old, s.new, coalesce((s.after).mode, (s.before).mode), s.before, s.after
    from pgfs_data.suspect_paths(ws, a, b, tops) s
    where case
        when s.old is not null and s.new is not null then
            (s.before).mode <> (s.after).mode
            or (s.before).mode >> 12 <> 4
               and ((s.before).size <> (s.after).size or not pgfs_data.same_content(ws, s.old, a, s.new, b))
        when (s.before).mode >> 12 = 4 then not exists (select from pgfs_data.entries_at(ws, s.old, a))
        when (s.after).mode >> 12 = 4 then not exists (select from pgfs_data.entries_at(ws, s.new, b))
        else true
    end
$$;

-- The view of a version that another view includes. Refuses a tree that cannot be read.
create function pgfs_data.readable_up_to(ws integer, view int8multirange, tip bigint) returns int8multirange
language plpgsql stable strict as $$
begin
    view := view * multirange(int8range(null, tip, '(]'));
    perform pgfs_data.readable(ws, view);
    return view;
end $$;

-- As in 0007, but only one path and what lies below it.
create function pgfs.tree(workspace text, ref text, path text) returns setof pgfs.tree_entry
language sql stable strict set jit = off as $$
    select pgfs_data.path_text(top || t.path), pgfs_data.kind_of(a.mode), a.mode & 4095, a.size,
           pgfs_data.file_time(a.mtime, a.mtime_ns), a.uid, a.gid, a.nlink, t.inode, pgfs_data.path_text(a.target)
    from pgfs_data.find_branch($1) b, pgfs_data.view_of(b.workspace, pgfs.version($1, ref)) view,
         (select coalesce(string_agg('/'::bytea || name, '' order by n), '')
          from unnest(pgfs_data.path_names($3)) with ordinality names(name, n)) spelled(top),
         pgfs_data.subtree(b.workspace, pgfs_data.find(b.workspace, $3, view), view) t,
         lateral (select (t.attributes).*) a
    where t.inode <> 1 and not pgfs_data.is_in_layer(top || t.path)
    order by t.path
$$;

create or replace function pgfs.tree(workspace text, ref text default 'now') returns setof pgfs.tree_entry
language sql stable as $$ select * from pgfs.tree($1, $2, '/') $$;

create function pgfs.tree(workspace text, ref timestamptz, path text) returns setof pgfs.tree_entry language sql stable
as $$ select * from pgfs.tree($1, pgfs_data.moment_text($2), $3) $$;

-- The next two indexes let `pgfs du PATH` find all rows of a file, and the other files that use its chunks.

-- operation_by_inode has the other rows.
create index operation_unchanging_by_inode on pgfs_data.operation (inode, workspace) where change is null;

-- The pairs are compared as in log_changes_of.
create function pgfs_data.runs_of(ws integer, ino bigint) returns setof pgfs_data.operation language sql stable as $$
    select * from pgfs_data.operation r
    where r.inode = ino and (r.inode, r.workspace) between (ino, ws) and (ino, ws) and r.change is not null
    union all
    select * from pgfs_data.operation r
    where r.inode = ino and (r.inode, r.workspace) between (ino, ws) and (ino, ws) and r.change is null offset 0
$$;

-- All of an inode's operations, in no particular order.
create function pgfs_data.log_of(ws integer, ino bigint) returns setof pgfs_data.log_row language sql stable as $$
    select o.* from pgfs_data.runs_of(ws, ino) r, generate_series(0, coalesce(cardinality(r.earlier), 0)) back,
                    pgfs_data.one_of_run(r, back) o
$$;

-- The first two bytes of the hash at an offset. A GIN index never drops a key, so there must be few.
create function pgfs_data.chunk_key(bytes bytea, at integer) returns integer language sql immutable
return get_byte(bytes, at) << 8 | get_byte(bytes, at + 1);

create function pgfs_data.each_chunk_key(slices bytea) returns integer[]
language plpgsql immutable strict set search_path = pg_catalog, pg_temp as $$
declare
    plain bytea := slices || ''::bytea;
    keys integer[] := '{}';
begin
    for at in 16 .. octet_length(plain) - 32 by 48 loop
        keys := keys || pgfs_data.chunk_key(plain, at);
    end loop;
    return keys;
end $$;

create function pgfs_data.chunk_keys(slices bytea) returns integer[] language sql immutable
return case when octet_length(slices) = 48 then array[pgfs_data.chunk_key(slices, 16)]
            else pgfs_data.each_chunk_key(slices) end;

create index block_version_by_chunk on pgfs_data.block_version using gin (pgfs_data.chunk_keys(slices))
    with (fastupdate = off);
alter index pgfs_data.block_version_by_chunk alter 1 set statistics 0;
