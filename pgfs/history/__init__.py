"""Reads a branch's history and appends to it. Only pgfs.upkeep removes or rewrites history.

- trees/ reads and compares trees, and search/ answers log, blame, grep and bisect.
- edits/ has the draft of an edit, and rollback, restore and undo. merge/ and revert/ fill a draft too.
- git/ merges and reverts git repositories by their parts.
- builds/ chooses the modification times of the files that a rollback or an edit changes.
- timeline/ summarises a branch as pages of events.
- journal/ stores steps, policies, decisions and other records that are not part of a tree.
- The modules here handle refs, savepoints, branches, `pgfs check` and disk usage.

A `View` is a set of versions, as ranges. The view of a version holds the versions that make up its tree; see
docs/internals/storage.md. In the SQL here, $1 is nearly always the workspace.

Keep this file and those of the subpackages empty of code: commands must start fast.
"""
