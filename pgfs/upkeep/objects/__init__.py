"""Moves and deletes a workspace's content in object storage.

An object is deleted only after the database says that no chunk uses it, and only if this database wrote or claimed it.
"""
