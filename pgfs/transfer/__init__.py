"""Moves trees in and out in bulk: directories and tar streams."""
