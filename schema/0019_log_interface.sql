-- The interface to the log: one row type, and one function for each way to find rows.
-- Outside schema/ and pgfs/store/log/, no code names the table pgfs_data.operation or relies on its indexes.
--
-- The planner inlines these functions into the calling query, so a caller may filter and join their rows freely.
-- For that they must stay `language sql stable`, without `strict`, `set` or `security definer`, and a caller must not
-- pass a subquery as an argument. They read with the caller's rights, so row security applies to tenants.
-- `offset 0` keeps the planner from using a caller's conditions to choose another index.

-- One operation. The hash chain covers these values in this order, except `workspace`, however they are stored.
create type pgfs_data.log_row as (
    workspace integer,
    pid       integer,
    version   bigint,
    at        timestamptz,
    inode     bigint,
    replaced  bigint,            -- the inode that a rename overwrote or swapped with
    step      bigint,
    size      bigint,            -- of the inode after the operation
    mode      integer,           -- likewise
    kind      text,
    change    text,              -- set if a person would see a new version of a file
    path      text collate "C",
    old_path  text collate "C",  -- set for a rename or an exchange
    actor     text,              -- null if the writer is unknown
    process   text,
    span      integer,           -- set for the first operation of an edit: how many operations follow it
    source    bigint,            -- likewise: the version that the edit takes files from
    origin    bigint,            -- the inode in `source` that this inode was made from
    detail    json               -- what a merge covered, what an undo took back, or how the clock changed
);

-- By version

-- No row if the version does not exist, or if gc has removed its operation.
create function pgfs_data.log_at(ws integer, version bigint)
returns setof pgfs_data.log_row language sql stable rows 1 as $$
    select * from pgfs_data.operation o where o.workspace = ws and o.version = $2 limit 1
$$;

-- In no particular order.
create function pgfs_data.log_in(ws integer, versions int8multirange)
returns setof pgfs_data.log_row language sql stable as $$
    select o.* from unnest(versions) stretch,
         lateral (select * from pgfs_data.operation
                  where workspace = ws and version >= lower(stretch) and version < upper(stretch) offset 0) o
$$;

-- The next two include both bounds, and return their rows in order. With a `limit`, and no `order by` of its own,
-- a caller reads only as far as it needs.
create function pgfs_data.log_forwards(ws integer, first bigint, last bigint default 9223372036854775807)
returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.operation where workspace = ws and version between first and last order by version
$$;

create function pgfs_data.log_backwards(ws integer, first bigint, last bigint)
returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.operation where workspace = ws and version between first and last order by version desc
$$;

-- By step

create function pgfs_data.log_of_step(ws integer, step bigint)
returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.operation o where o.step = $2 and o.workspace = ws
$$;

-- The next two return their rows in order, as log_forwards and log_backwards do.
create function pgfs_data.log_of_step_forwards(ws integer, step bigint)
returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.log_of_step(ws, step) order by version
$$;

create function pgfs_data.log_of_step_backwards(ws integer, step bigint)
returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.log_of_step(ws, step) order by version desc
$$;

-- By file

-- Only the inode's operations that have a `change`.
-- With "workspace = ws", the planner may read the whole workspace by the primary key before the table is analysed.
-- Only the index on (inode, workspace) can serve the comparison of pairs.
create function pgfs_data.log_changes_of(ws integer, ino bigint)
returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.operation
    where inode = ino and (inode, workspace) between (ino, ws) and (ino, ws) and change is not null offset 0
$$;

-- In the next two, "|| ''" is the indexes' expression, and the workspace is checked last, for the reason given above.

-- Only the operations at the path that have a `change`.
create function pgfs_data.log_changes_at(ws integer, file text)
returns setof pgfs_data.log_row language sql stable as $$
    select * from (select * from pgfs_data.operation where path || '' = file and change is not null offset 0) o
    where workspace = ws
$$;

-- The operations whose path or old path is `top` or lies below it. `top` must not be the root.
create function pgfs_data.log_under(ws integer, top text)
returns setof pgfs_data.log_row language sql stable as $$
    select * from (select * from pgfs_data.operation
                   where path || '' = top or path || '' ^@ (top || '/')
                      or old_path || '' = top or old_path || '' ^@ (top || '/') offset 0) o
    where workspace = ws
$$;

-- Rare operations, found without reading the others

-- The first operation of each edit.
create function pgfs_data.log_edits(ws integer) returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.operation where workspace = ws and pgfs_data.starts_edit(span)
$$;

create function pgfs_data.log_directory_moves(ws integer) returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.operation where workspace = ws and old_path is not null and mode >> 12 = 4
$$;

-- By time

-- The operations at or after a recent moment. It also reads those of other workspaces: "+ 0" forces the index on `at`.
create function pgfs_data.log_since(ws integer, moment timestamptz)
returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.operation where at >= moment and workspace + 0 = ws
$$;

-- Everything

-- For callers that can afford to read the workspace's whole log, whatever their conditions are.
create function pgfs_data.log_all(ws integer) returns setof pgfs_data.log_row language sql stable as $$
    select * from pgfs_data.operation where workspace = ws
$$;
