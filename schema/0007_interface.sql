-- Schema pgfs: the stable surface. docs/sql.md describes it.
-- Wherever a function takes a workspace, WORKSPACE/BRANCH works too.

create schema if not exists pgfs;

create view pgfs.workspaces with (security_invoker) as
select w.name as workspace, b.name as branch, w.created_at, b.head as version, b.head_at as changed_at,
       w.key_check is not null as encrypted
from pgfs_data.workspace w join pgfs_data.branch b on b.workspace = w.id
where b.deleted_at is null and w.deleted_at is null;

-- The name of the branch on which a version was made.
create function pgfs_data.branch_name_of(ws integer, version bigint) returns text language sql stable strict as $$
    select b.name from pgfs_data.segment s join pgfs_data.branch b on b.workspace = ws and b.id = s.branch
    where s.workspace = ws and s.number = pgfs_data.segment_of(version)
$$;

create view pgfs.branches with (security_invoker) as
select w.name as workspace, b.name as branch, pgfs_data.branch_name_of(w.id, s.base) as parent, s.base,
       (select o.at from pgfs_data.operation o
        where o.workspace = w.id and o.version = pgfs_data.first_version(b.id)) as created_at,
       b.head as version, b.head_at as changed_at
from pgfs_data.workspace w
join pgfs_data.branch b on b.workspace = w.id
join pgfs_data.segment s on s.workspace = w.id and s.number = b.id
where b.deleted_at is null and w.deleted_at is null;

-- `view` is what is in effect. A deleted branch is `shown` only as far as living branches descend from it.
create view pgfs_data.named_branch with (security_invoker) as
select w.id as ws, b.id, w.name as workspace_name, b.name as branch_name,
       case when b.deleted_at is null then pgfs_data.view_of(w.id, b.head) else w.views end as view,
       case when b.deleted_at is null then '{(,)}' else w.views + w.timelines end as shown
from (select w.id, w.name, living.*
      from pgfs_data.workspace w,
           lateral (select range_agg(pgfs_data.view_of(w.id, l.head)), range_agg(pgfs_data.timeline(w.id, l.id))
                    from pgfs_data.branch l
                    where l.workspace = w.id and l.deleted_at is null
                      and exists (select from pgfs_data.branch d where d.workspace = w.id and d.deleted_at is not null)
           ) living(views, timelines)
      where w.deleted_at is null
      offset 0) w
join pgfs_data.branch b on b.workspace = w.id;

create view pgfs_data.named_segment with (security_invoker) as
select b.ws, s.number, s.base, b.workspace_name, b.branch_name, b.view, b.shown
from (select * from pgfs_data.named_branch offset 0) b
join pgfs_data.segment s on s.workspace = b.ws and s.branch = b.id;

create view pgfs.savepoints with (security_invoker) as
select b.workspace_name as workspace, b.branch_name as branch, s.name, s.created_at, s.message, s.actor, s.version,
       s.automatic, s.metadata, s.expires_at,
       array(select a ->> 'name' from jsonb_array_elements(s.attachments) a) as attachments
from pgfs_data.savepoint s join pgfs_data.named_branch b on b.ws = s.workspace and b.id = s.branch
where s.version <@ b.shown;

-- Null if the savepoint has none of that name.
create function pgfs.attachment(workspace text, savepoint text, name text) returns bytea
language sql stable strict as $$
    select (select coalesce(string_agg(pgfs_data.chunk_data(b.workspace, decode(c.hash, 'hex')), '' order by c.n), '')
            from jsonb_array_elements_text(a -> 'chunks') with ordinality c(hash, n))
    from pgfs_data.find_branch($1) b, pgfs_data.savepoints_of(b.workspace, b.id) s,
         jsonb_array_elements(s.attachments) a
    where s.name = $2 and a ->> 'name' = $3
$$;

-- The first operation of the edit that an operation is a part of, if it is.
create function pgfs_data.edit_around(ws integer, part bigint) returns setof pgfs_data.operation
language sql stable rows 1 as $$
    select * from (select * from pgfs_data.operation e
                   where e.workspace = ws and pgfs_data.starts_edit(e.span) and e.version < part
                   order by e.version desc limit 1) latest
    where part <= latest.version + latest.span
