"""Servers as a provider runs them, all on loopback: TLS, passwords, standbys, and PgBouncer."""

import contextlib
import datetime
import os
import pwd
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from pgfs.store.private_server import binaries
from tests.support import programs
from tests.support.harness import wait_until

PASSWORD = r"s3cret:with\escapes"
"""Of both `postgres` and `app`, which owns the database `shop` and is no superuser."""
ACCOUNT = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def dsn(*ports, user="app", host="127.0.0.1", password=PASSWORD, **more):
    settings = {"host": ",".join([host] * len(ports)), "port": ",".join(map(str, ports)), "user": user}
    settings |= {"dbname": "shop"} | ({"password": password.replace("\\", "\\\\")} if password else {})
    return " ".join(f"{key}={value}" for key, value in (settings | more).items())


class Site(contextlib.ExitStack):
    """Stops what it has started."""

    def __init__(self, scratch, programs=None):
        super().__init__()
        self.programs = programs or binaries.find()[0]
        self.directory = self.own(Path(tempfile.mkdtemp(dir=scratch, prefix="site-")))
        self.directory.chmod(0o755)
        self.environment = {"PATH": os.environ["PATH"], "PGPASSWORD": PASSWORD, "LC_ALL": "C.UTF-8"}
        self.authority = None

    def own(self, path):
        os.chown(path, ACCOUNT.pw_uid, ACCOUNT.pw_gid)
        return path

    def write(self, name, text):
        (path := self.directory / name).write_text(text)
        path.chmod(0o600)
        return self.own(path)

    def start(self, name, *command, stopper=signal.SIGKILL):
        """It also ends with this process, however that ends."""
        account = [f"--reuid={ACCOUNT.pw_uid}", f"--regid={ACCOUNT.pw_gid}", "--clear-groups"] * (os.geteuid() == 0)
        with (self.directory / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                ["setpriv", *account, f"--pdeathsig={stopper.name}", *map(str, command)],
                cwd=self.directory, env=self.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            )  # fmt: skip
        self.callback(process.wait, 60)
        self.callback(process.send_signal, stopper)
        return process

    def run(self, program, *arguments):
        assert self.start(program, self.programs / program, *arguments).wait(120) == 0, self.log(program)

    def log(self, name):
        return (self.directory / f"{name}.log").read_text(errors="replace")

    def sql(self, port, *statements, database="shop", check=True):
        """As the superuser."""
        target = f"host=127.0.0.1 port={port} user=postgres dbname={database} connect_timeout=10"
        command = [self.programs / "psql", "-XAtq", "-v", "ON_ERROR_STOP=1", target, *(f"-c{s}" for s in statements)]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def furnish(self, port):
        role = f"create role app login createrole password '{PASSWORD}'"
        self.sql(port, "set synchronous_commit = local", role, "create database shop owner app", database="postgres")

    def certify(self):
        """What starts after this takes only TLS, with a certificate for the name localhost."""
        self.authority, certificate, key = certificates("localhost")
        self.write("server.crt", certificate)
        self.write("server.key", key)

    def primary(self, **settings):
        data = self.directory / "primary"
        self.run("initdb", "--no-sync", "--encoding=UTF8", "--locale=C", "--username=postgres", "--auth=scram-sha-256",
                 f"--pwfile={self.write('password', PASSWORD)}", data)  # fmt: skip
        if self.authority:
            settings |= {"ssl": "on", "ssl_cert_file": "../server.crt", "ssl_key_file": "../server.key"}
            (data / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256\n")
        server = Server(self, "primary", settings)
        self.furnish(server.port)
        return server

    def standby(self, primary, name="standby", **settings):
        source = f"host=127.0.0.1 port={primary.port} user=postgres application_name={name}"
        self.run("pg_basebackup", "-d", source, "-D", name, "--checkpoint=fast", "--no-sync", "--write-recovery-conf")
        return Server(self, name, settings)

    def pooler(self, server, size=2, **settings):
        return Pooler(self, server, size, settings)


class Server:
    def __init__(self, site, name, settings):
        self.site, self.name, self.port = site, name, free_port()
        self._settings = {"shared_buffers": "32MB", "dynamic_shared_memory_type": "mmap"} | settings
        self.start()

    def start(self):
        options = [f"--{key}={value}" for key, value in self._settings.items()]
        command = [self.site.programs / "postgres", "-D", self.name, "-h", "127.0.0.1", "-p", self.port, "-k", ""]
        self.process = self.site.start(self.name, *command, *options, stopper=signal.SIGQUIT)
        wait_until(lambda: self.process.poll() is not None or self.sql("select 1", database="postgres", check=False))
        assert self.process.poll() is None, self.log()

    def stop(self):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(60)

    def dsn(self, user="app", **more):
        return dsn(self.port, user=user, **more)

    def sql(self, *statements, **options):
        return self.site.sql(self.port, *statements, **options)

    def log(self):
        return self.site.log(self.name)

    def catch_up(self, primary):
        position = primary.sql("select pg_current_wal_flush_lsn()")
        wait_until(lambda: self.sql(f"select pg_last_wal_replay_lsn() >= '{position}'") == "t")

    def pause(self):
        self.sql("select pg_wal_replay_pause()")
        wait_until(lambda: self.sql("select pg_get_wal_replay_pause_state()") == "paused")

    def resume(self):
        self.sql("select pg_wal_replay_resume()")


class Pooler:
    """PgBouncer in transaction mode. It looks passwords up in the server, so that new tokens can log in."""

    def __init__(self, site, server, size, settings):
        self.site, self.port = site, free_port()
        self.name = f"pgbouncer-{self.port}"
        users = site.write("users.txt", f'"postgres" "{PASSWORD}"\n')
        settings = {
            "listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": "", "pool_mode": "transaction",
            "default_pool_size": size, "auth_type": "scram-sha-256", "auth_file": users, "auth_user": "postgres",
        } | settings  # fmt: skip
        if site.authority:
            settings |= {"client_tls_sslmode": "require", "server_tls_sslmode": "require"}
            settings |= {"client_tls_cert_file": "server.crt", "client_tls_key_file": "server.key"}
        lines = ["[databases]", f"* = host=127.0.0.1 port={server.port}", "[pgbouncer]"]
        lines += [f"{key} = {value}" for key, value in settings.items()]
        file = site.write(f"{self.name}.ini", "\n".join(lines) + "\n")
        self.process = site.start(self.name, programs.find("pgbouncer"), file)
        wait_until(lambda: self.process.poll() is not None or listens(self.port))
        assert self.process.poll() is None, site.log(self.name)

    def dsn(self, user="app", **more):
        return dsn(self.port, user=user, **more)


def certificates(host):
    """In PEM: a new authority's certificate, and one that it has signed for the host, with its key."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    own_key, host_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day, pem = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1), serialization.Encoding.PEM
    issuer = x509.Name.from_rfc4514_string(f"CN=authority {os.urandom(4).hex()}")

    def signed(subject, key, extension):
        draft = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        return draft.add_extension(extension, critical=False).sign(own_key, hashes.SHA256()).public_bytes(pem).decode()

    return (
        signed(issuer, own_key, x509.BasicConstraints(ca=True, path_length=0)),
        signed(
            x509.Name.from_rfc4514_string(f"CN={host}"), host_key, x509.SubjectAlternativeName([x509.DNSName(host)])
        ),
        host_key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode(),
    )
