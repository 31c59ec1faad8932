-- Tokens, and the checked ways in which one appends to history. The next file holds the grants and the policies.
-- A function that runs as the owner asks `require` first, and trusts none of its arguments.

create type pgfs_data.access as enum ('read', 'write', 'admin');

create table pgfs_data.token (
    workspace  integer not null references pgfs_data.workspace on delete cascade,
    name       text not null,
    role       name not null,
    access     pgfs_data.access not null,
    is_adopted boolean not null,  -- the role was there before, and stays afterwards
    created_at timestamptz not null,
    expires_at timestamptz,
    actor      text,
    primary key (workspace, name),
    unique (role, workspace)
);

-- Whether row-level security binds the current role. Inside a function that runs as the owner, it does not.
create function pgfs_data.is_tenant() returns boolean language sql stable
return row_security_active('pgfs_data.token'::regclass);

-- Unlike current_user, this stays the same inside such a function.
create function pgfs_data.caller() returns name language sql stable
return coalesce(nullif(current_setting('role'), 'none')::name, session_user);

create function pgfs_data.is_owner(role name) returns boolean language sql stable
return pg_has_role(role, (select relowner from pg_class where oid = 'pgfs_data.token'::regclass), 'member');

create function pgfs_data.deny(cause text, hint text) returns boolean language plpgsql as $$
begin
    raise exception using errcode = 'PF003', message = cause, hint = hint;
end $$;

-- A role whose tokens have all ended gets an error: an empty answer would read as an empty directory.
create function pgfs_data.granted(least_access pgfs_data.access) returns integer[]
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
    result integer[];
    live bigint;
begin
    select coalesce(array_agg(t.workspace) filter (where t.access >= least_access), '{}'), count(*) into result, live
    from pgfs_data.token t
    where t.role = pgfs_data.caller() and coalesce(t.expires_at > statement_timestamp(), true)
      and (t.access = 'admin' or (select w.deleted_at is null from pgfs_data.workspace w where w.id = t.workspace));
    if live = 0 then
        perform pgfs_data.deny('This token has expired or was revoked, or its workspace was deleted.',
                               'ask for a new one: pgfs token create');
    end if;
    return result;
end $$;

-- The readable ones again, as an array that is true at their numbers.
create function pgfs_data.granted_mask() returns boolean[]
language plpgsql stable set search_path = pg_catalog, pg_temp as $$
declare
    mask boolean[];
    ws integer;
begin
    foreach ws in array pgfs_data.granted('read') loop
        mask[ws] := true;
    end loop;
    return mask;
end $$;

-- True, or an error. That is the same for another's workspace as for none.
create function pgfs_data.require(ws integer, needed pgfs_data.access) returns boolean
language plpgsql stable strict set search_path = pg_catalog, pg_temp as $$
begin
    if pgfs_data.is_owner(pgfs_data.caller()) then
        return true;
    elsif ws = any (pgfs_data.granted(needed)) then
        return true;
    elsif ws <> all (pgfs_data.granted('read')) then
        return pgfs_data.deny('This token is not for that workspace.', 'pgfs workspaces');
    end if;
    return pgfs_data.deny(
        case when ws = any (pgfs_data.granted('write')) then 'This token may add to history, but that takes an admin.'
             else 'This token may only read.' end,
        format('ask for one that may: pgfs token create --%s', needed));
end $$;

create function pgfs_data.insist(holds boolean, rule text) returns boolean language plpgsql as $$
begin
    if holds then
        return true;
    end if;
    return pgfs_data.deny(format('A token cannot write that: %s.', rule), 'change a workspace through pgfs');
end $$;

-- The ids of an encrypted workspace's chunks are keyed, so there only a reader with the key can tell.
create function pgfs_data.is_true_chunk(ws integer, hash bytea, data bytea) returns boolean language sql stable
return octet_length(data) <= 65536 + 256
   and (sha256(data) = hash or exists (select from pgfs_data.workspace w where w.id = ws and w.key_check is not null));

