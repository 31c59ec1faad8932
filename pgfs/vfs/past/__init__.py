"""The directory .pgfs, which shows the tree at any ref to programs that only read files.

It is read-only, and has caches and inode numbers of its own, so reading the past never disturbs the present.
"""
