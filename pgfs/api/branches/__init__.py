"""Savepoints, rollbacks, forks and deletion. None of these copies any file content.

Keep this file empty of code: `pgfs savepoint` and `pgfs rollback` import it, and must start fast.
"""
