"""Three-way merges of trees. docs/guides/forks.md gives the rules. Undo, redo, replay and revert use this code too.

*Ours* is the branch's present tree, *theirs* the tree that is merged into it, and the *base* their common ancestor. An
*item* is one file or directory, followed through all three. tree_merge.py runs the stages:

1. Find the base (merge_base.py).
2. Load the subtrees that may differ (trees/changed_subtrees.py), but not `.git` or ignored paths (gitignore.py). If
   theirs has changed little, and ours has kept the names there, only those parts are loaded. So are the files to
   which a merge is limited, if no side has moved them.
3. Match each side's paths with the base's, which finds renames (matching.py), and build the items (items.py). A file
   that only theirs has changed, in place, gets no item: stage 6 copies it as a restore would.
4. Decide each item's content and attributes (file_merge.py). It uses drivers.py, text_merge.py and json_merge.py.
   Each `.git` is merged by its parts (repositories.py).
5. Decide each item's directory and name (placement.py).
6. Add the operations to the draft (applier.py).

Stage 6 runs only if there is no conflict. It is the only stage that adds operations, so a conflict changes no file.
"""
