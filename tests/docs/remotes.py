"""Servers on loopback that stand for those that a page names. Each gives text to replace, and variables."""

import contextlib
import tempfile
from pathlib import Path

from tests.support import clusters
from tests.support.seaweed import KEY, SECRET, Seaweed

_PASSWORD = "s3cret"


def _primary(site, **settings):
    server = site.primary(**settings)
    server.sql(
        f"alter role app password '{_PASSWORD}'",
        f"create role me login createrole password '{_PASSWORD}' in role app",
        "create database pgfs owner app",
    )
    return server


def _variables(server):
    return {"PGPORT": str(server.port), "PGUSER": "app", "PGPASSWORD": _PASSWORD}


@contextlib.contextmanager
def database(scratch):
    with clusters.Site(scratch) as site:
        server = _primary(site)
        dsn = f"postgresql://app@127.0.0.1:{server.port}/pgfs"
        yield {"db.example.com": "127.0.0.1", "5432": str(server.port)}, _variables(server) | {"REMOTE": dsn}


@contextlib.contextmanager
def provider(scratch):
    """It takes only TLS, and the page must give the password."""
    with clusters.Site(scratch) as site:
        site.certify()
        port, authority = str(_primary(site).port), scratch / "provider.crt"
        authority.write_bytes(site.authority.encode())
        names = {"5432": port, "db.example.com": "localhost", "/etc/ssl/provider.crt": str(authority)}
        yield names | {"SECRET": _PASSWORD}, {"PGPORT": port}


@contextlib.contextmanager
def standby(scratch):
    """A synchronous one, which also serves as the replica."""
    with clusters.Site(scratch) as site:
        east = _primary(site, synchronous_commit="remote_apply")
        west = site.standby(east, "west")
        east.sql("alter system set synchronous_standby_names = west", "select pg_reload_conf()")
        names = {
            "east.example.com,west.example.com": f"127.0.0.1,127.0.0.1 port={east.port},{west.port}",
            "replica.example.com": f"127.0.0.1 port={west.port}",
        }
        yield names, _variables(east)


@contextlib.contextmanager
def bucket(scratch):
    with contextlib.closing(Seaweed(Path(tempfile.mkdtemp(dir=scratch)))) as store:
        names = {"https://s3.example.com": store.endpoint, "s3://bucket": "s3://shared"}
        yield names | {"KEY_ID=…": f"KEY_ID={KEY}", "ACCESS_KEY=…": f"ACCESS_KEY={SECRET}"}, {"no_proxy": "127.0.0.1"}
