-- Format 2 starts here. A mount of the first release could neither commit to it nor read all of it.
select pgfs_data.refuse(
    'This pgfs must upgrade the database, which the first release is still using, so nothing was changed.',
    'run pgfs unmount --all on each machine that has a mount, and then pgfs mount --all')
where exists (select from pgfs_data.member where pgfs_data.is_alive(seen_at));

-- A rollback or a fork may start from a tree in which gc has thinned some files, if it leaves those out.

-- The files of a tree whose content gc has taken, in whole or in part.
create function pgfs_data.lost_files(ws integer, view int8multirange) returns setof bigint language sql stable as $$
    select distinct b.inode
    from (select distinct b.inode, b.generation, b.block from pgfs_data.block_version b
          where b.workspace = ws and b.version <@ view
            and position(decode(repeat('ff', 16), 'hex') in b.slices) > 0) b,
         lateral (select from pgfs_data.inode_at(ws, b.inode, view) a
                  where a.nlink > 0 and a.generation = b.generation offset 0) living,
         lateral (select from pgfs_data.visible_slices(ws, b.inode, b.generation, b.block, view) s
                  where pgfs_data.is_lost(s.chunk) limit 1) lost
$$;

create or replace function pgfs_data.hold_for_row() returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
    if tg_table_name = 'segment' then
        perform pgfs_data.hold(new.workspace, new.base, current_setting('pgfs.leaves_out', true) is distinct from 'on')
        where new.base is not null;
    elsif new.version is null then
        perform pgfs_data.keep_chunks(new.workspace);
    else
        perform pgfs_data.hold(new.workspace, new.version, false);
    end if;
    return new;
end $$;

create or replace function pgfs_data.hold(ws integer, version bigint, whole boolean) returns void
language plpgsql as $$
begin
    perform pg_advisory_xact_lock_shared(1885824628, ws);
    -- Not readable(): a restore brings segments and savepoints before the batches that they name.
    if pgfs_data.is_tenant() then
        perform pgfs_data.require(ws, 'read');
    end if;
    if pgfs_data.is_thinned(ws, version) then
        perform pgfs_data.refuse_version(ws, version, 'v' || version);
    end if;
    if whole and pgfs_data.is_thinned(ws, version, true) then
        perform pgfs_data.refuse_thinned(
            format('gc has just thinned some files of v%s, by a rule for their paths.', version),
            'run the command again, which leaves them out');
    end if;
end $$;

-- As open_segment. Its one operation also removes these names, after which no file may lack its content.
create function pgfs_data.open_segment_without(
    started pgfs_data.segment, branch_name text, batch_writer uuid, batch_position bigint, batch_digest bytea,
    operations pgfs_data.operation[], inodes pgfs_data.inode_version[], removals pgfs_data.entry_version[]
) returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    ws integer := started.workspace;
    first bigint := pgfs_data.first_version(started.number);
begin
    perform pgfs_data.insist(pgfs_data.require(ws, 'write'), 'it names no workspace');
    perform pgfs_data.insist(r.workspace = ws and r.version = first and r.inode is null,
                             'a segment''s first operation only removes names')
    from unnest(removals) r;
    perform set_config('pgfs.leaves_out', 'on', true);
    if pgfs_data.is_owner(pgfs_data.caller()) then
        perform pgfs_data.open_segment(started, branch_name, batch_writer, batch_position, batch_digest,
                                       operations, inodes);
    else
        perform pgfs_data.open_segment_checked(started, branch_name, batch_writer, batch_position, batch_digest,
                                               operations, inodes);
    end if;
    perform set_config('pgfs.leaves_out', 'off', true);
    insert into pgfs_data.entry_version select * from unnest(removals);
    if exists (select from pgfs_data.lost_files(ws, pgfs_data.view_of(ws, first))) then
        perform pgfs_data.hold(ws, started.base, true);
    end if;
end $$;

-- `base` is the tree that it led to.
create or replace view pgfs_data.rollback with (security_invoker) as
select s.workspace as ws, o.version, o.at, o.actor, o.step,
       case when pgfs_data.is_thinned(s.workspace, s.base, true) then o.version else s.base end as base, s.replaced
from pgfs_data.segment s,
     lateral (select * from pgfs_data.operation o
              where o.workspace = s.workspace and o.version = pgfs_data.first_version(s.number) limit 1) o
where s.replaced is not null;

-- It reads a rollback's own tree, which may lack files of its base.
create or replace function pgfs_data.file_events(ws integer, file text, line int8multirange)
returns setof pgfs_data.file_event language plpgsql stable as $$
declare
    trail record;
    o pgfs_data.operation;
    after int8multirange;
    other text;
    ino bigint;
