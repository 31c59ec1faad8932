"""Services that run a user's command on a branch: `pgfs run`, `bisect`, `review` and `drill`.

The last three run it on a scratch branch, so that the command cannot change the user's own branch.
"""
