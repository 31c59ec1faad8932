"""The directory .pgfs, through which programs that only use files can read the past and ask for commands.

It has caches and inode numbers of its own, so reading the past never disturbs the present. `requests` answers for the
past trees, and `generated` for the rest. Nothing here changes the tree: `control_files` has the ordinary commands run.
"""
