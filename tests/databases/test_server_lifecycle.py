"""A development database's server through kills, outages and other mounts."""

import os
import signal
import subprocess
from pathlib import Path

from pgfs import processes
from tests.support.development import Shop, psql
from tests.support.harness import is_running, serving, wait_until

SOUND = "create extension if not exists amcheck; select bt_index_check('item_pkey', true)"


def _server(mount):
    (found,) = mount.json("ps")
    return found["pid"]


def _proxies(mount):
    key = Path(mount.json("status")["mounts"][0]["log"]).parent.name
    return [pid for pid in processes.pids() if processes.arguments(pid)[3:5] == ["pgfs.jobs.database_proxy", key]]


def _segments(creator):
    return [line for line in Path("/proc/sysvipc/shm").read_text().splitlines() if line.split()[4] == str(creator)]


def _sleeper(shop, seconds=300):
    """A client in the middle of a query, and the pid of its backend."""
    client = subprocess.Popen([*psql(f"select pg_sleep({seconds})"), shop.url], stderr=subprocess.PIPE, text=True)
    return client, int(wait_until(lambda: shop.sql("select pid from pg_stat_activity where wait_event = 'PgSleep'")))


def test_whatever_is_killed_comes_back_and_leaves_nothing(shop, mount, machine):
    client, _ = _sleeper(shop)
    client.send_signal(signal.SIGINT)
    assert "canceling statement due to user request" in client.communicate(timeout=60)[1]

    (proxy,) = _proxies(mount)
    os.kill(proxy, signal.SIGKILL)
    wait_until(lambda: not is_running(proxy))
    assert shop.items() == "apple"

    client, backend = _sleeper(shop)
    server = _server(mount)
    assert _segments(server)
    os.kill(backend, signal.SIGSTOP)  # as one that is too busy to notice
    os.kill(server, signal.SIGKILL)
    client.communicate(timeout=60)
    shop.sql("insert into item values ('pear')")
    assert (is_running(backend), _segments(server)) == (False, [])

    left = [_server(mount), *_proxies(mount)]
    pids = [mount.pid, *serving(lambda path: path == mount.path)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in set(pids):
            os.kill(pid, number)
    wait_until(lambda: not any(map(is_running, left)) and not _segments(left[0]))
    mount.mount()
    assert shop.items() == "apple pear"

    assert "Would stop the server of database shop" in mount.run("rollback", "first", "--dry-run").stderr
    assert "Stopped the server of database shop" in mount.run("rollback", "first").stderr
    assert (mount.json("status")["servers"], shop.items(), mount.json("status")["servers"]) == ([], "apple", ["shop"])
    assert "Stopped database shop" in mount.run("stop", "--all").stdout
    assert shop.items() == "apple"


def test_mounts_of_one_branch_never_run_two_servers(shop, mount, machine, machines):
    twin = machine.mount("a twin", "-w", mount.workspace)
    assert Shop(twin).url == shop.url
    shop.sql("insert into item values ('pear')")
    twin.run("rollback", "first")
    assert shop.items() == "apple"
    mount.unmount()
    assert Shop(twin).items() == "apple"
    mount.mount()
    twin.unmount()
    wait_until(lambda: machine.execute([*psql("select 1"), shop.url], status=None).returncode == 0)

    dsn = machine.dsn or machine.run("server", "dsn").stdout.strip()
    elsewhere = machines(dsn=dsn).mount("elsewhere", "-w", mount.workspace)
    server = _server(mount)
    other = Shop(elsewhere)
    other.sql("insert into item values ('plum')")
    wait_until(lambda: not is_running(server))
    server = _server(elsewhere)
    shop.sql("insert into item values ('quince')")
    wait_until(lambda: not is_running(server))
    assert shop.items() == "apple plum quince"

    # One transaction after another, so that the server is writing when the other machine rolls back.
    loop = "do $$ begin loop insert into item values (gen_random_uuid()); commit; end loop; end $$"
    client = subprocess.Popen([*psql(loop), shop.url], stderr=subprocess.DEVNULL)
    wait_until(lambda: int(shop.sql("select count(*) from item")) > 10)
    elsewhere.run("rollback", "first")
    client.wait(60)
    shop.sql(SOUND)
    assert shop.items() == "apple"
    elsewhere.unmount()


def test_a_private_mount_gives_way(shop, mount, machine):
    def mounts(name):
        return [each["path"] for each in machine.json("-w", f"{mount.workspace}/{name}", "status")["mounts"]]

    def url(name):
        return machine.run("-w", f"{mount.workspace}/{name}", "db", "url", "shop").stdout.strip()

    mount.run("fork", "try")
    server = shop.step("select split_part(pg_read_file('postmaster.pid'), E'\\n', 1)", "--branch", "try")
    assert (mounts("try"), is_running(int(server))) == ([], False)
    shop.sql("insert into item values ('pear')", first := url("try"))
    fork = machine.mount("fork", "-w", f"{mount.workspace}/try")
    assert (mounts("try"), shop.items(first)) == ([str(fork.path)], "apple pear")
    fork.unmount()
    url("try")
    machine.run("-w", f"{mount.workspace}/try", "stop", "--all")
    assert mounts("try") == []
    sockets = Path(url("try").partition("host=")[2]).resolve()
    mount.run("delete", "branch", "try", "--yes")
    assert not sockets.exists()


def test_an_odd_home_an_outage_and_a_reboot(machines, stopped_home):
    machine = machines(machines.scratch / ("a home, with & " + "long" * 20))
    machine.execute(["cp", "-a", stopped_home, machine.home])
    mount = machine.mount()
    mount.run("db", "create", "shop")
    shop = Shop(mount)
    shop.sql("create table item (name text primary key); insert into item values ('apple')")
    assert shop.step("select count(*) from item", "--sandbox") == "1"
    assert [each["ok"] for each in machine.json("doctor", status=None) if each["name"] == "db"] == [True]

    machine.run("server", "stop", "--force")
    client = subprocess.Popen([*psql("insert into item values ('pear')"), shop.url])
    wait_until(lambda: client.poll() is not None or machine.json("-C", mount.path, "status")["problem"])
    machine.run("server", "start")
    assert client.wait(60) == 0
    mount.run("fork", "try")
    machine.run("-w", f"{mount.workspace}/try", "db", "url", "shop")
    machine.run("unmount", "--all")
    machine.run("server", "stop")
    Path(shop.url.partition("host=")[2]).unlink()  # a reboot empties /tmp
    machine.run("mount", "--all")
    assert shop.items() == "apple pear"
