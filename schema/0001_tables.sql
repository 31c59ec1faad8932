-- The stored model. docs/storage.md explains it; the rules stand beside the columns.
-- Large tables carry no foreign keys: one function writes each batch, and `pgfs check` verifies it.
-- An index whose new keys mostly come last has fillfactor 100: room that is kept free in its pages would never be used.

-- It rises with each promotion of a standby. A server that does not tell gives 0.
create function pgfs_data.wal_timeline() returns integer language plpgsql as $$
begin
    return ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::integer;
exception when others then
    return 0;
end $$;

create table pgfs_data.workspace (
    id           integer generated always as identity primary key,
    uuid         uuid not null unique default gen_random_uuid(),  -- the same on every server
    name         text not null unique,
    created_at   timestamptz not null,
    key_check    bytea,                       -- if it is encrypted: a salt, and what its key derives from that
    next_inode   bigint not null default 2,   -- 1 is the root; numbers are never reused
    wal_timeline integer not null default pgfs_data.wal_timeline(),  -- when next_inode last rose
    next_segment integer not null default 1,  -- never 0, so that `v1` is free to be a name
    next_step    bigint not null default 1,   -- taken under this row's lock, so steps commit in order
    next_entry   bigint not null default 1,   -- numbers decisions, effects, reviews and policies
    deleted_at   timestamptz,                 -- it can be brought back until gc erases it; its name gains @deleted-ID
    retention    jsonb not null default '{}', -- what differs from the defaults
    collected_at timestamptz,                 -- when gc last began a full run
    quota        bigint check (quota > 0)     -- in stored bytes; pgfs's programs keep to it, and the database does not
);

create table pgfs_data.branch (
    workspace        integer not null references pgfs_data.workspace,
    id               integer not null,       -- the number of its first segment
    name             text not null,
    head             bigint not null,        -- every batch is a compare-and-swap on this
    head_at          timestamptz not null,
    chain            bytea not null,         -- the chain of the batch that ends at head
    lease_epoch      bigint not null default 0,
    lease_holder     uuid,                   -- the only writer whose batches are accepted; see pgfs_data.member
    deleted_at       timestamptz,            -- its rows stay for its descendants, and its name gains @deleted-ID
    primary key (workspace, id),
    unique (workspace, name)
) with (fillfactor = 20);

create table pgfs_data.segment (
    workspace integer not null,
    number    integer not null check (number < 1 << 27),
    branch    integer not null,
    base      bigint,  -- the version whose tree it starts from; null only for the first
    replaced  bigint,  -- for a rollback, the head that it replaced
    primary key (workspace, number),
    foreign key (workspace, branch) references pgfs_data.branch,
    check (base >> 36 < number)
);
create index segment_by_branch on pgfs_data.segment (workspace, branch, number);

create table pgfs_data.savepoint (
    workspace  integer not null,
    branch     integer not null,
    name       text not null,
    version    bigint not null,
    created_at timestamptz not null,
    message    text,
    actor      text,
    automatic  boolean not null default false,
    metadata   jsonb not null default '{}',
    expires_at timestamptz,
    attachments jsonb not null default '[]',  -- [{"name", "size", "sha256", "chunks": [hash in hex, ...]}, ...]
    risk       text,  -- for an automatic one, the highest of the steps that it stands before
    needed_at  timestamptz,  -- and when it last spared taking another
    primary key (workspace, branch, name),
    foreign key (workspace, branch) references pgfs_data.branch
);
create index savepoint_by_version on pgfs_data.savepoint (workspace, branch, version, created_at);
create index savepoint_by_number on pgfs_data.savepoint (workspace, branch, (substr(name, 6)::numeric))
    where name ~ '^save-[0-9]+$';

create table pgfs_data.batch (
    workspace     integer not null,
    first_version bigint not null,
    last_version  bigint not null,
    writer        uuid not null,    -- with position, the idempotency key
    position      bigint not null,  -- the writer's own number for last_version; differs only in a rescue
    digest        bytea,            -- of its rows; null once the seals vouch for them instead
    chain         bytea not null,   -- sha256(the previous chain || digest)
    primary key (workspace, last_version)
);
create index batch_by_writer on pgfs_data.batch (writer, position, last_version);

