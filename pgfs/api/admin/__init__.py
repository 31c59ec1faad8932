"""Upkeep of a workspace or a server: gc, purge, disk usage, object storage, tokens and the private server.

A service here that erases history or changes a setting first calls policy_checks.require().
"""
