"""`pgfs doctor`: checks that this machine has what pgfs needs. It changes nothing."""

import contextlib
import os
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

from pgfs import config, extras, sandbox
from pgfs.api import discovery
from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.api.mounts import requirements
from pgfs.daemon import apparmor, registry
from pgfs.daemon.services import postgres
from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.model.checks import Finding
from pgfs.store.log import writers
from pgfs.store.pg import diagnosis
from pgfs.store.pg.database import Database
from pgfs.store.private_server import binaries
from pgfs.store.private_server.disk_space import HomeDisk
from pgfs.store.private_server.server import PrivateServer
from pgfs.util import sizes


def examine(dsn: str | None = None) -> list[Finding]:
    findings = [*requirements.fuse_findings(), *_mount_points()]
    for name, examination in (
        ("home", _home()),
        ("PostgreSQL", _database(dsn)),
        ("mounts", _mounts()),
        ("databases", _development_databases()),
    ):
        try:
            for finding in examination:
                findings.append(finding)
        except PgfsError as error:
            findings.append(Finding(name, False, error.cause, error.hint))
    return [*findings, *_sandbox(), *_extras()]


def _mount_points() -> Iterator[Finding]:
    """AppArmor may restrict where fusermount3 can mount. Root does not use fusermount3."""
    if os.geteuid() == 0 or not apparmor.confines_fusermount():
        return
    detail = f"FUSE mounts are allowed only {apparmor.USUAL_PLACES}, and where you have allowed them."
    if not apparmor.is_usual(runs := config.home() / "runs"):
        detail += f" run --branch mounts in {runs}."
    example = "/srv" if apparmor.is_usual(runs) else str(runs)
    yield Finding("AppArmor", False, detail, f"to allow {example}: {apparmor.allowing(example)}", optional=True)


def _extras() -> Iterator[Finding]:
    for extra, feature in extras.FEATURES.items():
        if extras.is_installed(extra):
            yield Finding(extra, True, "installed", optional=True)
        else:
            yield Finding(
                extra, False, f"{feature} needs the extra pgfs[{extra}].", extras.remedy(extra), optional=True
            )


def _sandbox() -> Iterator[Finding]:
    from pgfs.daemon.sandbox import criu

    lack = subprocess.run(sandbox.command("probe"), capture_output=True, text=True, cwd="/").stdout.strip()
    hint = "see docs/guides/sandbox.md"
    if lack.startswith(("a mount namespace", "a user namespace")):
        detail = f"run --branch needs {lack}."
        hint = "sudo sysctl user.max_user_namespaces=10000; in a container, start it with --cap-add SYS_ADMIN"
        if apparmor.restricts_namespaces():
            detail, hint = f"{detail} AppArmor restricts those.", apparmor.NAMESPACE_HINT
        yield Finding("namespaces", False, detail, hint, optional=True)
    else:
        yield Finding("namespaces", True, "run --branch can make its own", optional=True)
    if lack:
        yield Finding("sandbox", False, f"run --sandbox needs {lack}.", hint, optional=True)
    else:
        yield Finding("sandbox", True, "namespaces and overlayfs", optional=True)
    try:
        yield Finding("CRIU", True, criu.program(), optional=True)
    except PgfsError as error:
        yield Finding("CRIU", False, error.cause, error.hint, optional=True)


def _home() -> Iterator[Finding]:
    home = config.home()
    existing = next(directory for directory in (home, *home.parents) if os.path.exists(directory))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise PgfsError(f"You cannot write to {existing}.", "set PGFS_HOME to a directory that you can write")
    space = HomeDisk().measure()
    free = space.free // config.MIB
    if space.usable(config.Limits.from_environment().reserve_mib) <= 0:
        raise PgfsError(f"{home} has only {free} MiB free, so writes are refused.", "pgfs du --by workspace")
    yield Finding("home", True, f"{home}, {sizes.spell(space.free)} free")


def _database(given: str | None) -> Iterator[Finding]:
    dsn = chosen_dsn(given)
    if dsn is None:
        server = PrivateServer()
        state = server.status()
        programs, major = binaries.find(int(state.postgresql) if state.postgresql else None)
        detail = f"version {major} in {programs}"
        with contextlib.suppress(PgfsError):
            detail += f"; pgfs server upgrade moves it to {newest}" if (newest := binaries.find()[1]) > major else ""
        yield Finding("PostgreSQL", True, detail)
        idle = "stopped; any command starts it" if state.postgresql else "the first mount creates it"
        yield Finding("private server", True, f"running, pid {state.pid}" if state.running else idle)
        dsn = server.dsn() if state.running else None
    if dsn:
        with ServerConnection(None) as connection:
            database = Database(dsn, timeout=10)
            try:
                if not dsn.private:
                    yield from connection.call(diagnosis.surroundings(database))
                yield connection.call(diagnosis.schema(database))
            finally:
                connection.call(database.close())


def _development_databases() -> Iterator[Finding]:
    """Those of the mounts that work. A read in any other could hang."""
    for mount in discovery.mount_statuses(lambda record: record.writes):
        is_working = mount.pid and not (mount.backlog and mount.backlog.problem)
        top = Path(os.fsdecode(paths.as_bytes(mount.path)))
        for name, definition in postgres.defined_in(top).items() if is_working else ():
            subject = f"{name} of {mount.workspace}/{mount.branch}"
            try:
                postgres.require_usable(definition)
                yield Finding("db", True, f"{subject}, on PostgreSQL {definition.postgresql}")
            except PgfsError as error:
                yield Finding("db", False, f"{subject}: {error.cause}", error.hint)


def _mounts() -> Iterator[Finding]:
    for mount in discovery.mount_statuses(lambda _: True):
        if mount.pid is None:
            remedy = shlex.join(["pgfs", "unmount" if mount.version else "mount", mount.path])
            yield Finding("mount", False, f"The daemon of {mount.path} has died.", remedy)
        elif mount.backlog and mount.backlog.problem:
            yield Finding(
                "mount", False, f"{mount.path}: {mount.backlog.problem}", mount.backlog.hint or f"read {mount.log}"
            )
        else:
            yield Finding("mount", True, f"{mount.path}, pid {mount.pid}")
    for spool, branch in writers.waiting():
        cause = f"{spool} holds writes to {branch} that its database has not received."
        yield Finding(
            "spool", False, cause, f"on that database, run {shlex.join(['pgfs', '-w', str(branch), 'status'])}"
        )
    for spool, branch in writers.stranded():
        cause = f"{spool} holds writes to {branch} that follow history which its database has lost."
        yield Finding(
            "spool",
            False,
            cause,
            f"delete it; or, on a server that has that history, remove {spool.suffix} from its name",
        )
    registry.require_known()
