"""The queries with which gc, purge and backups read the rows of the tree tables in bulk, whatever their version.

They are plain SQL, since callers run them in their own transactions, often through cursors. $1 is the workspace.
"""

from pgfs.store.log import operations

# Whole tables

ALL_BLOCK_ROWS = """
    select * from pgfs_data.block_version where workspace = $1 order by inode, generation, block, version
"""
ALL_SLICES = "select inode, version, slices from pgfs_data.block_version where workspace = $1"
ALL_ENTRY_ROWS = "select * from pgfs_data.entry_version where workspace = $1"
INODE_ROWS_WITH_TEXT = """
    select * from pgfs_data.inode_version where workspace = $1 and (target is not null or xattrs is not null)
"""

# A part of a table at a time

END_OF_NEXT_INODES = """
    select least((select max(inode) from (select inode from pgfs_data.inode_version
                                          where workspace = $1 and inode > $2 order by inode limit $3) few),
                 (select inode from pgfs_data.block_version
                  where workspace = $1 and inode > $2 order by inode offset $3 limit 1))
"""
"""The last of the inodes after $2 that have about $3 inode rows, or block rows, together. Null if none follows."""
_BETWEEN = "where workspace = $1 and inode > $2 and inode <= $3"
INODE_ROWS_BETWEEN = f"select * from pgfs_data.inode_version {_BETWEEN} order by inode, version"
BLOCK_ROWS_BETWEEN = f"select * from pgfs_data.block_version {_BETWEEN} order by inode, generation, block, version"
ENTRY_ROWS_OF_NEXT_NAMES = """
    select e.* from (select distinct directory, name from (
                         select * from pgfs_data.entry_version
                         where (workspace, directory, name) > ($1, $2, $3) and workspace = $1
                         order by workspace, directory, name limit $4) few) k,
         lateral (select * from pgfs_data.entry_version
                  where workspace = $1 and directory = k.directory and name = k.name offset 0) e
    order by e.directory, e.name, e.version
"""
"""About $4 rows that follow name $3 in directory $2. A name comes with all of its rows."""

# By inode: $2 is an array of them

_OF_INODES = """
    select r.* from unnest($2::bigint[]) gone,
         lateral (select * from pgfs_data.{} where workspace = $1 and inode = gone offset 0) r
"""
INODE_ROWS_OF_INODES = _OF_INODES.format("inode_version")
BLOCK_ROWS_OF_INODES = _OF_INODES.format("block_version")
NAMES_OF_INODES = """
    select distinct k.name from unnest($2::bigint[]) gone,
           lateral (select name from pgfs_data.entry_version where inode = gone and workspace + 0 = $1 offset 0) k
"""
ENTRY_ROWS_OF_INODES_NAMES = """
    select e.* from (select distinct k.directory, k.name from unnest($2::bigint[]) gone,
                          lateral (select * from pgfs_data.entry_version
                                   where inode = gone and workspace + 0 = $1 offset 0) k) k,
         lateral (select * from pgfs_data.entry_version
                  where workspace = $1 and directory = k.directory and name = k.name offset 0) e
    order by e.directory, e.name, e.version
"""
"""All rows of each name that ever led to one of the inodes."""

# By name

_LINKS = """
    select e.version, e.inode from unnest($2::bigint[]) wanted,
         lateral (select * from pgfs_data.entry_version
                  where workspace = $1 and directory = wanted and inode is not null {} offset 0) e
"""
LINKS_IN_DIRECTORIES = _LINKS.format("")
"""Each version at which an inode got a name in one of the directories $2."""
LINKS_WITH_NAME = _LINKS.format("and name = $3")
NAME_WAS_USED = "select from pgfs_data.entry_version where workspace = $1 and directory = any($2) and name = $3 limit 1"
ENTRY_ROWS_BY_NAME = """
    select directory, name, version, inode from pgfs_data.entry_version
    where workspace = $1 and (name = $2 or position($3 in name) = 1 or (directory, name) = ($4, $5)) order by 1, 2, 3
"""
"""The rows of name $2 and of names that start with $3, in any directory, and of name $5 in directory $4."""

# By chunk

UNPACKED_CHUNKS_OF_LARGE_FILES = """
    select named.hash, c.length
    from (select distinct inode, generation from pgfs_data.inode_version where workspace = $1 and size >= $2) f,
         lateral (select block, version, slices || ''::bytea as packed from pgfs_data.block_version
                  where workspace = $1 and inode = f.inode and generation = f.generation offset 0) b,
         generate_series(0, octet_length(packed) - 48, 48) at,
         substring(packed from at + 17 for 32) named(hash),
         lateral (select coalesce(length, octet_length(data)) as length from pgfs_data.chunk
                  where workspace = $1 and hash = named.hash and pack is null offset 0) c
    order by f.inode, f.generation, b.block, b.version, at
"""
"""In the order of their content, for files that ever had at least $2 bytes."""
FILES_USING_CHUNKS = f"""
    with used as materialized (
        select b.inode, b.generation, b.block, array_agg(distinct s.chunk) as chunks
        from pgfs_data.block_version b, pgfs_data.slices(b.slices) s
        where b.workspace = $1 and s.chunk in (select unnest($2::bytea[])) group by 1, 2, 3
    ), heads as materialized (
        select pgfs_data.view_of($1, head) as view from pgfs_data.branch where workspace = $1 and deleted_at is null
    )
    select u.inode, u.chunks,
           array(select path from heads h, pgfs_data.inode_at($1, u.inode, h.view) a,
                                  pgfs_data.paths_at($1, u.inode, h.view) path
                 where a.generation = u.generation and exists (
                     select from pgfs_data.visible_slices($1, u.inode, u.generation, u.block, h.view) s
                     where s.chunk = any (u.chunks))),
           {operations.last_path("u.inode")}
    from used u
"""
"""For each block that uses any of the chunks $2: its inode, those chunks, its present paths, and its last path."""
DATABASE_INODES = """
    with recursive down(inode, depth, database) as (
        select inode, 0, null::bytea from pgfs_data.entry_version where workspace = $1 and directory = $2 and name = $3
        union
        select e.inode, least(depth + 1, 2), case when depth = 1 then e.name else database end
        from down join pgfs_data.entry_version e on e.workspace = $1 and e.directory = down.inode
        where depth > 0 or e.name = $4
    )
    select inode, database from down where depth = 2 and inode is not null
"""
"""Each inode that was ever in a database's directory, with its name. $2 is the root, $3 and $4 the way from there."""
