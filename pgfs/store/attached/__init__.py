"""Reaches the databases that users attach: their URLs, a cheap test for changes, dumps and restores.

Only restores.py writes to such a database. No password goes into a message, a file or a command line.
"""
