"""What pgfs doctor finds out about a server. Looking changes nothing."""

import socket
import ssl

from pgfs.model.checks import Finding
from pgfs.store.pg import migrations
from pgfs.store.pg.database import Database, Row


async def surroundings(database: Database) -> list[Finding]:
    async with database.connection() as connection:
        row = await connection.fetchrow(
            """
            select current_setting('synchronous_standby_names') as awaited,
                   (select count(*) from pg_stat_replication) as standbys,
                   pg_last_xact_replay_timestamp() as replayed,
                   (select 'lz4' = any (enumvals) from pg_settings where name = 'default_toast_compression') as has_lz4
            """
        )
        assert row
        role = "a standby" if connection.is_standby else "read-only" if connection.is_read_only else "the primary"
        detail = f"{connection.host.place} is {role}, PostgreSQL {connection.get_server_version().major}"
        findings = [Finding("server", True, detail + ("" if row["has_lz4"] else ", without lz4"))]
        if connection.extra("socket").family != socket.AF_UNIX:
            findings.append(_tls(connection.extra("ssl_object")))
        if connection.is_pooled:
            findings.append(Finding("pooler", True, "in use, so each transaction brings its own settings"))
        return [*findings, _replication(row, connection.is_standby)]


async def schema(database: Database) -> Finding:
    dsn, pending = database.dsn, await migrations.pending(database)
    row = await database.row(
        "select has_database_privilege(current_database(), 'create'), current_setting('fsync')::boolean"
    )
    assert row
    if pending and not row[0]:
        hint = "have the database's owner run GRANT CREATE ON DATABASE for this role"
        return Finding("database", False, f"This role may not create pgfs's schemas in {dsn}.", hint)
    if not row[1]:
        return Finding(
            "database", False, "The server has fsync off, so a power cut can lose anything.", "set fsync = on"
        )
    return Finding("database", True, f"{dsn}, {f'{len(pending)} migrations to apply' if pending else 'up to date'}")


def _tls(link: ssl.SSLObject | None) -> Finding:
    if link and link.context.check_hostname:
        return Finding("TLS", True, f"{link.version()}, certificate and host name verified", optional=True)
    if link is None:
        lack = "The connection is not encrypted."
    elif link.context.verify_mode == ssl.CERT_NONE:
        lack = f"{link.version()}, but the certificate is not verified."
    else:
        lack = f"{link.version()}, but the host name is not verified."
    return Finding("TLS", False, lack, "give sslmode=verify-full and sslrootcert in the DSN", optional=True)


def _replication(row: Row, is_standby: bool) -> Finding:
    if is_standby:
        replayed = f"its last commit is from {row['replayed']:%F %T} UTC" if row["replayed"] else "no commit yet"
        return Finding("replication", True, f"for reading only; {replayed}")
    if row["awaited"] and not row["standbys"]:
        cause = f"Commits wait for a synchronous standby ({row['awaited']}), and none is connected."
        return Finding("replication", False, cause, "start it, or clear synchronous_standby_names")
    if row["awaited"]:
        return Finding("replication", True, f"synchronous: fsync waits for {row['awaited']}")
    cause = "Asynchronous, so a failover can lose what was fsynced." if row["standbys"] else "No standby is connected."
    return Finding("replication", False, cause, "see docs/operating/postgresql.md", optional=True)
