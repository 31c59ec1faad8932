"""Moves a mount's acknowledged operations from its spool into the database.

The committer is a process of its own, so that hashing and compressing never compete with requests. An operation stays
in the spool until its commit is certain, so either process may die without losing it.
"""
