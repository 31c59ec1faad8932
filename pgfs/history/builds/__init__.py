"""Chooses the modification times of the files that a rollback or an edit changes, so that the next build is right.

Build tools compare times. So a *source* whose content changes must get the present time, and a build *output* must keep
its old one. docs/guides/rollback.md gives the rules. The stages are:

1. Find the files that change: rollback_times.py for a rollback, edit_times.py for an edit. Both use moved_sources.py to
   look below directories that are moved or brought back.
2. Sort them into sources and outputs (outputs.py, with recipes.py for make and ninja).
3. Collect the new times, and read the clock just before the commit (new_times.py).

A rollback must work when content is encrypted, thinned or damaged, so an unreadable file is never an error here.
"""
