"""One file for each command. To add one, also list it in cli/group.py, and run scripts/reference.py.

A command's docstring is its help: a one-line summary, any paragraphs, and then its examples.
"""
