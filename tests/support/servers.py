"""A server as somebody else would run it: on TCP, with passwords, and no superuser for pgfs."""

import os
import pwd
import signal
import socket
import subprocess

from pgfs.store.private_server import binaries
from tests.support.harness import wait_until

PASSWORD = "s3cret/p@ss word"


class ForeignServer:
    """Borrows a private server's cluster, and starts it with other settings."""

    def __init__(self, machine):
        statements = [f"create role {role} login password '{PASSWORD}'" for role in ("tenant", "guest")]
        statements += ["create database shop owner tenant"]
        statements += ["create database latin owner tenant template template0 encoding 'LATIN1'"]
        dsn = machine.run("server", "dsn").stdout.strip()
        machine.execute(["psql", "-Xq", "-v", "ON_ERROR_STOP=1", dsn, *(f"--command={text}" for text in statements)])
        machine.run("server", "stop")
        self.cluster = machine.scratch / "foreign"
        (machine.home / "server/cluster").rename(self.cluster)
        (self.cluster / "data/pg_hba.conf").write_text("host all all 127.0.0.1/32 scram-sha-256\n")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.start()

    def start(self):
        owner = pwd.getpwuid(self.cluster.stat().st_uid)
        account = {"user": owner.pw_uid, "group": owner.pw_gid} if os.geteuid() == 0 else {}
        program = binaries.find(int((self.cluster / "data/PG_VERSION").read_text()))[0] / "postgres"
        command = [program, "-D", self.cluster / "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.process = subprocess.Popen(command, cwd="/", stderr=subprocess.DEVNULL, **account)
        pid_file = self.cluster / "data/postmaster.pid"
        wait_until(lambda: pid_file.exists() and "ready" in pid_file.read_text())

    def uri(self, user="tenant", password="s3cret%2Fp%40ss%20word", database="shop"):
        return f"postgresql://{user}:{password}@127.0.0.1:{self.port}/{database}"

    def pairs(self):
        return f"host=127.0.0.1 port = {self.port} user=tenant password='{PASSWORD}' dbname=shop connect_timeout=5"

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(60)
