"""Edits: merge, restore, undo, redo, revert and replay, and a program's own writes (tree_editor.py).

Every edit goes through atomic_edit.apply(), which drafts it in memory and commits all of it or none, whether or not the
branch is mounted.
"""
