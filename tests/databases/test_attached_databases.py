"""A database on another server, with a password and a role that is no superuser."""

import itertools
import re
import shutil
from urllib.parse import quote

import pytest

from tests.support import clusters
from tests.support.agent import Agent

SCHEMA = """
    create extension citext;
    create type state as enum ('new', 'paid');
    create table item (id serial primary key, name citext unique);
    create table sale (item integer references item on delete cascade, state state, day date) partition by range (day);
    create table "sale 2026" partition of sale for values from ('2026-01-01') to ('2027-01-01');
    create index on sale (item);
    create view sold as select name from item join sale on item = id;
    create table bulk as select n, md5(n::text) from generate_series(1, 20000) n;
    insert into item (name) values ('apple'), ('pear');
    insert into sale values (1, 'paid', '2026-05-05');
    select lo_from_bytea(4242, 'large');
"""
PASSWORD = quote(clusters.PASSWORD, safe="")
_numbers = itertools.count()


@pytest.fixture(scope="module")
def provider():
    with clusters.Site("/tmp") as site:
        site.callback(shutil.rmtree, site.directory)
        started = site.primary(autovacuum="off", fsync="off", log_statement="all", log_line_prefix="%a ")
        started.sql("create role clerk")
        yield started


class Remote:
    """A database of its own on the server, which the mount's .env names."""

    def __init__(self, server, mount):
        self.server, self.mount, self.name = server, mount, f"shop{next(_numbers)}"
        server.sql(f"create database {self.name} owner app")
        self.url = f"postgresql://app:{PASSWORD}@127.0.0.1:{server.port}/{self.name}"
        self.sql(SCHEMA)
        self.write_env(f"{self.url}?schema=public")

    def write_env(self, url):
        (self.mount / ".env").write_text(f'# the shop\r\nexport DATABASE_URL="{url}"\r\n')

    def sql(self, statements):
        return self.server.sql("set role app", statements, database=self.name)

    def psql(self, statements):
        """A shell command."""
        return f"psql -XAtq '{self.url}' -c \"{statements}\""

    def items(self):
        return self.sql("select string_agg(name, ' ' order by name) from item")

    def dumps(self):
        """How often the server has been dumped."""
        return self.server.log().count("COPY public.bulk (n, md5) TO stdout")

    def items_at(self, ref):
        """As the snapshot's file has them."""
        at = self.mount / ".pgfs/at" / ref / ".pgfs-layer/db/shop/snapshot"
        script = self.mount.machine.execute(["pg_restore", "-at", "item", "-f-", at]).stdout
        return " ".join(sorted(re.findall(r"^\d+\t(\w+)$", script, re.MULTILINE)))

    def set_policy(self, text):
        (path := self.mount.machine.scratch / "policy.toml").write_text(text)
        self.mount.run("policy", "set", path)


@pytest.fixture
def remote(provider, mount):
    remote = Remote(provider, mount)
    mount.run("db", "attach", "shop", "--url-from", "DATABASE_URL")
    return remote


def test_a_savepoint_takes_a_snapshot_only_of_what_has_changed(remote, mount):
    first, dumps = mount.json("savepoint"), remote.dumps()
    assert (mount.json("savepoint")["version"], remote.dumps()) == (first["version"], dumps)

    remote.sql("update item set name = name where id = 1")
    assert (mount.json("savepoint")["version"], remote.dumps()) == (first["version"], dumps + 1)

    remote.sql("select nextval('item_id_seq')")  # which takes no transaction id
    assert mount.json("savepoint")["version"] != first["version"]

    chunks = (
        "select count(*) from pgfs_data.chunk c join pgfs_data.workspace w on w.id = c.workspace"
        f" where w.name = '{mount.workspace}'"
    )
    before = int(mount.machine.psql(chunks))
    remote.sql("create table added (); insert into item (name) values ('fig')")
    mount.unmount()
    mount.machine.run("-w", mount.workspace, "savepoint", "unmounted")
    mount.mount()
    assert (remote.items_at(first["name"]), remote.items_at("unmounted")) == ("apple pear", "apple fig pear")
    assert int(mount.machine.psql(chunks)) - before <= 4  # the contents, the manifest, and two small tables

    statements = re.findall(r"^pgfs LOG:  [^:]*: \s*(\w+)", remote.server.log(), re.MULTILINE)
    assert {word.lower() for word in statements} <= {"select", "set", "begin", "lock", "prepare", "execute", "with",
                                                     "copy", "declare", "fetch", "show", "close"}  # fmt: skip
    stored = b"".join(path.read_bytes() for path in (mount / ".pgfs-layer").rglob("*") if path.is_file())
    stored += b"".join(path.read_bytes() for path in (mount.machine.home / "attached").glob("*.json"))
    assert b"s3cret" not in stored + mount.log_text().encode()


