"""Keeps a mount alive when its daemon crashes or is upgraded.

A mount lasts while some process has its connection to the kernel open. So the daemon gives the holder process a copy of
each descriptor that must outlast it, and the holder starts the next daemon with them. No acknowledged operation may be
lost or applied twice. docs/internals/architecture.md gives the order of a takeover.
"""
