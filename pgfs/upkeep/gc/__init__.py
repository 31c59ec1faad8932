"""Garbage collection: thins old history by the workspace's retention rules.

`planner` chooses the versions to keep, and commits the others as thinned. Only then does `collector` remove the rows
and chunks that no kept tree needs. Each transaction leaves the kept trees unchanged, so a run can stop at any point.
"""
