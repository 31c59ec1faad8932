"""Changes the tree under a mount that programs are using: by a rollback, an edit, or another mount's commit.

Such a change is called a swap. Once it is done, no program may see the old tree through the kernel's caches, and file
watchers get the events of the change. docs/internals/architecture.md gives the order of the steps.
"""
