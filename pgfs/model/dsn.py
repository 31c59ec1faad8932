"""Parses connection strings in libpq's two forms, with what PG* variables and a service file add to them.

str() of a Dsn never shows a password. Only reveal() and for_driver() include one.
"""

import os
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlencode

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
SECRETS = frozenset({"password", "sslpassword"})
_FOR_DRIVER = SECRETS | {
    "host", "port", "dbname", "user", "options", "krbsrvname", "gsslib", "sslmode", "sslcert", "sslkey",
    "sslrootcert", "sslcrl", "sslnegotiation", "ssl_min_protocol_version", "ssl_max_protocol_version",
}  # fmt: skip
_NUMBERS = (
    "connect_timeout", "keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout",
)  # fmt: skip
_USED = _FOR_DRIVER | {
    *_NUMBERS, "hostaddr", "passfile", "service", "servicefile", "application_name", "target_session_attrs",
}  # fmt: skip
# Valid in libpq and passed on to psql, but without effect on pgfs's own connections.
_PASSED_ON = frozenset({
    "client_encoding", "fallback_application_name", "channel_binding", "gssencmode", "sslsni",
    "sslcompression", "load_balance_hosts",
})  # fmt: skip
KNOWN = _USED | _PASSED_ON
_CHOICES = {
    "target_session_attrs": ("any", "read-write", "read-only", "primary", "standby", "prefer-standby"),
    "sslmode": ("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
}

_URI = re.compile(r"postgres(?:ql)?://(?:([^/?]*)@)?([^/?]*)(?:/([^?@]*))?(?:\?(.*))?", re.DOTALL)
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]*))(?::(\d*))?")
_PAIR = re.compile(r"\s*(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|(?!')((?:[^\s\\]|\\.)*))\s*", re.DOTALL)


class Dsn:
    def __init__(self, settings: dict[str, str], private: bool = False) -> None:
        self.settings = settings
        self.private = private
        """Whether this is the server that pgfs runs itself."""

    @classmethod
    def parse(cls, text: str, environment: Mapping[str, str] = os.environ) -> "Dsn":
        """Includes the settings from PG* variables, except the password."""
        text = text.strip()
        given = _parse_uri(text) if "://" in text.partition("=")[0] else _parse_pairs(text)
        settings = {key: value for key, value in given.items() if value}
        for key in settings.keys() - KNOWN:
            # An unquoted password with a space in it ends up here.
            raise _malformed("it has an unknown setting" + ("" if SECRETS & settings.keys() else f' "{key}"'))
        if any("://" in value for key, value in settings.items() if key not in SECRETS):
            raise _malformed("one of its settings is itself a URI")
        dsn = cls(_textual(pinned(_textual(settings), environment)))
        dsn.hosts()
        return dsn

    def hosts(self) -> list["Dsn"]:
        """One for each host, with the settings of its service."""
        settings = of_service(self.settings) | self.settings
        _require_valid(settings)
        lists = {key: settings.pop(key).split(",") for key in ("host", "hostaddr", "port") if key in settings}
        count = max(len(lists.get(key, [""])) for key in ("host", "hostaddr"))
        if len(lists.get("port", ())) == 1:
            lists["port"] *= count
        if any(len(values) != count for values in lists.values()):
            raise _malformed("its lists of hosts and ports differ in length")
        return [
            Dsn(settings | {key: values[n].strip() for key, values in lists.items() if values[n].strip()}, self.private)
            for n in range(count)
        ]

    @property
    def place(self) -> str:
        """HOST:PORT. Use it only on an item of hosts()."""
        host = self.settings.get("host") or self.settings.get("hostaddr", "localhost")
        return f"{host}:{self.settings.get('port', '5432')}"

    def reveal(self) -> str:
        """The DSN with its passwords. Pass it only through a pipe, a private socket or the environment."""
        return _uri(self.settings)

    def __str__(self) -> str:
        return _uri({key: value for key, value in self.settings.items() if key not in SECRETS})

    __repr__ = __str__

    def for_driver(self) -> str:
        """The settings that asyncpg understands, for an item of hosts(). It would send any others to the server."""
        settings = {"port": "5432"} | {key: value for key, value in self.settings.items() if key in _FOR_DRIVER}
        if host := self.settings.get("hostaddr") or settings.get("host"):
            settings["host"] = f"[{host}]" if ":" in host and host[0] != "/" else host
        return "postgresql://?" + urlencode(settings)


