"""A provider's PostgreSQL: TLS, password files, a pooler, a role with unhelpful defaults, and idle timeouts."""

import asyncio
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pgfs
from pgfs.errors import PgfsError
from pgfs.model.dsn import Dsn
from pgfs.store.pg.database import Database
from tests.support import clusters
from tests.support.fleets import Fleet
from tests.support.harness import wait_until
from tests.support.proxy import Proxy

_UNHELPFUL = {
    "synchronous_commit": "local", "statement_timeout": "1s", "lock_timeout": "100ms", "idle_session_timeout": "1s",
    "idle_in_transaction_session_timeout": "500ms",
}  # fmt: skip
_LEFT_IN_SESSION = """
    select name from pg_settings where source = 'session'
      and name not in ('application_name', 'client_encoding', 'TimeZone', 'DateStyle')  -- PgBouncer's own
      and name not in ('transaction_isolation', 'transaction_read_only')  -- each transaction starts with new ones
    union all select name from pg_prepared_statements
    union all select mode from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()
"""


def password_file(path, host, port, user="app"):
    escaped = clusters.PASSWORD.replace("\\", "\\\\").replace(":", "\\:")
    path.write_text(f"# comment\nshort:line\n{host}:1:*:*:wrong\n{host}:{port}:shop:{user}:{escaped}\n")
    path.chmod(0o600)
    return path


def findings(machine, *arguments, **options):
    return {finding["name"]: finding for finding in machine.json(*arguments, "doctor", **options)}


def test_a_mount_goes_through_pgbouncer_with_tls_and_a_password_file(machines, site):
    site.certify()
    pooler, here = site.pooler(site.primary(), size=1), machines.scratch
    (here / "ca.crt").write_text(site.authority)
    (here / "other.crt").write_text(clusters.certificates("localhost")[0])
    password_file(here / "passwords", "localhost", pooler.port)
    machine, dsn = machines(), pooler.dsn(host="localhost", password=None, sslrootcert="ca.crt")
    given = {"cwd": here, "env": {"PGFS_DSN": dsn, "PGSSLMODE": "verify-full", "PGPASSFILE": "passwords"}}

    mount = machine.mount(**given)
    mount.sh("echo one >a; head -c 3M /dev/urandom >big; pgfs savepoint s; echo two >a; rm big; pgfs rollback s")
    content = (mount / "big").read_bytes()
    machine.run("unmount", "--all")
    machine.run("mount", "--all")  # in another directory, and without the variables
    assert (mount / "big").read_bytes() == content
    assert (mount / ".pgfs/savepoints/s/a").read_text() == "one\n"
    assert mount.json("sql", "select count(*) as n from pgfs.tree('work')") == [{"n": 2}]
    assert mount.json("check")["ok"]
    assert machines(dsn=pooler.dsn()).psql(_LEFT_IN_SESSION) == ""

    seen = findings(machine, **given)
    assert "host name verified" in seen["TLS"]["detail"]
    assert seen["pooler"]["ok"]
    wrong_authority = machine.refused("--dsn", f"{dsn} sslrootcert=other.crt", "workspaces", **given)
    assert "certificate is refused" in wrong_authority
    assert "set sslrootcert" in wrong_authority
    assert "not valid for '127.0.0.1'" in machine.refused("--dsn", f"{dsn} host=127.0.0.1", "workspaces", **given)


def test_mistakes_in_tls_and_passwords_are_named(machines, site):
    site.certify()
    server, machine, here = site.primary(), machines(), machines.scratch
    (here / "ca.crt").write_text(site.authority)
    (here / "junk.crt").write_text("no certificate")
    password_file(here / "open", "localhost", server.port).chmod(0o644)
    password_file(here / "other", "localhost", server.port, user="nobody")
    password_file(here / "passwords", "localhost", server.port)
    good = server.dsn(host="localhost", password=None, sslmode="verify-full", passfile="passwords")
    for mistake, words in (
        ("", "set sslrootcert"),
        ("sslrootcert=absent.crt", f"{here}/absent.crt cannot be read"),
        ("sslrootcert=junk.crt", "TLS failed"),
        ("sslrootcert=system", "certificate is refused"),
        ("sslrootcert=system sslmode=require", "needs sslmode=verify-full"),
        ("sslrootcert=ca.crt host=127.0.0.1", "by a name that its certificate has"),
        ("sslrootcert=ca.crt passfile=open", "chmod 600"),
        ("sslrootcert=ca.crt passfile=absent", "No such file"),
        ("sslrootcert=ca.crt passfile=other", f"the line for localhost:{server.port}"),
        ("sslmode=disable", "no encryption"),
        ("sslmode=strict", "not one of"),
        ("service=absent", "absent"),
    ):
        said = machine.refused("--dsn", f"{good} {mistake}", "workspaces", cwd=here, status=None, env={"HOME": here})
        assert words in said
        assert "s3cret" not in said
    trusted = {"SSL_CERT_FILE": here / "ca.crt"}
    assert machine.json("--dsn", f"{good} sslrootcert=system", "workspaces", cwd=here, env=trusted) == []
    assert "certificate is not verified" in findings(machine, "--dsn", server.dsn())["TLS"]["detail"]


