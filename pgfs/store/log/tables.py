"""The tables of pgfs_data, for code that treats several of them alike."""

TABLES = (
    "seal", "thinned", "pin", "chunk", "block_version", "checkpoint", "tally", "entry_version", "inode_version",
    "operation", "batch", "review", "effect", "decision", "supervisor", "policy", "step_read", "step", "savepoint",
    "segment", "branch", "drill", "clock_change", "misdated_hour",
)  # fmt: skip
"""The tables from which erasing a workspace deletes rows, each before the tables that it refers to.

Tokens and members are deleted with the workspace's own row. Its bucket and packs stay until the objects are deleted.
"""
LARGE_TABLES = ("chunk", "block_version", "entry_version", "inode_version", "operation")
KEYS = {
    "operation": ("version",),
    "inode_version": ("inode", "version"),
    "entry_version": ("directory", "name", "version"),
    "block_version": ("inode", "generation", "block", "version"),
}
"""The history tables in the order of a batch's digest, each with its primary key after `workspace`."""
