-- Finds the lock files of a tree, which a rollback or a fork must not bring back.

create index entry_version_of_locks on pgfs_data.entry_version (workspace, directory, name) where name like '%.lock';

-- The files of a tree whose names end in .lock. It takes two look-ups for each such name that was ever used.
create function pgfs_data.lock_files(ws integer, view int8multirange) returns table (path bytea, inode bigint)
language sql stable as $$
    with recursive used(directory, name) as (
        select 0::bigint, ''::bytea
        union all
        select next.* from used, lateral (
            select e.directory, e.name from pgfs_data.entry_version e
            where e.workspace = ws and e.name like '%.lock' and (e.directory, e.name) > (used.directory, used.name)
            order by e.directory, e.name limit 1) next
    )
    select p, e.inode
    from used, lateral (select inode from pgfs_data.entry_at(ws, used.directory, used.name, view)
                        where inode is not null offset 0) e,
         pgfs_data.paths_at(ws, e.inode, view) p
$$;
