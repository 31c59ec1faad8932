-- What a token may do to each table. docs/tenants.md explains it.
-- Rights on tables go to PUBLIC, and policies narrow them to a token's workspace. Only a token's role may use the schemas.

-- `adding` and `changing` are the least access that may insert and update. Only an admin deletes.
create procedure pgfs_data.protect(
    name text, adding pgfs_data.access default 'admin', changing pgfs_data.access default 'admin'
) language plpgsql as $$
declare
    target text := format('pgfs_data.%I', name);
    -- Both are asked once a statement. The first costs nothing, so it runs before any filter of the tenant's: else
    -- EXPLAIN would show whether that let another's row through. The second does the same among index conditions.
    own text := '(select pgfs_data.granted_mask())[workspace]'
                ' and workspace = any ((select pgfs_data.granted(''read''))::integer[])';
    -- A token that is too weak gets an error, not "0 rows".
    may text := 'case when workspace = any ((select pgfs_data.granted(%1$L))::integer[]) then true'
                ' else pgfs_data.require(workspace, %1$L) end';
begin
    call pgfs_data.conceal(name);
    execute format('grant select, insert, update, delete on %s to public', target);
    execute format('create policy reading on %s for select using (%s)', target, own);
    execute format('create policy adding on %s for insert with check (%s)', target, format(may, adding));
    execute format('create policy changing on %s for update using (%s and %s)', target, own, format(may, changing));
    execute format('create policy erasing on %s for delete using (%s and %s)', target, own, format(may, 'admin'));
end $$;

-- EXPLAIN's estimates give away the values that ANALYZE samples, so it samples nothing that users wrote.
create procedure pgfs_data.conceal(name text) language plpgsql as $$
declare
    target regclass := format('pgfs_data.%I', name);
    field text;
begin
    execute format('alter table %s enable row level security', target);
    for field in
        select a.attname from pg_attribute a join pg_type t on t.oid = a.atttypid
        where a.attrelid = target and a.attnum > 0 and t.typcategory not in ('N', 'D', 'B')
          and a.attname not in ('kind', 'change', 'status', 'state', 'verdict', 'risk')
    loop
        execute format('alter table %s alter %I set statistics 0', target, field);
    end loop;
end $$;

-- The planner must still know that a hash or a path picks few rows. It learns that here, once, from made-up ones.
insert into pgfs_data.chunk values (0, '\x00', ''), (0, '\xff', '');
analyze pgfs_data.chunk (hash);
do $$
declare
    -- An index's expression is analysed only with its whole table.
    sampling text := (select 'alter table pgfs_data.operation '
                             || string_agg(format('alter %I set statistics %%1$s', attname), ', ')
                      from pg_attribute where attrelid = 'pgfs_data.operation'::regclass and attnum > 0);
begin
    insert into pgfs_data.operation (workspace, version, at, inode, kind, path)
    values (0, 0, now(), 0, '', ''), (0, 1, now(), 0, '', '/');
    execute format(sampling, 0);
    analyze pgfs_data.operation;
    execute format(sampling, -1);
    delete from pgfs_data.chunk where workspace = 0;
    delete from pgfs_data.operation where workspace = 0;
    if not exists (select from pgfs_data.workspace) then
        truncate pgfs_data.chunk, pgfs_data.operation;  -- or it would plan for tables of two rows
    end if;
end $$;
alter index pgfs_data.operation_by_path alter 1 set statistics 0;
alter index pgfs_data.operation_by_old_path alter 1 set statistics 0;

-- A writer appends to these only through the checked functions of 0014.
call pgfs_data.protect('segment');
call pgfs_data.protect('batch');
call pgfs_data.protect('operation');
call pgfs_data.protect('inode_version');
call pgfs_data.protect('entry_version');
call pgfs_data.protect('block_version');
call pgfs_data.protect('checkpoint');
call pgfs_data.protect('tally');

call pgfs_data.protect('seal');
call pgfs_data.protect('thinned');
call pgfs_data.protect('policy');

call pgfs_data.protect('chunk', adding => 'write');
call pgfs_data.protect('savepoint', adding => 'write', changing => 'write');
call pgfs_data.protect('review', adding => 'write');
call pgfs_data.protect('drill', adding => 'write');
call pgfs_data.protect('branch', changing => 'write');
call pgfs_data.protect('step', adding => 'write', changing => 'write');
call pgfs_data.protect('decision', adding => 'write', changing => 'write');
call pgfs_data.protect('effect', adding => 'write', changing => 'write');

create policy truthful on pgfs_data.chunk as restrictive using (true)
with check (pgfs_data.insist(
    case when pack is null then pgfs_data.is_true_chunk(workspace, hash, data)
         else data is null and pgfs_data.is_in_pack(workspace, pack, start, size, length) end,
    'a chunk has the id of its bytes, or lies in a stored pack'));