def test_an_agents_tasks_and_clients_get_snapshots_though_it_cannot_read_the_url(remote, mount, request):
    remote.set_policy('unreadable = [".env"]')
    mount.run("hooks", "install", "claude", "--project")
    request.addfinalizer((agent := Agent(mount, "claude")).close)
    remote.sql("insert into item (name) values ('fig')")
    agent.event("UserPromptSubmit", prompt="go")
    assert agent.shell("cat .env")[0] == 1
    remote.sql("insert into item (name) values ('kiwi')")
    dumps = remote.dumps()
    assert (agent.shell("echo 1 > file"), remote.dumps()) == ((0, ""), dumps)
    assert agent.shell(remote.psql("insert into item (name) values ('lime')")) == (0, "")
    agent.event("Stop")

    saved = mount.json("savepoints")[-1]["name"]
    assert [remote.items_at(ref) for ref in ("step:1^", "step:3^", saved)] == [
        "apple fig pear", "apple fig kiwi pear", "apple fig kiwi lime pear"
    ]  # fmt: skip
    assert "s3cret" not in mount.run("steps", "--json").stdout
    assert agent.told == []

    remote.server.sql("create table secret ()", database=remote.name)
    assert agent.shell(remote.psql("select 1")) == (0, "1\n")
    assert "shop got no snapshot. pg_dump failed: permission denied for table secret" in agent.told[0][1]
    assert "permission denied" in mount.json("db", "list")[0]["failure"]
    remote.set_policy("fail_closed = true")
    assert "permission denied for table secret" in agent.shell(remote.psql("select 1"))
    assert agent.shell("true") == (0, "")
    assert "got no snapshot" in mount.run("run", "--", "true").stderr  # a person goes on

    remote.server.sql(f"drop database {remote.name}")  # the connection that pgfs keeps must not prevent that


def test_what_cannot_be_protected_is_refused(provider, mount):
    remote = Remote(provider, mount)
    assert "--max-size" in mount.refused("db", "attach", "shop", "--max-size", "1MiB", status=3)
    assert "neither in the environment" in mount.refused("db", "attach", "shop", "--url-from", "NONE", status=2)
    assert "s3cret" not in mount.refused("db", "attach", "shop", "--url-from", remote.url, status=2)
    wrong = {"DATABASE_URL": remote.url.replace("s3cret", "s3cret-wrong")}
    refusal = mount.refused("db", "attach", "shop", env=wrong)
    assert "authentication failed" in refusal
    assert "s3cret" not in refusal
    remote.sql("alter table item enable row level security, force row level security")
    assert "BYPASSRLS" in mount.refused("db", "attach", "shop")
    remote.sql("alter table item no force row level security")
    remote.set_policy('unreadable = [".env"]')
    mount.refused("db", "attach", "shop", env={"PGFS_ACTOR": "agent"}, status=3)
    assert mount.json("db", "list") == []


def test_a_fork_takes_a_copy_with_the_variable(remote, mount):
    assert "DATABASE_URL" in mount.refused("db", "url", "shop", status=2)
    assert (
        mount.run("run", "--", "printenv", "DATABASE_URL", env={"DATABASE_URL": remote.url}).stdout == remote.url + "\n"
    )
    assert "--from" in mount.run("fork", "try").stderr
    remote.sql("insert into item (name) values ('fig')")
    mount.machine.run("-w", f"{mount.workspace}/try", "db", "create", "own", "--from", "shop")
    script = 'psql -XAtq "${DATABASE_URL:?}" -c "delete from item where id = 1" -c "select name from item order by 1"'
    done = mount.run("run", "--branch", "try", "--", "sh", "-c", script, env={"DATABASE_URL": remote.url})
    assert (done.stdout, done.stderr, remote.items()) == ("fig\npear\n", "", "apple fig pear")
    mount.machine.run("-w", f"{mount.workspace}/try", "stop", "--all", status=None)
