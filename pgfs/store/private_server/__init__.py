"""The private server: the PostgreSQL server that pgfs runs in PGFS_HOME when it is given no DSN.

Any pgfs process may start it, and several may try at once. It listens only on a Unix socket. Its data may be the user's
only copy, so a complete data directory must exist at every moment of an upgrade, and the server must be able to start
again after its disk has filled up.
"""
