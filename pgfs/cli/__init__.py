"""The command line.

main.py is the entry point. It passes a command to the command server, or else to program.py, which both use to run it.
group.py lists the commands, and commands/ has one file for each. A command only parses its arguments, calls the service
layer in pgfs/api, and prints the result. Commands must start fast, so each imports the service layer inside its
function.
"""

COMPLETING = "_PGFS_COMPLETE"
"""Set when a shell asks for completions."""

STARTUP_VARIABLES = (
    "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYTHONWARNINGS", "LD_LIBRARY_PATH",
    "OPENSSL_CONF",
)  # fmt: skip
"""These take effect only as a process starts, so a command and its server must agree on them."""
OWN_PROCESS = b"own process"
"""A worker's answer in place of an exit status, if it has done nothing and leaves the command to the client."""
ENDED = b"pgfs: The process that ran the command was killed.\nhint: pgfs log shows whether the command was done\n"
