"""Reaches the databases that users attach: their URLs, a cheap test for changes, dumps and restores.

Of these, only restores.py writes to one. No password goes into a message, a file or a command line.
"""