-- gc and purge change rows of history, and append one of these in the same transaction.
create table pgfs_data.seal (
    workspace integer not null,
    id        bigint not null,       -- 1, 2, 3...
    at        timestamptz not null,
    kind      text not null,         -- gc or purge
    actor     text,
    total     bytea not null,        -- the sum of the hashes of all rows in batches that have no digest
    chain     bytea not null,        -- over the previous seal's, and these columns
    primary key (workspace, id)
);
-- A mount with a disk cache asks for the latest purge with each read.
create index seal_of_purge on pgfs_data.seal (workspace, id) where kind = 'purge';

-- Versions whose trees cannot be read any more. Ranges of one kind do not overlap, and lie within a segment.
create table pgfs_data.thinned (
    workspace integer not null,
    partly    boolean not null,  -- only the content of some files is gone
    first     bigint not null,
    last      bigint not null,
    began_at  timestamptz,       -- the time of the first, whose operation may be gone
    primary key (workspace, partly, first)
);

-- What gc must keep for someone who is reading a version, or, without one, storing chunks ahead of their rows.
create table pgfs_data.pin (
    workspace  integer not null,
    id         uuid not null,
    version    bigint,
    expires_at timestamptz not null,
    primary key (workspace, id)
);

create table pgfs_data.operation (
    workspace integer not null,
    pid       integer,
    version   bigint not null,       -- segment << 36 | counter, without gaps inside a segment
    at        timestamptz not null,  -- never decreases along a timeline
    inode     bigint not null,
    replaced  bigint,                -- the inode that a rename overwrote or swapped with
    step      bigint,
    size      bigint,                -- of the inode afterwards
    mode      integer,               -- likewise
    kind      text not null,
    change    text,                  -- set where a person would see a new version of a file
    path      text collate "C" not null,
    old_path  text collate "C",
    actor     text,                  -- null where the writer could not be known
    process   text,
    span      integer,               -- for the first operation of an edit, how many follow it
    source    bigint,                -- likewise, the version that the edit takes from
    origin    bigint,                -- the inode in that version that this one was made from
    detail    json,                  -- what a merge covered, or what an undo took back
    primary key (workspace, version) with (fillfactor = 100)
);
create index operation_starting_edit on pgfs_data.operation (workspace, version) where span is not null;
create index operation_by_time on pgfs_data.operation (at) with (fillfactor = 100);
-- A radix tree serves = and ^@ on whole paths, which can outgrow a B-tree's row.
-- It has no room for the workspace, so EXPLAIN ANALYZE would count others' paths. The || keeps tenants from using it.
create index operation_by_path on pgfs_data.operation using spgist ((path || '')) with (fillfactor = 100);
create index operation_by_old_path on pgfs_data.operation using spgist ((old_path || '')) where old_path is not null;
create index operation_moving_directory on pgfs_data.operation (workspace, version)
    where old_path is not null and mode >> 12 = 4;
create index operation_by_step on pgfs_data.operation (step, workspace, version) where step is not null;
create index operation_by_inode on pgfs_data.operation (inode, workspace) with (fillfactor = 100)
    where change is not null;

-- One row holds the run of states that an inode went through in one batch.
create table pgfs_data.inode_version (
    workspace    integer not null,
    mode         integer not null,
    inode        bigint not null,
    version      bigint not null,   -- of the run's first state
    last_version bigint not null,   -- of its last, which the columns hold
    uid          bigint not null,
    gid          bigint not null,
    size         bigint not null,
    allocated    bigint not null,   -- bytes that are not holes
    generation   bigint not null,   -- truncating to zero starts the next
    rdev         bigint not null,
    atime        bigint not null,   -- seconds: nanoseconds in a bigint would end in 2262
    mtime        bigint not null,
    ctime        bigint not null,
    atime_ns     integer not null,
    mtime_ns     integer not null,
    ctime_ns     integer not null,
    nlink        integer not null,
    target       bytea,             -- of a symlink
    xattrs       bytea[],           -- name, value, name, value...; a change starts a new run
    earlier      bytea,             -- the states before the last; see pgfs_data.earlier_state
    primary key (workspace, inode, version)
);
-- The cast leaves the planner no choice between this and the key. In a workspace that it takes for empty, both look free.
-- Unlike arithmetic it is leakproof, so it stays an index condition under row-level security.
create index inode_version_by_version on pgfs_data.inode_version ((workspace::bigint), last_version);

