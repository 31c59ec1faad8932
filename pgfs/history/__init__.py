"""Reads history and appends to it: refs, savepoints, rollback, edits, the log, the journal, diffs and searches."""
