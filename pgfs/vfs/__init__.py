"""The filesystem itself: POSIX semantics on a tree in memory. It needs no kernel.

A request is a plain function that never awaits, so nothing can come between its checks and its effects (gate.py). Each
change is one Operation, which MountState.record() appends to the spool before it applies it to the caches. The caches
never drop a change that is not committed, so a cache miss can always be read from the database.

A *swap* replaces the tree under a running mount, after a rollback, an edit or another mount's writes (swap.py).
"""
