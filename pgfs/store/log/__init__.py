"""The log: how operations get from a writer's spool into the database, and how they are read, verified and changed.

A branch has one writer at a time, the holder of its lease. The database always holds a prefix of that writer's
operations, each exactly once. Committed rows change only through `row_rewriter`, together with a new seal. No Python
code outside this package names the table of operations.
"""
