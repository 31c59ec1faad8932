"""Writes a whole workspace, with its history, to a backup, and restores it. docs/internals/storage.md has the format.

A backup is a header, pages of table rows, and a trailer (`records`), each in a frame with a checksum (`frames`).
`dumper` reads the rows from one snapshot, and `loader` inserts them in one transaction. An *increment* is a backup that
has only the history which was added since an earlier backup.

A backup never contains a damaged chunk: its trailer lists that chunk instead. A backup that is being read is untrusted
input, so its sizes are limited, and its table and column names are checked before they are used in SQL.
"""
