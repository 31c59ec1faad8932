"""The connection to PostgreSQL: hosts, failover, poolers, migrations and roles.

Whatever goes wrong here reaches the caller as a PgfsError. UnavailableError means that trying again may help, and that
a commit under way may or may not have happened, so the work that is retried must be idempotent.
"""
