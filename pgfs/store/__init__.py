"""Everything that pgfs stores, in PostgreSQL, in object storage and in the local spool.

Only this package knows how the history tables are laid out and indexed. Layers above it read the log through the
`pgfs_data.log_*` functions, and trees through `Trees`.
"""