-- Every row here comes with a new state of its directory, at the same version.
create table pgfs_data.entry_version (
    workspace integer not null,
    directory bigint not null,
    version   bigint not null,
    inode     bigint,  -- null for a removal
    name      bytea not null,
    primary key (workspace, directory, name, version)
);
create index entry_version_by_version on pgfs_data.entry_version ((workspace::bigint), directory, version);
create index entry_version_by_inode on pgfs_data.entry_version (inode, workspace) where inode is not null;

-- A directory's entries at one version, so that a listing can skip names that came and went.
-- Any row may be deleted: it is derived from entry_version.
create table pgfs_data.checkpoint (
    workspace integer not null,
    directory bigint not null,
    version   bigint not null,
    names     bytea[] not null,
    inodes    bigint[] not null,
    primary key (workspace, directory, version)
);

-- One row holds what one batch wrote to one MiB of a file.
create table pgfs_data.block_version (
    workspace  integer not null,
    depth      integer not null,  -- how many earlier rows lie beneath this one; 0 stands alone
    inode      bigint not null,
    generation bigint not null,
    block      bigint not null,
    version    bigint not null,   -- of its first slice
    slices     bytea not null,    -- 48 bytes each, oldest first; see pgfs_data.slices
    primary key (workspace, inode, generation, block, version) with (fillfactor = 100)
);

create table pgfs_data.chunk (
    workspace integer not null,
    hash      bytea not null,  -- sha256(data); if the workspace is encrypted, an HMAC of the content
    data      bytea,           -- at most 64 KiB of content; null if it lies in a pack instead
    pack      uuid,
    start     integer,         -- where it lies in the pack
    size      integer,         -- how many bytes it takes there
    length    integer,         -- of its content
    primary key (workspace, hash)
);
create index chunk_by_pack on pgfs_data.chunk (pack, workspace) where pack is not null;

-- Where a workspace keeps the content of large files. It outlives the workspace, until the objects are gone too.
create table pgfs_data.bucket (
    workspace  integer primary key,
    url        text not null,                 -- s3://BUCKET[/PREFIX]
    endpoint   text,                          -- null for AWS
    region     text,
    threshold  bigint,                        -- the smallest file that goes there; null while content is brought back
    folder     uuid not null,                 -- the workspace's own, below the URL
    claimed    uuid[] not null default '{}',  -- other origins, whose objects it may delete as well
    claimed_by uuid,                          -- the origin that may; so a copy of the database inherits no claim
    purges     integer not null default 0,    -- those whose bytes may still lie in packs
    erased_at  timestamptz                    -- when the workspace was
);

-- Unlike database_identity(), this also tells a promoted standby and a copy of the files from their original.
-- It runs as the owner, to be the same for every role. Null on a standby.
create function pgfs_data.origin() returns uuid
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
    place text := (select setting from pg_settings where name = 'data_directory');  -- hidden from most roles
begin
    if pg_is_in_recovery() then
        return null;
    end if;
    -- The private server has a descriptor for a path. But no copy keeps a file's ctime.
    if place like '/proc/%' then
        place := null;
        if has_function_privilege('pg_stat_file(text)', 'execute') then
            place := extract(epoch from (pg_stat_file('PG_VERSION')).change);
        end if;
    end if;
    return encode(substring(sha256(convert_to(concat_ws(
        ' ', pgfs_data.database_identity(), left(pg_walfile_name(pg_current_wal_lsn()), 8),
        current_setting('port'), place
    ), 'UTF8')) for 16), 'hex');
end $$;

-- One object, at URL/FOLDER/ORIGIN/ID. Its state only moves on, and chunks name it only once it is stored.
create table pgfs_data.pack (
    workspace  integer not null references pgfs_data.bucket on delete cascade,
    size       integer not null,
    id         uuid not null,
    origin     uuid not null default pgfs_data.origin(),  -- the database that wrote it
    state      text not null default 'announced' check (state in ('announced', 'stored', 'dead', 'deleted')),
    changed_at timestamptz not null default clock_timestamp(),
    primary key (workspace, id)
);

do $$
begin
    alter table pgfs_data.chunk alter data set compression lz4;
    alter table pgfs_data.block_version alter slices set compression lz4;
    alter table pgfs_data.inode_version alter earlier set compression lz4;
exception when feature_not_supported then
    null;  -- a server built without lz4 keeps its default
end $$;
