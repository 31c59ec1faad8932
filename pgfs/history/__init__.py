"""Refs, savepoints, rollback, the log and diffs."""