begin
    for trail in select t.path, range_agg(t.versions) as versions from pgfs_data.trails(ws, file, line) t group by 1 loop
        for o in select * from pgfs_data.operations_around(ws, trail.path, trail.versions) loop
            if o.change is null then
                return query
                select trail.path, null::text, o.version, o.at, 'rolled back', o.actor, o.step, e.inode, e.size
                from pgfs_data.segment s,
                     pgfs_data.rollback_effect(ws, trail.path, pgfs_data.view_of(ws, s.replaced),
                                               pgfs_data.view_of(ws, o.version), false) e
                where s.workspace = ws and s.number = pgfs_data.segment_of(o.version);
            elsif o.old_path is not null and pgfs_data.is_thinned(ws, o.version) then
                return query
                select o.path, o.old_path, o.version, o.at, o.change, o.actor, o.step, o.inode,
                       case when pgfs_data.kind_of(o.mode) <> 'directory' then o.size end
                where trail.path in (o.path, o.old_path);
            elsif o.old_path is not null then
                after := pgfs_data.view_of(ws, o.version);
                other := pgfs_data.other_end(trail.path, o.path, o.old_path);
                ino := pgfs_data.find(ws, trail.path, after);
                if ino is not null then
                    return query
                    select trail.path, other, o.version, o.at, o.change, o.actor, o.step, ino,
                           case when pgfs_data.kind_of(i.mode) <> 'directory' then i.size end
                    from pgfs_data.inode_at(ws, ino, after) i;
                else
                    ino := pgfs_data.find(ws, other, after);
                    return query
                    select other, trail.path, o.version, o.at, 'moved', o.actor, o.step, ino,
                           case when pgfs_data.kind_of(i.mode) <> 'directory' then i.size end
                    from pgfs_data.inode_at(ws, ino, after) i;
                end if;
            else
                return next (o.path, o.old_path, o.version, o.at, o.change, o.actor, o.step,
                             case when o.change <> 'deleted' then o.inode end,
                             case when o.change <> 'deleted' then o.size end)::pgfs_data.file_event;
            end if;
        end loop;
    end loop;
end $$;

-- The rows of pgfs.history, without their content.
create function pgfs_data.file_versions(ws integer, branch integer, file text)
returns setof pgfs_data.file_event language plpgsql stable set jit = off as $$
declare
    line int8multirange := pgfs_data.timeline(ws, branch);
begin
    return query
    with named as materialized (select * from pgfs_data.file_events(ws, file, line)),
    -- A write is logged under one of a file's hard links only.
    linked as (
        select file, null::text, o.version, o.at, o.change, o.actor, o.step, o.inode, o.size
        from pgfs_data.operation o
        where o.workspace + 0 = ws and o.inode = any (array(select n.inode from named n))
          and o.change = 'modified' and o.old_path is null and o.path <> file and o.version <@ line
          and pgfs_data.find(ws, file, pgfs_data.kept_view(ws, o.version)) = o.inode
    )
    select distinct on (e.version, e.path) * from (select * from named union all select * from linked) e
    where not pgfs_data.is_aside(ws, e.version, e.path)
    order by e.version, e.path, e.inode nulls last;
end $$;

create or replace function pgfs.history(workspace text, path text) returns setof pgfs.file_history
language plpgsql stable strict set jit = off as $$
declare
    here pgfs_data.branch := pgfs_data.find_branch(workspace);
    ws integer := here.workspace;
    present int8multirange := pgfs_data.view_of(ws, here.head);
    file text := (select pgfs_data.path_text(coalesce(string_agg('/'::bytea || name, '' order by n), ''))
                  from unnest(pgfs_data.path_names(path)) with ordinality u(name, n));
begin
    return query
    select split_part($1, '/', 1), pgfs_data.branch_name_of(ws, e.version), e.path,
           pgfs_data.former_path(ws, e.version, e.inode, e.old_path), e.version, e.at,
           e.change, e.actor, e.step, e.version <@ present, e.size, c.content, pgfs_data.as_text(c.content),
           pgfs_data.via(ws, e.version)
    from pgfs_data.file_versions(ws, here.id, file) e,
         pgfs_data.listed_content(ws, e.inode, e.size, e.version) c(content)
    order by e.version, e.path;
end $$;

-- Now it also takes a random password as it is, for servers that refuse a verifier.
create or replace function pgfs_data.create_token(
    ws integer, token_name text, token_access pgfs_data.access, expires timestamptz, made_by text,
    existing text, verifier text
) returns pgfs_data.token language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    -- Every role can list the others, so the name says nothing.
    holder name := coalesce(existing, 'pgfs_' || left(md5(gen_random_uuid()::text), 20));
    result pgfs_data.token;
begin
    perform pgfs_data.insist(pgfs_data.require(ws, 'admin'), 'it names no workspace');
    perform pgfs_data.insist(token_name ~ '^[^/@]{1,128}$', 'a token has a name without / or @');
    -- Two grants on one schema cannot run at once.
    lock table pgfs_data.token in share row exclusive mode;
    if exists (select from pgfs_data.token t where t.workspace = ws and t.name = token_name) then
        perform pgfs_data.refuse(format('There is a token named "%s" already.', token_name),
                                 'choose another name, or revoke that one');
    end if;
    -- Or an admin could outlast its own token.
    expires := least(expires, (select t.expires_at from pgfs_data.token t
                               where t.workspace = ws and t.role = pgfs_data.caller()));
    if existing is not null then
        perform pgfs_data.vet_role(ws, existing);
    else
        perform pgfs_data.insist(verifier ~ '^SCRAM-SHA-256\$\d+:[\w+/=]+\$[\w+/]{43}=:[\w+/]{43}=$'
                                 or verifier ~ '^[0-9a-f]{48}$',
                                 'a password comes as a SCRAM verifier, or as 48 hex digits');
        begin
            execute format('create role %I login password %L valid until %L', holder, verifier,
                           coalesce(pgfs_data.moment_text(expires), 'infinity'));
        exception when insufficient_privilege then
            perform pgfs_data.refuse(
                format('Role "%s", which owns pgfs''s tables, may not create roles.', current_user),
                format('have a superuser run ALTER ROLE %I CREATEROLE, or name a role with --role', current_user));
        end;
        if not has_database_privilege(holder, current_database(), 'connect') then
            execute format('grant connect on database %I to %I', current_database(), holder);
        end if;
    end if;
    execute format('grant usage on schema pgfs, pgfs_data to %I', holder);
    insert into pgfs_data.token
    values (ws, token_name, holder, token_access, existing is not null, clock_timestamp(), expires, made_by)
    returning * into result;
    return result;
end $$;