$$;

-- As is_thinned, for any operation of an edit too: those stand for the tree after its last.
create function pgfs_data.is_thinned_at(ws integer, version bigint) returns boolean language sql stable
return pgfs_data.is_thinned(ws, greatest(version, (
    select o.version + o.span from pgfs_data.operation o
    where o.workspace = ws and pgfs_data.starts_edit(o.span) and o.version <= is_thinned_at.version
    order by o.version desc limit 1)));

-- Whether a path leads through a name that an edit gave to a file only to get it out of another's way.
create function pgfs_data.is_aside(ws integer, version bigint, path text) returns boolean language sql stable
return case when strpos(path, '/.pgfs-aside-') > 0 then exists (select from pgfs_data.edit_around(ws, version))
            else false end;

-- A move's old path, or where that is such a name, the path before the edit.
create function pgfs_data.former_path(ws integer, version bigint, ino bigint, old_path text) returns text
language sql stable strict
return case when not pgfs_data.is_aside(ws, version, old_path) then old_path else (
    select min(pgfs_data.path_text(p))
    from pgfs_data.edit_around(ws, version) e, pgfs_data.paths_at(ws, ino, pgfs_data.kept_view(ws, e.version - 1)) p
) end;

create view pgfs.operations with (security_invoker) as
select s.workspace_name as workspace, s.branch_name as branch, o.version, o.at, o.kind, o.path || '' as path, o.actor,
       o.step, o.process, o.old_path || '' as old_path, o.pid, o.size, o.version <@ s.view as in_effect,
       t.source, pgfs_data.branch_name_of(o.workspace, t.source) as source_branch,
       (select e.kind from pgfs_data.edit_around(o.workspace, o.version) e) as via,
       (select e.version from pgfs_data.edit_around(o.workspace, o.version) e) as via_version,
       pgfs_data.is_thinned_at(o.workspace, o.version) as thinned
from pgfs_data.operation o
join pgfs_data.named_segment s on s.ws = o.workspace and s.number = pgfs_data.segment_of(o.version),
     lateral (select case when o.version = pgfs_data.first_version(s.number) then s.base else o.source end) t(source)
where o.version <@ s.shown and o.kind <> 'descent';

-- An undo or a redo that returns to a whole tree is one too.
create view pgfs_data.rollback with (security_invoker) as
select s.workspace as ws, o.version, o.at, o.actor, o.step, s.base, s.replaced
from pgfs_data.segment s,
     lateral (select * from pgfs_data.operation o
              where o.workspace = s.workspace and o.version = pgfs_data.first_version(s.number) limit 1) o
where s.replaced is not null;

-- The operations that leave a new version of a file. `inode` is what is at the path afterwards.
create view pgfs_data.file_change with (security_invoker) as
select s.ws, s.workspace_name, s.branch_name, c.version <@ s.view as in_effect,
       c.path, pgfs_data.former_path(s.ws, c.version, c.inode, c.old_path) as old_path,
       c.version, c.at, c.change, c.actor, c.step, c.inode, c.size
from (
    select o.workspace, o.path || '' as path, o.old_path, o.version, o.at, o.change, o.actor, o.step,
           case when o.change <> 'deleted' then o.inode end as inode,
           case when o.change <> 'deleted' and pgfs_data.kind_of(o.mode) <> 'directory' then o.size end as size
    from pgfs_data.operation o where o.change is not null
    union all
    select o.workspace, o.old_path || '', o.path, o.version, o.at, o.change, o.actor, o.step, o.replaced,
           (select i.size
            from pgfs_data.view_of(o.workspace, o.version) v, pgfs_data.inode_at(o.workspace, o.replaced, v) i
            where pgfs_data.kind_of(i.mode) <> 'directory')
    from pgfs_data.operation o where o.kind = 'exchange' and o.old_path is not null
) c
join pgfs_data.named_segment s on s.ws = c.workspace and s.number = pgfs_data.segment_of(c.version)
where c.version <@ s.shown
  and (c.old_path is null or not pgfs_data.is_aside(c.workspace, c.version, c.path));