def pinned(given: dict[str, str], environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Adds the PG* variables and makes paths absolute, so that the settings mean the same in any other process."""
    inherited = {key: environment[name] for key, name in _VARIABLES.items() if environment.get(name)}
    if "service" in inherited | given and environment.get("PGSERVICEFILE"):
        inherited["servicefile"] = environment["PGSERVICEFILE"]
    service = of_service(inherited | given)
    settings = {key: value for key, value in inherited.items() if key not in service} | given
    for key in (*FILES, "servicefile"):
        path = (service | settings).get(key, "/")
        if not os.path.isabs(path) and (key, path) != ("sslrootcert", SYSTEM_ROOTS):
            try:
                settings[key] = os.path.join(os.getcwd(), path)
            except OSError:
                raise UsageError(
                    f"The DSN's {key} is relative to a directory that is gone.", "make it absolute"
                ) from None
    return settings


def of_service(settings: dict[str, str]) -> dict[str, str]:
    if not (name := settings.get("service")):
        return {}
    path = settings.get("servicefile") or os.path.expanduser("~/.pg_service.conf")
    hint = "define it there, or set PGSERVICEFILE to the file that does"
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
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


def _textual(settings: dict[str, str]) -> dict[str, str]:
    for key, value in settings.items():
        if re.search("[\0\ud800-\udfff]", value):
            raise _malformed(f"its {key} holds a NUL, or is not UTF-8")
    return settings


def _require_valid(settings: dict[str, str]) -> None:
    if not all(re.fullmatch(r"\d{0,5}", p) and int(p or 1) < 65536 for p in settings.get("port", "").split(",")):
        raise _malformed("its port is not a number below 65536")
    for key in _NUMBERS:
        if not re.fullmatch(r"\d{1,9}", settings.get(key, "0")):
            raise _malformed(f"its {key} is not a number")
    for key, choices in _CHOICES.items():
        if settings.get(key, choices[0]) not in choices:
            raise _malformed(f"its {key} is not one of {', '.join(choices)}")


def _uri(settings: dict[str, str]) -> str:
    rest = dict(settings)
    user = quote(rest.pop("user"), safe="") + "@" if "user" in rest else ""
    place = ""
    if re.fullmatch(r"[\w.-]+", rest.get("host", "")) and "," not in rest.get("port", ""):
        place = rest.pop("host") + (f":{rest.pop('port')}" if "port" in rest else "")
    database = quote(rest.pop("dbname", ""), safe="")
    query = "?" + urlencode(rest, quote_via=quote, safe="/,") if rest else ""
    return f"postgresql://{user}{place}/{database}{query}"


def _parse_uri(text: str) -> dict[str, str]:
    if not (match := _URI.fullmatch(text)):
        raise _malformed("it is not a postgresql:// URI, or a character in it needs percent-encoding")
    credentials, places, database, query = (part or "" for part in match.groups())
    user, _, password = credentials.partition(":")
    hosts, ports = [], []
    for place in places.split(","):
        if not (host := _HOST.fullmatch(place)):
            raise _malformed("its host or port is not valid")
        hosts.append(host[1] or host[2])
        ports.append(host[3] or "")
    settings = {"user": user, "password": password, "host": ",".join(hosts), "dbname": database}
    settings["port"] = ",".join(ports) if any(ports) else ""
    for pair in filter(None, query.split("&")):
        key, equals, value = pair.partition("=")
        if not equals:
            raise _malformed("a parameter has no value")
        settings[unquote(key)] = value
    return {key: unquote(value, errors="surrogateescape") for key, value in settings.items()}


def _parse_pairs(text: str) -> dict[str, str]:
    settings, position = {}, 0
    while position < len(text):
        if not (pair := _PAIR.match(text, position)):
            raise _malformed("it is neither a URI nor a list of key=value")
        settings[pair[1]] = re.sub(r"\\(.)", r"\1", pair[2] or pair[3] or "", flags=re.DOTALL)
        position = pair.end()
    return settings


def _malformed(reason: str) -> UsageError:
    return UsageError(
        f"The DSN cannot be read: {reason}.",
        "write it as postgresql://USER@HOST:5432/DATABASE or as 'host=HOST dbname=DATABASE user=USER'",
    )
