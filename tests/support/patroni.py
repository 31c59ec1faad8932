"""Two PostgreSQL servers under Patroni and etcd, on loopback."""

import contextlib
import json
import os
import signal
import subprocess
import urllib.request

from tests.support import clusters, programs
from tests.support.harness import children, is_running, wait_until

ELECTION_SECONDS = 120
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Cluster:
    def __init__(self, site, is_synchronous):
        self.site, self.is_synchronous = site, is_synchronous
        self.etcd, peer = (f"127.0.0.1:{clusters.free_port()}" for _ in range(2))
        site.start(
            "etcd", programs.find("etcd"), "--data-dir=etcd", f"--initial-cluster=default=http://{peer}",
            f"--listen-client-urls=http://{self.etcd}", f"--advertise-client-urls=http://{self.etcd}",
            f"--listen-peer-urls=http://{peer}", f"--initial-advertise-peer-urls=http://{peer}",
        )  # fmt: skip
        wait_until(lambda: clusters.listens(int(self.etcd.rpartition(":")[2])))
        self.nodes = [Node(self, "east")]
        site.furnish(self.primary().port)
        self.nodes.append(Node(self, "west"))
        self.standby()

    def dsn(self):
        return clusters.dsn(*(node.port for node in self.nodes))

    def primary(self):
        return self._node_that_is("primary")

    def standby(self):
        """Once it could take over."""
        node = self._node_that_is("synchronous" if self.is_synchronous else "replica")
        wait_until(lambda: self.primary().sql("select true from pg_stat_replication where state = 'streaming'"))
        return node

    def switch_over(self):
        old, new = self.primary(), self.standby()
        old.ask("switchover", {"leader": old.name, "candidate": new.name}, ELECTION_SECONDS)
        wait_until(lambda: new.is_a("primary"), ELECTION_SECONDS)

    def _node_that_is(self, role):
        try:
            return wait_until(lambda: next((node for node in self.nodes if node.is_a(role)), None), ELECTION_SECONDS)
        except AssertionError:
            print(*(self.site.log(node.name) for node in self.nodes), sep="\n")
            raise


class Node:
    def __init__(self, cluster, name):
        self.site, self.name, self.port = cluster.site, name, clusters.free_port()
        self._api, self._frozen = f"127.0.0.1:{clusters.free_port()}", []
        login = {"username": "postgres", "password": clusters.PASSWORD}
        policy = {"ttl": 10, "loop_wait": 1, "retry_timeout": 4, "maximum_lag_on_failover": 1 << 40}
        policy |= dict.fromkeys(("synchronous_mode", "synchronous_mode_strict"), cluster.is_synchronous)
        settings = {
            "scope": "pgfs",
            "name": name,
            "etcd3": {"host": cluster.etcd},
            "restapi": {"listen": self._api, "connect_address": self._api},
            "watchdog": {"mode": "off"},
            "bootstrap": {
                "dcs": policy | {"postgresql": {"use_pg_rewind": True}},
                "initdb": ["no-sync", "data-checksums", {"encoding": "UTF8"}, {"locale": "C"}],
            },
            "postgresql": {
                "listen": f"127.0.0.1:{self.port}",
                "connect_address": f"127.0.0.1:{self.port}",
                "data_dir": str(self.site.directory / name),
                "bin_dir": str(self.site.programs),
                "pgpass": str(self.site.directory / f"{name}.pgpass"),
                "authentication": {"superuser": login, "replication": login | {"username": "replicator"}},
                "basebackup": {"checkpoint": "fast"},
                "pg_hba": [f"host {what} all 127.0.0.1/32 scram-sha-256" for what in ("all", "replication")],
                "parameters": {
                    "unix_socket_directories": str(self.site.directory),
                    "shared_buffers": "32MB",
                    "dynamic_shared_memory_type": "mmap",
                },
            },
        }
        self._file = self.site.write(f"{name}.yml", json.dumps(settings))
        self.start()

    def start(self):
        self._process = self.site.start(self.name, programs.find("patroni"), self._file, stopper=signal.SIGTERM)
        self.site.callback(self.kill)

    def sql(self, *statements, **options):
        return self.site.sql(self.port, *statements, **options)

    def ask(self, path, order=None, seconds=2, method=None):
        request = urllib.request.Request(
            f"http://{self._api}/{path}", order and json.dumps(order).encode(), method=method
        )
        _DIRECT.open(request, timeout=seconds).close()

    def is_a(self, role):
        try:
            if self._frozen:
                return False
            self.ask(role)
        except OSError:
            return False
        return True

    def freeze(self):
        """Its connections stay open, and nothing answers on them."""
        self._frozen = self._frozen or list(self._stopped())

    def stop_sending(self):
        """Its standby gets nothing more. Call kill() next."""
        os.kill(int(self.sql("select pid from pg_stat_replication")), signal.SIGSTOP)

    def thaw(self):
        """Patroni starts anew. If it went on in the middle of a cycle, it could take the leader's key back."""
        self._process.kill()
        self._process.wait(60)
        self._frozen.remove(self._process.pid)
        self._signal(signal.SIGCONT)
        self.start()

    def kill(self):
        self.freeze()
        pids = self._signal(signal.SIGKILL)
        self._process.wait(60)
        wait_until(lambda: not any(map(is_running, pids)))
        with contextlib.suppress(FileNotFoundError):
            pid_file = self.site.directory / self.name / "postmaster.pid"
            segment = pid_file.read_text().splitlines()[6].split()[1]  # of shared memory, which outlives a kill
            pid_file.unlink()
            subprocess.run(["ipcrm", "-m", segment], capture_output=True)

    def _stopped(self):
        """Patroni does not keep PostgreSQL as its child."""
        waiting = [self._process.pid] * (self._process.poll() is None)
        with contextlib.suppress(FileNotFoundError):
            waiting.append(abs(int((self.site.directory / self.name / "postmaster.pid").read_text().split()[0])))
        for pid in waiting:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
                waiting += children(pid)
                yield pid

    def _signal(self, number):
        pids, self._frozen = self._frozen, []
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        return pids