def test_a_service_file_and_a_changed_password_reach_the_daemon(machines, site):
    server, machine, here = site.primary(), machines(), machines.scratch
    password_file(here / "passwords", "127.0.0.1", server.port)
    settings = server.dsn(password=None, passfile="passwords").replace(" ", "\n")
    (here / "services").write_text(f"[other]\nport=1\n[shop]\n{settings}\n")
    mount = machine.mount("work", "--dsn", "service=shop", cwd=here, env={"PGSERVICEFILE": "services", "PGPORT": "1"})
    machine.run("unmount", "--all")
    machine.run("mount", "--all")
    assert "42" in mount.run("sql", input="select 6 * 7").stdout

    (here / "passwords").write_text("*:*:*:*:rotated\n")
    server.sql("alter role app password 'rotated'")
    server.sql("select pg_terminate_backend(pid) from pg_stat_activity where usename = 'app'")
    mount.sh("echo one >a; sync a")
    assert mount.run("cat", "now", "a").stdout == "one\n"


def test_every_kind_of_command_works_through_a_small_pool_and_leaves_nothing_in_it(machines, site):
    server = site.primary()
    server.sql("alter role app set default_transaction_isolation = serializable")
    machine = machines(dsn=site.pooler(server, size=2).dsn())
    mount, here = machine.mount(), machines.scratch
    mount.sh(f"""
        echo one >a; echo hunter2hunter2 >secret; head -c 5M /dev/urandom >big; pgfs savepoint s
        pgfs fork side --mount {here}/side; echo side >{here}/side/b; pgfs merge side; pgfs unmount {here}/side
        pgfs run -- sh -c 'echo two >a'; pgfs steps; pgfs blame a; pgfs undo; pgfs redo; pgfs restore s a
        pgfs log; pgfs diff s; pgfs ls s; pgfs grep side; pgfs du; pgfs hash; pgfs status; pgfs branches
        pgfs export now {here}/out.tar; pgfs import {here}/out.tar copy
        pgfs backup {here}/backup; pgfs backup restore {here}/backup --as restored
        pgfs purge secret --yes; pgfs delete branch side --yes; rm big; pgfs gc --keep 0s
    """)
    assert sorted(os.listdir(mount)) == ["a", "b", "copy"]
    assert machine.run("-w", "restored", "cat", "now", "secret").stdout == "hunter2hunter2\n"

    token = machines(dsn=mount.json("token", "create", "--write")["dsn"])
    mount.unmount()
    theirs = token.mount("theirs", "-w", "work")
    theirs.sh("echo theirs >c; sync c")
    theirs.unmount()
    machine.run("-w", "work", "token", "revoke", "write-1")
    token.refused("workspaces", status=None)
    assert machine.run("-w", "work", "cat", "now", "c").stdout == "theirs\n"
    mount.check()
    machine.sql("select set_config('work_mem', '7MB', false)")
    with ThreadPoolExecutor(2) as pool:
        left = pool.map(machine.psql, [f"select pg_sleep(1)::text union all {_LEFT_IN_SESSION}"] * 2)
        assert list(left) == ["", ""]


def test_busy_mounts_share_two_sessions(machines, site):
    dsn = site.pooler(site.primary(), size=2).dsn()
    mounts = [machines(dsn=dsn).mount(f"work{number}") for number in range(4)]
    script = """
        for n in $(seq 40); do echo $n >$n; sync $n; done; head -c 8M /dev/urandom >big; pgfs savepoint s
        rm ./*; pgfs rollback s; flock .. pgfs gc --keep 0s >/dev/null; cat ./* | sha256sum
    """
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda mount: mount.sh(script).splitlines()[-1], mounts))
    for mount, before in zip(mounts, sums, strict=True):
        mount.remount()
        assert mount.sh("cat ./* | sha256sum").strip() == before
        mount.check()


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_roles_defaults_neither_weaken_nor_end_any_kind_of_statement(site, is_pooled):
    server = site.primary()
    server.sql(*(f"alter role app set {name} = '{value}'" for name, value in _UNHELPFUL.items()))
    server.sql("create table seen (value text)", "alter table seen owner to app")
    dsn = Dsn.parse((site.pooler(server) if is_pooled else server).dsn())
    note = "insert into seen select current_setting('synchronous_commit') from pg_sleep({})"

    async def work():
        database = Database(dsn)
        for _ in range(2):  # a statement that is known takes another way
            await database.fetch(note.format("$1"), 1.2)
        with pytest.raises(PgfsError):
            await database.fetch(note.format("$1"), "not a number")
        async with database.connection() as connection:
            assert connection.is_pooled == is_pooled
            await connection.execute(note.format(1.2))
            await connection.executemany(note.format("$1"), [(0,), (1.2,)])
            async with connection.transaction(isolation="repeatable_read"):
                await asyncio.sleep(1)
                await connection.execute(note.format(1.2))
        async with database.transaction() as connection:
            await connection.execute(note.format("$1"), 1.2)
        for pause in (0.95, 1, 1.05, 1.5):
            await asyncio.sleep(pause)
            await database.fetch(note.format("$1"), 0)
        await database.close()

    asyncio.run(work())
    assert server.sql("select value, count(*) from seen group by 1") == "on|11"


