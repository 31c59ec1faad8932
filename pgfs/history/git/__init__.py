"""Understands git repositories, for merges, reverts, undos, rollbacks and forks. It never runs git.

A *git directory* is a `.git`, or inside one the directory of a submodule or of a linked worktree.

- git_files.py loads a `.git` of some tree, reads its parts, and writes the result into a draft.
- repository_merge.py merges three of those by their parts. A revert applies it backwards, once for each stretch of the
  work. ref_merge.py has the rules for refs, and advice.py words what the user may want to do next.
- objects.py adds the objects that a result needs, and tells whether one commit descends from another.
- locks.py finds the lock files that must not come back.
- worktrees.py and forked_worktrees.py keep a linked worktree within its own tree.
"""
