"""A mount's care of storage space: scheduled gc, the workspace's quota, and the local disk.

All of it runs in the background. Slow work, such as gc, gets a process of its own.
"""