def test_a_proxy_that_drops_idle_connections_fails_no_request(machines, own_machine):
    own_machine.mount().sh("mkdir d; echo one >d/a")
    own_machine.unmount_all()
    with Proxy(own_machine.home) as network, pgfs.open(name="work", dsn=network.dsn) as workspace:
        network.idle_seconds = 6
        mount = machines(dsn=network.dsn, PGFS_STALL_SECONDS="15").mount("remote", "-w", "work", "--at", "now")
        workspace.savepoint("before")
        time.sleep(8)
        assert (mount / "d/a").read_text() == "one\n"
        workspace.savepoint("after")
        assert network.swallowed >= 2
        assert [savepoint.name for savepoint in workspace.savepoints()] == ["before", "after"]
        mount.unmount()


def test_an_idle_mount_closes_connections_that_it_does_not_use(machines, site):
    server = site.primary()
    mount = machines(dsn=server.dsn()).mount()
    mount.sh("for n in $(seq 30); do mkdir $n; echo $n >$n/f; done; pgfs savepoint s")
    mount.remount()
    mount.sh("ls -d */f .pgfs/savepoints/s/*/f | xargs -P8 -n1 cat")

    def connections():
        return int(server.sql("select count(*) from pg_stat_activity where usename = 'app'"))

    assert connections() > 2
    wait_until(lambda: time.sleep(1) or connections() <= 2, 90)
    assert (mount / ".pgfs/at/now/7/f").read_text() == "7\n"


def test_several_hosts_lead_to_the_primary(machines, site):
    primary, machine = site.primary(), machines()
    standby, dead = site.standby(primary), clusters.free_port()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        silent = listener.getsockname()[1]
        # Trying them in turn would outlast the command's time.
        ports = (silent, dead, site.pooler(standby).port, standby.port, primary.port)
        dsn = clusters.dsn(*ports, connect_timeout=600)
        mount = machine.mount("work", "--dsn", dsn)
        mount.sh("echo one >a; sync a; pgfs savepoint")
        assert findings(machine, "--dsn", dsn)["server"]["detail"].startswith(
            f"127.0.0.1:{primary.port} is the primary"
        )
        for wanted in ("standby", "prefer-standby", "read-only"):
            seen = findings(machine, "--dsn", f"{dsn} target_session_attrs={wanted}")
            assert "is a standby" in seen["server"]["detail"]
        preferring = clusters.dsn(silent, primary.port, connect_timeout=600, target_session_attrs="prefer-standby")
        assert "is the primary" in findings(machine, "--dsn", preferring)["server"]["detail"]
        mount.unmount()

        said = machine.refused("--dsn", clusters.dsn(silent, dead, standby.port, connect_timeout=1), "workspaces")
        for reason in (
            f"{silent}: it did not answer",
            f"{dead}: connection refused",
            f"{standby.port}: it is a standby",
        ):
            assert reason in said
    asked = machine.run("--dsn", clusters.dsn(standby.port, primary.port), "sql", input="select inet_server_port()")
    assert str(primary.port) in asked.stdout


def test_mounts_share_a_branch_through_two_sessions(machines, site):
    fleet = Fleet(machines, machines(dsn=site.pooler(site.primary(), size=2).dsn()))
    fleet.a.sh("mkdir todo a b; touch todo/{1..30}; pgfs savepoint s")
    script = "for n in {{1..30}}; do if mv todo/$n {0}/ 2>/dev/null; then echo $n >>claimed; fi; done; sync claimed"
    fleet.b.sh("touch claimed")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda mount: mount.sh(script.format(mount.path.name)), (fleet.a, fleet.b)))
    assert sorted(map(int, fleet.run("cat", "now", "claimed").stdout.split())) == list(range(1, 31))
    fleet.run("rollback", "s")
    fleet.await_contents(dict.fromkeys(("todo", "a", "b")) | {f"todo/{n}": b"" for n in range(1, 31)})
    fleet.a.check()


def test_a_server_that_refuses_lz4_stores_with_its_own_compression(machines, site):
    """Both builds have lz4, so a trigger gives the error of one that has not."""
    server = site.primary()
    server.sql(
        """
        create function lack_lz4() returns event_trigger language plpgsql as $$ begin
            if exists (select from pg_attribute where attcompression = 'l') then
                raise feature_not_supported using message = 'compression method lz4 not supported';
            end if;
        end $$
        """,
        "create event trigger lack_lz4 on ddl_command_end execute function lack_lz4()",
    )
    mount = machines(dsn=server.dsn()).mount()
    (mount / "a").write_text(text := "a line that repeats\n" * 3000)
    assert mount.sql("select text from pgfs.file_history") == [{"text": text}]
    assert server.sql("select distinct pg_column_compression(data) from pgfs_data.chunk") == "pglz"
    mount.check()
