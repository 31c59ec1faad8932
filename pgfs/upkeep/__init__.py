"""Removes history: gc, which thins it by the retention rules, and purge.

Nothing else changes committed history. Both leave every tree that they keep readable, and record each change in a seal.
"""