-- Where a rollback put the files that were changed inside a directory while that had another name.
create function pgfs_data.paths_moved_back(ws integer, replaced bigint, base bigint) returns setof text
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
             lateral (select o.workspace, o.version, o.path from pgfs_data.operation o
                      where o.path || '' ^@ (move.path || '/') and back is not null
                      union all
                      select o.workspace, o.version, o.old_path from pgfs_data.operation o
                      where o.old_path || '' ^@ (move.path || '/') and back is not null offset 0) inside
        where inside.workspace = ws and inside.version <@ versions;
    end loop;
end $$;

-- A rollback writes no rows for files. The operations that it took back, or brought back, name the paths.
-- All that a query may filter on is grouped by, so that the filter applies before any tree is read.
create view pgfs_data.rollback_change with (security_invoker) as
select named.ws, named.workspace_name, named.branch_name, named.in_effect,
       named.path, null::text collate "C" as old_path, named.version, named.at, 'rolled back' as change,
       named.actor, named.step, effect.inode, effect.size
from (
    select r.ws, s.workspace_name, s.branch_name, r.version <@ s.view as in_effect,
           r.path, r.version, r.at, r.actor, r.step, r.base, r.replaced, bool_or(r.moved) as moved
    from (
        select r.ws, r.version, r.at, r.actor, r.step, r.base, r.replaced, o.path, o.moved
        from (select * from pgfs_data.rollback r, pgfs_data.stretches_between(r.ws, r.replaced, r.base) stretch
              offset 0) r
        join (select workspace, version, path || '' as path, old_path is not null as moved from pgfs_data.operation
              union all
              select workspace, version, old_path || '', true from pgfs_data.operation where old_path is not null) o
            on o.workspace = r.ws and o.version >= lower(r.stretch) and o.version < upper(r.stretch)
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

-- Null above 256 MiB, or if encrypted, thinned or packed, so that one such file does not fail a query over all.
create function pgfs_data.listed_content(ws integer, ino bigint, size bigint, version bigint) returns bytea
language plpgsql stable strict cost 10000 as $$
declare
    view int8multirange := pgfs_data.view_of(ws, version);
begin
    return case when size <= 256 << 20 and not pgfs_data.is_encrypted(ws) and not pgfs_data.has_lost(ws, ino, view)
                     and not pgfs_data.has_packed(ws, ino, view)
                then pgfs_data.content(ws, ino, view) end;
end $$;

-- The kind of the edit or the rollback that made a version of a file. Null where a program did.
create function pgfs_data.via(ws integer, made bigint) returns text language sql stable strict as $$
    select e.kind from pgfs_data.edit_around(ws, made) e
    union all
    select o.kind from pgfs_data.operation o
    where o.workspace = ws and o.version = made and made = pgfs_data.first_version(pgfs_data.segment_of(made))
$$;

create view pgfs.file_history with (security_invoker) as
select c.workspace_name as workspace, c.branch_name as branch, c.path, c.old_path, c.version, c.at as changed_at,
       c.change, c.actor, c.step, c.in_effect, c.size,
       pgfs_data.listed_content(c.ws, c.inode, c.size, c.version) as content,
       pgfs_data.as_text(pgfs_data.listed_content(c.ws, c.inode, c.size, c.version)) as text,
       pgfs_data.via(c.ws, c.version) as via
from (select * from pgfs_data.file_change union all select * from pgfs_data.rollback_change) c;

create function pgfs.version(workspace text, ref text) returns bigint language sql stable strict as $$
    select pgfs_data.resolve(b.workspace, b.id, ref) from pgfs_data.find_branch($1) b
$$;

-- Null for a time that timestamptz cannot hold.
create function pgfs_data.file_time(seconds bigint, nanoseconds integer) returns timestamptz language sql stable
return case when seconds between -210866803200 and 9223372036853
            then to_timestamp(seconds) + nanoseconds / 1000 * interval '1 microsecond' end;

create type pgfs.tree_entry as (
    path text collate "C", kind text, mode integer, size bigint, mtime timestamptz,
    uid bigint, gid bigint, nlink integer, inode bigint, target text
);

create function pgfs.tree(workspace text, ref text default 'now') returns setof pgfs.tree_entry
language sql stable strict set jit = off as $$
    select pgfs_data.path_text(t.path), pgfs_data.kind_of(a.mode), a.mode & 4095, a.size,
           pgfs_data.file_time(a.mtime, a.mtime_ns), a.uid, a.gid, a.nlink, t.inode, pgfs_data.path_text(a.target)
    from pgfs_data.find_branch($1) b,
         pgfs_data.subtree(b.workspace, 1, pgfs_data.view_of(b.workspace, pgfs.version($1, ref))) t,
         lateral (select (t.attributes).*) a
    where t.inode <> 1 and not pgfs_data.is_in_layer(t.path)
    order by t.path
$$;

create function pgfs.read(workspace text, path text, ref text default 'now',
                          start bigint default 0, length bigint default 9223372036854775807)
returns bytea language plpgsql stable strict cost 10000 set jit = off as $$
declare
    ws integer := (pgfs_data.find_branch(workspace)).workspace;
    view int8multirange := pgfs_data.view_of(ws, pgfs.version(workspace, ref));
begin
    perform pgfs_data.require_clear(ws);
    if start < 0 or length < 0 then
        perform pgfs_data.refuse('A start or a length cannot be negative.', 'the first byte is at 0');
    end if;
    return pgfs_data.content(ws, pgfs_data.find(ws, path, view), view, start, length);
end $$;

create type pgfs.diff_entry as (path text collate "C", change text, kind text);

create function pgfs.diff(workspace text, old_ref text, new_ref text default 'now') returns setof pgfs.diff_entry
language sql stable strict set jit = off as $$
    select pgfs_data.path_text(c.path), c.change, pgfs_data.kind_of(c.mode)
    from pgfs_data.find_branch($1) b,
         pgfs_data.changed_paths(b.workspace, pgfs_data.view_of(b.workspace, pgfs.version($1, old_ref)),
                                 pgfs_data.view_of(b.workspace, pgfs.version($1, new_ref))) c
    where not pgfs_data.is_in_layer(c.path)
    order by c.path
$$;

-- The same with a timestamptz for any ref.
create function pgfs.tree(workspace text, ref timestamptz) returns setof pgfs.tree_entry language sql stable
as $$ select * from pgfs.tree($1, pgfs_data.moment_text($2)) $$;

create function pgfs.read(workspace text, path text, ref timestamptz,
                          start bigint default 0, length bigint default 9223372036854775807)
returns bytea language sql stable as $$ select pgfs.read($1, $2, pgfs_data.moment_text($3), $4, $5) $$;

create function pgfs.diff(workspace text, old_ref timestamptz, new_ref text default 'now')
returns setof pgfs.diff_entry language sql stable
as $$ select * from pgfs.diff($1, pgfs_data.moment_text($2), $3) $$;

create function pgfs.diff(workspace text, old_ref text, new_ref timestamptz)
returns setof pgfs.diff_entry language sql stable
as $$ select * from pgfs.diff($1, $2, pgfs_data.moment_text($3)) $$;

create function pgfs.diff(workspace text, old_ref timestamptz, new_ref timestamptz)
returns setof pgfs.diff_entry language sql stable
as $$ select * from pgfs.diff($1, pgfs_data.moment_text($2), pgfs_data.moment_text($3)) $$;

-- The record of each time that gc or purge changed history. It does not say what was removed.
create view pgfs.seals with (security_invoker) as
select w.name as workspace, s.id as seal, s.at, s.kind, s.actor, encode(s.chain, 'hex') as chain
from pgfs_data.seal s
join pgfs_data.workspace w on w.id = s.workspace and w.deleted_at is null;
