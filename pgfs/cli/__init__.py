"""The command line: one file for each command, which parses, calls and prints."""

COMPLETING = "_PGFS_COMPLETE"
"""Set when a shell asks for completions."""