-- Others' credentials go where this row says, so no token chooses that.
call pgfs_data.protect('bucket');
revoke insert, update on pgfs_data.bucket from public;
grant update (purges, erased_at) on pgfs_data.bucket to public;
call pgfs_data.protect('pack', adding => 'write', changing => 'write');
create policy announcing on pgfs_data.pack as restrictive for insert
with check (pgfs_data.insist(state = 'announced' and origin = pgfs_data.origin(), 'a pack is announced first'));

call pgfs_data.protect('supervisor', adding => 'write', changing => 'write');
alter policy erasing on pgfs_data.supervisor
using ((select pgfs_data.granted_mask())[workspace] and pgfs_data.require(workspace, 'write'));

-- A reader pins the past that it has mounted. Only an admin touches another role's pin.
alter table pgfs_data.pin add role name not null default pgfs_data.caller();
call pgfs_data.protect('pin', adding => 'read', changing => 'read');
alter policy erasing on pgfs_data.pin using ((select pgfs_data.granted_mask())[workspace]);
create function pgfs_data.may_pin(ws integer, role name, version bigint) returns boolean language sql stable
return ws = any (pgfs_data.granted(
    case when role <> pgfs_data.caller() then 'admin' when version is null then 'write' else 'read' end::pgfs_data.access));
create policy own_adding on pgfs_data.pin as restrictive for insert with check (pgfs_data.may_pin(workspace, role, version));
create policy own_changing on pgfs_data.pin as restrictive for update using (pgfs_data.may_pin(workspace, role, version));
create policy own_erasing on pgfs_data.pin as restrictive for delete using (pgfs_data.may_pin(workspace, role, version));

-- A reader may say that it follows a branch, and has no say in who writes it.
call pgfs_data.protect('member', adding => 'read', changing => 'read');
alter policy erasing on pgfs_data.member using ((select pgfs_data.granted_mask())[workspace]);
create function pgfs_data.may_join(ws integer, writes boolean) returns boolean language sql stable
return ws = any (pgfs_data.granted(case when writes then 'write' else 'read' end::pgfs_data.access));
create policy own_adding on pgfs_data.member as restrictive for insert
with check (not writes or pgfs_data.require(workspace, 'write'));
create policy own_changing on pgfs_data.member as restrictive for update using (pgfs_data.may_join(workspace, writes));
create policy own_erasing on pgfs_data.member as restrictive for delete using (pgfs_data.may_join(workspace, writes));

-- No token makes a workspace, nor sets a column that is not named here.
call pgfs_data.conceal('workspace');
grant select, delete,
      update (name, next_inode, wal_timeline, next_segment, next_step, next_entry, deleted_at, retention, collected_at)
    on pgfs_data.workspace to public;
create policy reading on pgfs_data.workspace for select
using ((select pgfs_data.granted_mask())[id] and id = any ((select pgfs_data.granted('read'))::integer[]));
create policy changing on pgfs_data.workspace for update
using ((select pgfs_data.granted_mask())[id] and pgfs_data.require(id, 'write'));
create policy erasing on pgfs_data.workspace for delete
using ((select pgfs_data.granted_mask())[id] and pgfs_data.require(id, 'admin'));

call pgfs_data.conceal('token');
grant select on pgfs_data.token to public;
create policy reading on pgfs_data.token for select
using ((select pgfs_data.granted_mask())[workspace] and workspace = any ((select pgfs_data.granted('read'))::integer[])
       and (role = pgfs_data.caller() or workspace = any ((select pgfs_data.granted('admin'))::integer[])));

alter table pgfs_data.migration enable row level security;
grant select on pgfs_data.migration to public;
create policy reading on pgfs_data.migration for select using (true);

-- Policies cannot compare a row with what it was, so triggers say how a writer may change one.

create function pgfs_data.differ_only_in(old anyelement, new anyelement, variadic columns text[]) returns boolean
language sql stable as $$ select to_jsonb(old) - columns = to_jsonb(new) - columns $$;

create function pgfs_data.guard_workspace() returns trigger language plpgsql as $$
begin
    perform pgfs_data.insist(
        new.next_inode >= old.next_inode and new.next_segment >= old.next_segment
        and new.next_step >= old.next_step and new.next_entry >= old.next_entry, 'counters only rise');
    -- A name that is taken would be refused, and so be known.
    perform pgfs_data.insist(old.name in (new.name, new.name || '@deleted-' || old.id)
                             or new.name = old.name || '@deleted-' || old.id, 'a workspace keeps its name');
    if not (pgfs_data.differ_only_in(old, new, 'next_inode', 'wal_timeline', 'next_segment', 'next_step', 'next_entry')
            and new.wal_timeline in (old.wal_timeline, pgfs_data.wal_timeline())
            and new.next_inode - old.next_inode <= 1 << 30 and new.next_segment - old.next_segment <= 1
            and new.next_step - old.next_step <= 1 and new.next_entry - old.next_entry <= 1) then
        perform pgfs_data.require(old.id, 'admin');
    end if;
    return new;