-- Only a reader can tell whether the pack has those bytes.
create function pgfs_data.is_in_pack(ws integer, pack uuid, start integer, size integer, length integer)
returns boolean language sql stable
return start >= 0 and size between 1 and 65536 + 256 and length between 1 and 65536
   and exists (select from pgfs_data.pack p where p.workspace = ws and p.id = is_in_pack.pack and p.state = 'stored'
                                              and p.size - is_in_pack.size >= start);

-- The rows must lie in the versions from `first` on, which no tree holds yet.
create function pgfs_data.vet_rows(
    ws integer, first bigint, since timestamptz, operations pgfs_data.operation[], inodes pgfs_data.inode_version[],
    entries pgfs_data.entry_version[], blocks pgfs_data.block_version[]
) returns void language plpgsql as $$
declare
    last bigint := first + cardinality(operations) - 1;
begin
    perform pgfs_data.insist(
        array_ndims(operations) = 1 and array_lower(operations, 1) = 1
        and pgfs_data.segment_of(last) = pgfs_data.segment_of(first)
        and not exists (select from unnest(operations) with ordinality o
                        where (o.workspace = ws and o.version = first + o.ordinality - 1) is not true),
        'operations take the versions that follow the head');
    perform pgfs_data.insist(
        not exists (select from (select o.at, lag(o.at, 1, since) over (order by o.version) as previous
                                 from unnest(operations) o) o
                    where o.at < o.previous or o.at > greatest(since, clock_timestamp()) + interval '1 day'),
        'an operation''s time is not before the last one''s, nor more than a day ahead of the server''s clock');
    perform pgfs_data.insist(
        not exists (select from (select i.workspace, i.version, i.last_version from unnest(inodes) i
                                 union all select e.workspace, e.version, e.version from unnest(entries) e
                                 union all select b.workspace, b.version, b.version from unnest(blocks) b) r
                    where (r.workspace = ws and r.version >= first and r.last_version between r.version and last)
                          is not true),
        'a batch''s rows have its own workspace and versions');
end $$;

create function pgfs_data.commit_batch_checked(
    ws integer, branch_id integer, expected_head bigint, batch_writer uuid, batch_position bigint,
    batch_digest bytea, operations pgfs_data.operation[], inodes pgfs_data.inode_version[],
    entries pgfs_data.entry_version[], blocks pgfs_data.block_version[], chunks pgfs_data.chunk[]
) returns boolean language plpgsql security definer as $$
declare
    since timestamptz;
begin
    perform pgfs_data.insist(pgfs_data.require(ws, 'write'), 'it names no workspace');
    select b.head_at into since from pgfs_data.branch b
    where b.workspace = ws and b.id = branch_id and b.head = expected_head and b.deleted_at is null;
    if not found then
        return false;
    end if;
    perform pgfs_data.insist(pgfs_data.segment_of(expected_head + 1) = pgfs_data.segment_of(expected_head)
                             and octet_length(batch_digest) = 32, 'a batch has a digest, and stays in its segment');
    perform pgfs_data.vet_rows(ws, expected_head + 1, since, operations, inodes, entries, blocks);
    perform pgfs_data.insist(c.workspace = ws and c.pack is null and pgfs_data.is_true_chunk(ws, c.hash, c.data),
                             'a chunk has its batch''s workspace, and the id of its bytes')
    from unnest(chunks) c;
    return pgfs_data.commit_batch(ws, branch_id, expected_head, batch_writer, batch_position, batch_digest,
                                  operations, inodes, entries, blocks, chunks);
end $$;

create function pgfs_data.open_segment_checked(
    started pgfs_data.segment, branch_name text, batch_writer uuid, batch_position bigint, batch_digest bytea,
    operations pgfs_data.operation[], inodes pgfs_data.inode_version[]
) returns void language plpgsql security definer as $$
declare
    ws integer := started.workspace;
    since timestamptz;
