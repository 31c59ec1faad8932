"""Takes back chosen work, such as a step or an actor's changes, and keeps all other work.

A *lineage* is one file or directory, followed through renames and through saves that give it a new inode. A *link* is
one of its names. A *run* is a series of changes to one lineage that are either all chosen or all someone else's.
tree_revert.py runs the stages:

1. Find the chosen operations (chosen_work.py).
2. Read the log from the first of them on, and build the lineages and their runs (file_lineage.py). A database and its
   side files form one lineage (databases.py).
3. Take the work back inside each .git directory, by the repository's parts (repositories.py).
4. Take back each chosen run, latest first, as a three-way merge of that one file (outcomes.py). file_states.py loads
   the file as it was before and after the run.
5. Check that the results form a valid tree (layout.py), and draft it with merge/applier.py.

So the cost grows with the number of files and runs, not with how finely the writers' operations were interleaved. A
replay stops before drafting, and uses the reverted tree as the base of a merge.
"""