end $$;

create function pgfs_data.guard_change() returns trigger language plpgsql as $$
declare
    is_allowed boolean;
begin
    case tg_table_name
    when 'branch' then
        is_allowed := pgfs_data.differ_only_in(old, new, 'lease_epoch', 'lease_holder')
                      and new.lease_epoch - old.lease_epoch in (0, 1)
            -- The scratch branch of a command that has ended.
            or pgfs_data.differ_only_in(old, new, 'name', 'deleted_at', 'lease_holder')
               and old.name ~ '^(bisect|review|drill)-[0-9a-f]{8}$' and new.name = old.name || '@deleted-' || old.id
               and new.deleted_at between now() and clock_timestamp();
    when 'step' then
        is_allowed := old.ended_at is null and pgfs_data.differ_only_in(
                          old, new, 'status', 'savepoint', 'started_at', 'exit_status', 'result', 'ended_at')
            or old.status = 'interrupted' and new.status in ('done', 'failed', 'refused') and new.ended_at is not null
               and pgfs_data.differ_only_in(old, new, 'status', 'exit_status', 'result', 'ended_at')
            -- Which call started a subagent is known only when that call ends.
            or pgfs_data.differ_only_in(old, new, 'parent') and old.delegate is not null
               and new.parent between coalesce(old.parent, 0) and old.id - 1
               and exists (select from pgfs_data.step s
                           where s.workspace = old.workspace and s.id = new.parent and s.session = old.session);
    when 'decision' then
        is_allowed := old.verdict = 'waiting'
            and pgfs_data.differ_only_in(old, new, 'verdict', 'reason', 'decided_by', 'decided_at')
            and (old.kind = 'supervision' or old.kind = 'approval' and new.verdict = 'abandoned'
                 or new.verdict = 'timed out' and old.expires_at <= clock_timestamp());
    when 'savepoint' then  -- an automatic one may be made to last longer
        is_allowed := old.automatic and pgfs_data.differ_only_in(old, new, 'risk', 'needed_at')
            and new.needed_at between coalesce(old.needed_at, '-infinity') and clock_timestamp() + interval '1 day'
            and array_position('{low,medium,high,critical}', new.risk)
                >= coalesce(array_position('{low,medium,high,critical}', old.risk), 0);
    when 'pack' then
        is_allowed := old.state = 'announced' and pgfs_data.differ_only_in(old, new, 'state');
    when 'effect' then
        is_allowed := old.state <> 'undone' and pgfs_data.differ_only_in(old, new, 'state', 'output');
    end case;
    if is_allowed is not true then
        perform pgfs_data.require(old.workspace, 'admin');
    end if;
    return new;
end $$;

create function pgfs_data.guard_addition() returns trigger language plpgsql as $$
declare
    w pgfs_data.workspace;
begin
    perform pgfs_data.require(new.workspace, 'write');
    if new.workspace = any (pgfs_data.granted('admin')) then
        return new;
    elsif tg_table_name = 'savepoint' then
        perform pgfs_data.insist(
            exists (select from pgfs_data.operation o where o.workspace = new.workspace and o.version = new.version),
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

do $$
declare
    guard text := 'create trigger %I before %s on pgfs_data.%I for each row when (pgfs_data.is_tenant())'
                  ' execute function pgfs_data.%1$I()';
    name text;
begin
    execute format(guard, 'guard_workspace', 'update', 'workspace');
    foreach name in array array['branch', 'savepoint', 'step', 'decision', 'effect', 'pack'] loop
        execute format(guard, 'guard_change', 'update', name);
    end loop;
    foreach name in array array['savepoint', 'step', 'decision', 'effect', 'review', 'drill'] loop
        execute format(guard, 'guard_addition', 'insert', name);
    end loop;

    -- Each reads with its caller's rights.
    for name in select c.oid::regclass from pg_class c
                where c.relkind = 'v' and c.relnamespace in ('pgfs'::regnamespace, 'pgfs_data'::regnamespace)
    loop
        execute format('grant select on %s to public', name);
    end loop;

    -- A session compiles a function once. If a tenant's search path chose its variables' types, their checks would
    -- later run as the owner. So all that the owner's functions call, and that declares any, has its own path.
    for name in select p.oid::regprocedure from pg_proc p join pg_language l on l.oid = p.prolang
                where p.pronamespace = 'pgfs_data'::regnamespace and l.lanname = 'plpgsql'
                  and (p.prosecdef or p.prorettype = 'trigger'::regtype or p.proname = 'refuse_version'
                       or p.provolatile = 'v' and p.prosrc ~ '\mdeclare\M')
    loop
        execute format('alter routine %s set search_path = pg_catalog, pg_temp', name);
    end loop;
end $$;

revoke execute on procedure pgfs_data.protect, pgfs_data.conceal from public;
revoke execute on function pgfs_data.vet_role, pgfs_data.dismiss_role from public;