begin
    perform pgfs_data.insist(pgfs_data.require(ws, 'write'), 'it names no workspace');
    perform pgfs_data.insist(
        started.number = (select w.next_segment - 1 from pgfs_data.workspace w where w.id = ws for no key update)
        and not exists (select from pgfs_data.segment s where s.workspace = ws and s.number >= started.number),
        'a segment takes the next number');
    select o.at into since from pgfs_data.operation o where o.workspace = ws and o.version = started.base;
    perform pgfs_data.insist(found and cardinality(operations) = 1 and octet_length(batch_digest) = 32,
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

create function pgfs_data.checkpoint_checked(ws integer, dir bigint, tip bigint) returns void
language plpgsql strict security definer as $$
begin
    perform pgfs_data.require(ws, 'write');
    perform pgfs_data.insist(exists (select from pgfs_data.operation o where o.workspace = ws and o.version = tip),
                             'a checkpoint is of a version that exists');
    perform pgfs_data.checkpoint_if_wasteful(ws, dir, tip);
end $$;

-- For a role that exists, or else a new one with this SCRAM verifier.
create function pgfs_data.create_token(
    ws integer, token_name text, token_access pgfs_data.access, expires timestamptz, made_by text,
    existing text, verifier text
) returns pgfs_data.token language plpgsql security definer as $$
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
        perform pgfs_data.insist(verifier ~ '^SCRAM-SHA-256\$\d+:[\w+/=]+\$[\w+/]{43}=:[\w+/]{43}=$',
                                 'a password comes as a SCRAM verifier');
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

create function pgfs_data.vet_role(ws integer, wanted text) returns void language plpgsql as $$
begin
    -- Revoking ends a role's sessions, so an admin could end anyone's.
    if not pgfs_data.is_owner(pgfs_data.caller()) then
        perform pgfs_data.deny('Only the owner of pgfs''s tables may give a token to an existing role.',
                               'leave out --role');
    elsif not exists (select from pg_roles r where r.rolname::text = wanted) then
        perform pgfs_data.refuse(format('There is no role named "%s".', wanted), 'leave out --role to make one');
    elsif pgfs_data.is_owner(wanted::name) or exists (
        select from pg_roles r
        where pg_has_role(wanted::name, r.oid, 'member')
          and (r.rolsuper or r.rolbypassrls or r.rolreplication
               or r.rolcreaterole and current_setting('server_version_num')::integer < 160000
               or r.rolname in ('pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program'))
    ) then
        perform pgfs_data.refuse(format('Role "%s" can get round row-level security, so no token would limit it.', wanted),
                                 'name a plain role, or leave out --role to make one');
    elsif exists (select from pgfs_data.token t where t.role = wanted::name and (t.workspace = ws or not t.is_adopted)) then
        perform pgfs_data.refuse(format('Role "%s" has a token already.', wanted), 'pgfs token list');
    end if;
end $$;

-- No row if there is none of that name.
create function pgfs_data.revoke_token(ws integer, token_name text) returns setof pgfs_data.token
language plpgsql strict security definer as $$
begin
    perform pgfs_data.require(ws, 'admin');
    lock table pgfs_data.token in share row exclusive mode;
    return query delete from pgfs_data.token t where t.workspace = ws and t.name = token_name returning t.*;
end $$;

-- Also when a workspace is erased. The row's removal is what ends the access, so nothing here may prevent that.
create function pgfs_data.dismiss_role() returns trigger language plpgsql security definer as $$
begin
    if not exists (select from pg_roles r where r.rolname = old.role) then
        return null;
    end if;
    if not exists (select from pgfs_data.token t where t.role = old.role) then
        execute format('revoke usage on schema pgfs, pgfs_data from %I', old.role);
    end if;
    begin
        if not old.is_adopted then
            execute format('alter role %I nologin password null', old.role);
            execute format('revoke connect on database %I from %I', current_database(), old.role);
            execute format('grant %I to %I', old.role, current_user);  -- only a member may end its sessions
        end if;
        perform pg_terminate_backend(a.pid) from pg_stat_activity a
        where a.usename = old.role and a.pid <> pg_backend_pid()
          and (not old.is_adopted or a.datname = current_database());
        if not old.is_adopted then
            begin
                execute format('drop role %I', old.role);
            exception when dependent_objects_still_exist or object_in_use then
                execute format('revoke %I from %I', old.role, current_user);
            end;
        end if;
    exception when insufficient_privilege or invalid_grant_operation then
        null;
    end;
    return null;
end $$;

create trigger dismiss after delete on pgfs_data.token for each row execute function pgfs_data.dismiss_role();
