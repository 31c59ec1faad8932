"""Savepoints, rollbacks, forks and deletion. None of these copies any file content.

Keep this file empty of code: commands import it, and must start fast.
"""
