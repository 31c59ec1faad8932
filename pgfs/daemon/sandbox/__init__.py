"""The daemon's side of a mount's sandbox. pgfs/sandbox has the keeper process, which holds the namespaces.

A branch has one `Sandbox`, and at most one `SandboxInstance` at a time, which all its sandboxed commands share. Each
command and its descendants are a `Job`. A sandboxed process must never see the database's credentials or PGFS_HOME.
docs/guides/sandbox.md describes the feature.
"""
