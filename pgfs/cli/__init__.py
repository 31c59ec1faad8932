"""The command line.

main.py is the entry point, group.py lists the commands, and commands/ has one file for each. A command only parses its
arguments, calls the service layer in pgfs/api, and prints the result. Commands must start fast, so each imports the
service layer inside its function.
"""

COMPLETING = "_PGFS_COMPLETE"
"""Set when a shell asks for completions."""
