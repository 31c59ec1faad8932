"""What libpq takes from outside a connection string: PG* variables, and a service file."""

import os

from pgfs.errors import UsageError

FILES = ("passfile", "sslcert", "sslkey", "sslrootcert", "sslcrl")
SYSTEM_ROOTS = "system"
_VARIABLES = {
    "host": "PGHOST", "hostaddr": "PGHOSTADDR", "port": "PGPORT", "dbname": "PGDATABASE", "user": "PGUSER",
    "passfile": "PGPASSFILE", "service": "PGSERVICE", "application_name": "PGAPPNAME",
    "connect_timeout": "PGCONNECT_TIMEOUT", "target_session_attrs": "PGTARGETSESSIONATTRS", "sslmode": "PGSSLMODE",
    "sslcert": "PGSSLCERT", "sslkey": "PGSSLKEY", "sslrootcert": "PGSSLROOTCERT", "sslcrl": "PGSSLCRL",
    "sslnegotiation": "PGSSLNEGOTIATION", "ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION",
    "ssl_max_protocol_version": "PGSSLMAXPROTOCOLVERSION", "krbsrvname": "PGKRBSRVNAME",
}  # fmt: skip


def pinned(given: dict[str, str]) -> dict[str, str]:
    """Settings that mean the same in a daemon or after a reboot, with another directory and environment."""
    inherited = {key: os.environ[name] for key, name in _VARIABLES.items() if os.environ.get(name)}
    if "service" in inherited | given and os.environ.get("PGSERVICEFILE"):
        inherited["servicefile"] = os.environ["PGSERVICEFILE"]
    service = of_service(inherited | given)
    settings = {key: value for key, value in inherited.items() if key not in service} | given
    for key in (*FILES, "servicefile"):
        path = (service | settings).get(key, "/")
        if not os.path.isabs(path) and (key, path) != ("sslrootcert", SYSTEM_ROOTS):
            try:
                settings[key] = os.path.join(os.getcwd(), path)
            except OSError:
                raise UsageError(f"The DSN's {key} is relative to a directory that is gone.", "give it whole") from None
    return settings


def of_service(settings: dict[str, str]) -> dict[str, str]:
    if not (name := settings.get("service")):
        return {}
    path = settings.get("servicefile") or os.path.expanduser("~/.pg_service.conf")
    hint = "define it there, or set PGSERVICEFILE to the file that does"
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            lines = [line.strip() for line in file]
    except OSError as error:
        raise UsageError(f'Cannot read service "{name}" from {path}: {error.strerror}.', hint) from None
    if f"[{name}]" not in lines:
        raise UsageError(f'{path} has no service named "{name}".', hint)
    found: dict[str, str] = {}
    for line in lines[lines.index(f"[{name}]") + 1 :]:
        if line.startswith("["):
            break
        key, _, value = line.partition("=")
        if value.strip() and not key.startswith("#"):
            found.setdefault(key.strip(), value.strip())
    return found
