"""Copies whole trees into and out of the database, for `init`, `eject`, `import`, `export` and backups.

In: `directory_reader` or `tar.tar_reader` lists a source as `SourceItem`s, `ingest` stores their content, and `overlay`
drafts the edit that puts them into the tree. Out: `stored_tree` reads a tree, and `directory_writer` or
`tar.tar_writer` writes it. `verify` compares a stored tree with a directory. The commands themselves are in `pgfs.api`.

The files being copied may be the user's only copy. So the code here overwrites none of the user's files on disk, and
follows no symlink below the top directory. Whatever a destination cannot hold is reported through a `Tally`.

Paths are bytes, relative to the top of the transfer: `b""` is the top itself, and `b"/src/main.c"` a file below it.
"""
