"""Changes to a branch's tree that a command makes: edits and rollbacks.

An edit is first built in memory as a Draft (draft.py), and api/edits/atomic_edit.py then commits all of it or none. So
a dry run or a conflict changes no file.

- restore.py and undo.py fill a draft, as do the packages merge and revert. file_copier.py copies files into one,
  and file_calls.py makes a program's writes and renames in one.
- actions.py finds what an undo reverses, and work_choice.py describes whose work is meant.
- affected_files.py and log_files.py deal with files that programs have open.
- draft_patches.py shows a draft, and previews.py checks that a preview is still current.
- rollback_sequence.py runs a rollback, from the parts in rollback.py. A rollback starts a new segment instead.
"""
