"""Chooses among a DSN's hosts. asyncpg would try them in turn, and a silent one would use up all the time."""

import asyncio
from collections.abc import Mapping

from pgfs.errors import UnavailableError
from pgfs.model.dsn import Dsn
from pgfs.store import connecting
from pgfs.store.connecting import Unreachable
from pgfs.store.sessions import Connection

_HEAD_START_SECONDS = 0.25
_PATIENCE_SECONDS = 2
_LOOKING_SECONDS = 2


class Hosts:
    def __init__(self, dsn: Dsn, settings: Mapping[str, str]) -> None:
        self._dsn = dsn
        self._settings = settings
        self._hosts = dsn.hosts()
        """The latest that worked comes first."""
        self._wanted = self._hosts[0].settings.get("target_session_attrs")
        self._has_met_primary = self._has_met_standby = False

    @property
    def may_fail_over(self) -> bool:
        return len(self._hosts) > 1 and self._has_met_primary and self._wanted in (None, "primary", "read-write")

    async def connect(self) -> Connection:
        # A deposed primary may still answer as one, and must not win because its successor is a little slow.
        connection = await self._race(self._hosts, _PATIENCE_SECONDS if self.may_fail_over else _HEAD_START_SECONDS)
        self._hosts.sort(key=lambda host: host is not connection.host)
        self._has_met_standby |= connection.is_standby
        self._has_met_primary |= not connection.is_standby
        return connection

    async def until_replaced(self, busy: Connection) -> None:
        """Returns when another server has become the primary. A frozen or cut-off one never says so itself."""
        while True:
            try:
                other = await self._race(sorted(self._hosts, key=lambda host: host is not busy.host), _PATIENCE_SECONDS)
            except UnavailableError:
                pass
            else:
                is_read_only = other.is_read_only  # a closed connection no longer tells
                other.terminate()
                is_same = other.host is busy.host or (other.is_pooled and other.server_started == busy.server_started)
                if not (is_same or is_read_only):
                    self._hosts.sort(key=lambda host: host is not other.host)
                    return
            await asyncio.sleep(_LOOKING_SECONDS)

    async def _race(self, hosts: list[Dsn], head_start: float) -> Connection:
        """Each host is tried when the one before has failed, or has had its head start."""
        loop, waiting = asyncio.get_running_loop(), list(hosts)
        attempts: dict[asyncio.Task[Connection], Dsn] = {}
        failures: dict[Dsn, tuple[str, str]] = {}
        spare: list[Connection] = []
        chosen, deadline = None, None
        try:
            while waiting or attempts:
                if waiting:
                    host = waiting.pop(0)
                    attempts[loop.create_task(connecting.connect(host, self._settings))] = host
                timeout = head_start if waiting else deadline and max(deadline - loop.time(), 0)
                done, _ = await asyncio.wait(attempts, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                if not (done or waiting):
                    failures |= dict.fromkeys(attempts.values(), ("it did not answer in time", ""))
                    break
                for attempt in done:
                    host = attempts.pop(attempt)
                    try:
                        connection = attempt.result()
                    except Unreachable as error:
                        failures[host] = error.args
                        continue
                    spare.append(connection)
                    if self._suits(connection):
                        return (chosen := connection)
                    failures[host] = self._objection(connection)
                    if self._will_do_alone():
                        deadline = deadline or loop.time() + _PATIENCE_SECONDS
            if spare and (self._will_do_alone() or (len(spare) == len(hosts) and self._may_be_replicas())):
                return (chosen := spare[0])
            raise self._failure([(host, *failures[host]) for host in hosts])
        finally:
            for attempt in attempts:
                attempt.cancel()
                attempt.add_done_callback(_discard)
            for connection in spare:
                if connection is not chosen:
                    connection.terminate()

    def _suits(self, connection: Connection) -> bool:
        match self._wanted:
            case "any":
                return True
            case "standby" | "prefer-standby":
                return connection.is_standby
            case "read-only":
                return connection.is_read_only
            case "primary":
                return not connection.is_standby
            case "read-write":
                return not connection.is_read_only
        return not (connection.is_read_only if len(self._hosts) > 1 else connection.is_standby)

    def _may_be_replicas(self) -> bool:
        """To whoever has used the primary, a standby that lags would look like history that is missing."""
        return self._wanted is None and not self._has_met_primary

    def _will_do_alone(self) -> bool:
        """Whether a host that does not suit is taken although another has not answered."""
        return self._wanted == "prefer-standby" or (self._has_met_standby and self._may_be_replicas())

    def _objection(self, connection: Connection) -> tuple[str, str]:
        reason = "a standby" if connection.is_standby else "read-only" if connection.is_read_only else "the primary"
        if self._wanted:
            return f"it is {reason}", f"the DSN has target_session_attrs={self._wanted}"
        return f"it is {reason}", "wait for a primary; to read from a standby, add target_session_attrs=prefer-standby"

    def _failure(self, failures: list[tuple[Dsn, str, str]]) -> UnavailableError:
        if len(failures) == 1:
            return UnavailableError(f"Cannot connect to {self._dsn}: {failures[0][1]}.", failures[0][2])
        reasons = "; ".join(f"{host.place}: {reason}" for host, reason, _ in failures)
        hints = "; ".join(dict.fromkeys(hint for _, _, hint in failures if hint))
        return UnavailableError(f"Cannot connect to any host of {self._dsn}: {reasons}.", hints)


def _discard(attempt: asyncio.Task[Connection]) -> None:
    if not attempt.cancelled() and not attempt.exception():
        attempt.result().terminate()
