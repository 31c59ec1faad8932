-- Who uses a branch just now. docs/architecture.md says how the lease goes round among them.

-- A mount, or a command that writes. Its signs of life are here and not in the branch's row, which edits lock for long.
create table pgfs_data.member (
    workspace integer not null references pgfs_data.workspace on delete cascade,
    id        uuid not null,         -- for one that writes, the writer of its batches
    branch    integer not null,
    place     text not null,         -- for people
    mount     text,                  -- the same whenever that directory is mounted on that machine
    writes    boolean not null,
    seen_at   timestamptz not null,
    wanted_at timestamptz,           -- since when it waits for the lease
    settled   bigint not null,       -- it has no file open which was removed up to here
    primary key (workspace, id)
) with (fillfactor = 20);

-- Only the server's clock decides. It may have been set back, or be that of a promoted standby.
create function pgfs_data.is_recent(seen_at timestamptz, seconds real) returns boolean language sql
return abs(extract(epoch from clock_timestamp() - seen_at)) < seconds;

create function pgfs_data.is_alive(seen_at timestamptz) returns boolean language sql
return pgfs_data.is_recent(seen_at, 5);

-- A promoted standby may lack a version that was committed, and may have given its number to another since.
create function pgfs_data.has_version(ws integer, wanted bigint, wanted_at timestamptz) returns boolean
language sql stable
return coalesce(
    (select o.at = wanted_at from pgfs_data.operation o where o.workspace = ws and o.version = wanted),
    (select b.first_version <= wanted from pgfs_data.batch b  -- gc or purge has removed the operation
     where b.workspace = ws and b.last_version >= wanted order by b.last_version limit 1),
    false);
