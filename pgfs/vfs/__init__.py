"""POSIX semantics on a tree in memory. It needs no kernel."""
