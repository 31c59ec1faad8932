"""Reports on this machine and its mounts: `pgfs status`, `doctor`, `health` and `metrics`.

They must still answer when a daemon or the database does not, since that is when users need them.
"""
