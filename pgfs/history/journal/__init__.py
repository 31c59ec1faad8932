"""Records that are not part of any tree: steps, their effects, policies, decisions, reviews and drills.

Each module stores and reads one kind, except rights.py, which refuses what the policy forbids an agent. These records
are not versioned, so a rollback never removes one.
"""
