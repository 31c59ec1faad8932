"""The limits on what a command may store: the workspace's quota, and the free space of the private server's disk.

A mount enforces these limits itself. Commands that store content without a mount must call this code.
"""
