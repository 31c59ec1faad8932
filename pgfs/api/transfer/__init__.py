"""Moves whole trees into and out of pgfs: init, eject, import, export and backups.

These functions decide the order of the work and undo it after a failure. pgfs.transfer reads and writes the formats.
"""
