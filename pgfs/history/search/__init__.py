"""Read-only searches of history.

- log: log_selection.py finds the versions, and log.py turns them into entries. deleted_files.py is `log --deleted`.
- grep: file_versions.py lists the versions of files, chunk_layouts.py finds their chunks, and grep.py searches those.
- blame.py finds who wrote each line, and bisection.py the versions for `pgfs bisect` to test.

History can be far larger than memory, so log and grep yield their results a page at a time.
"""
