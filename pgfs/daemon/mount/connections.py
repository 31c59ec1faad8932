"""A daemon's connections to the database."""

from pgfs.daemon.server_access import Server
from pgfs.store.pg.database import Database
from pgfs.store.pg.trio_bridge import Bridge

_STATEMENT_SECONDS, _LEASE_QUERY_SECONDS = 120, 3
_PAST_CONNECTIONS = 2
_FIRST_CONNECTIONS = 2


class Connections:
    """Each pool connects when it is first used, or after open_ahead()."""

    def __init__(self, server: Server) -> None:
        self.bridge = Bridge()
        self.main = Database(server.dsn(), _STATEMENT_SECONDS, plans_once=True)
        self.past = Database(server.dsn(), _STATEMENT_SECONDS, _PAST_CONNECTIONS, plans_once=True)
        self.lease = Database(server.dsn(), _LEASE_QUERY_SECONDS, size=1, plans_once=True)
        """Only for the lease, so that a long query or a dead connection elsewhere cannot cost the lease."""
        self.main.key = self.past.key = server.key
        self.past.ciphers = self.main.ciphers

    def open_ahead(self) -> None:
        """Starts to open those that a new writable mount needs, and does not wait."""
        for database in (self.lease, *[self.main] * _FIRST_CONNECTIONS):
            self.bridge.start(database.connect_ahead())
