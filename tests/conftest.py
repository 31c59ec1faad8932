"""Tests run on real mounts and a real PostgreSQL. Without them they fail; only a lack of root skips any.

By default that is pgfs's private server. docs/internals/contributing.md lists the variables that choose another.
"""

import compileall
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
import uuid
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

# Under PYTHONDONTWRITEBYTECODE, each of the thousands of processes that the tests start would compile pgfs again.
sys.dont_write_bytecode = False
for _package in ("pgfs", "bench"):
    compileall.compile_dir(Path(__file__).parents[1] / _package, quiet=1)

from pgfs.daemon import registry  # noqa: E402
from tests.support import clusters, programs  # noqa: E402
from tests.support.handles import Workspace  # noqa: E402
from tests.support.harness import AGENT_HOMES, Machine  # noqa: E402
from tests.support.pairs import Pair  # noqa: E402

_NEEDS_ROOT = "needs root"

# nohup and a shell's & ignore these, and so would every program that a test signals.
for _number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(_number) == signal.SIG_IGN:
        signal.signal(_number, lambda *_: None)  # unlike ignoring, a handler is not passed on

programs.put_on_path()
if version := os.environ.get("PGFS_TEST_POSTGRES"):
    assert version == "newest", "PGFS_TEST_POSTGRES is newest, or not set; PGFS_PG_BIN names any other"
    os.environ["PGFS_PG_BIN"] = str(programs.find("postgres").parent)


@pytest.hookimpl(trylast=True)  # after -k and -m have chosen
def pytest_collection_modifyitems(config, items):
    """Starts the slow tests first, so that none of them is left to run alone at the end.

    A test counts as slow if it has raised its timeout. xdist gives each worker an equal part of this list, and an
    idle worker takes over the end of another's part. So each part begins with its share of the slow tests.
    """
    if workers := getattr(config, "workerinput", {}).get("workercount"):
        usual = float(config.getini("timeout"))
        slow, quick = ([item for item in items if (_timeout(item) > usual) == wanted] for wanted in (True, False))
        items.clear()
        for left in range(workers, 0, -1):
            size, share = (len(slow) + len(quick)) // left, len(slow) // left
            items += slow[:share] + quick[: size - share]
            slow, quick = slow[share:], quick[size - share :]


def _timeout(node):
    marker = node.get_closest_marker("timeout")
    return marker.args[0] if marker else float(node.config.getini("timeout"))


def pytest_runtest_setup(item):
    if os.geteuid() and item.get_closest_marker("root"):
        pytest.skip(_NEEDS_ROOT)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if names := sorted(report.nodeid for report in skipped if _NEEDS_ROOT in str(report.longrepr)):
        terminalreporter.section("these tests need root, and did not run", yellow=True)
        terminalreporter.line("\n".join(names))
        terminalreporter.line("hint: as root, in a clone of root's own, run: scripts/test -m root")


def _scratch():
    """Not under pytest's own directory, which other users cannot enter."""
    path = Path(tempfile.mkdtemp(prefix="pgfs-test-")).resolve()
    path.chmod(0o755)
    return path


@pytest.fixture(scope="session", autouse=True)
def _home_without_agents():
    """`hooks install` writes into the home. This one links to all else in the real one, such as toolchains."""
    home, theirs = _scratch(), (".claude", ".codex", ".gemini", ".agents", ".cursor", ".copilot", "opencode")
    (home / ".config").mkdir()
    for directory in (".", ".config"):
        with contextlib.suppress(OSError):
            for entry in (Path.home() / directory).iterdir():
                if not entry.name.startswith(theirs) and entry.name != ".config":
                    (home / directory / entry.name).symlink_to(entry)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        for name in (*AGENT_HOMES, "XDG_CONFIG_HOME"):
            patch.delenv(name, raising=False)
        yield
    shutil.rmtree(home)


@pytest.fixture(scope="session")
def server():
    """The home, and the DSN if there is one, that most tests share."""
    scratch, kind = _scratch(), os.environ.get("PGFS_TEST_SERVER", "private")
    machine = Machine(scratch / "home", scratch)
    if kind == "container":
        from testcontainers.community.postgres import PostgresContainer

        with PostgresContainer(os.environ.get("PGFS_TEST_IMAGE", "postgres:15"), driver=None) as container:
            yield machine.home, container.get_connection_url()
    elif kind == "pgbouncer":
        with clusters.Site(scratch) as site:
            yield machine.home, site.pooler(site.primary(), size=5).dsn("postgres")
    else:
        assert kind == "private", "PGFS_TEST_SERVER is private, container or pgbouncer"
        machine.run("server", "start")
        yield machine.home, None
        machine.close()
    shutil.rmtree(scratch)


@pytest.fixture
def machines(request):
    """Makes machines. Without a home, one gets a new home, and so a private server of its own."""
    yield from _machines(request)


def _machines(request):
    scratch, made = _scratch(), []

    def make(home=None, dsn=None, **environment):
        made.append(Machine(home or scratch / f"home-{len(made)}", scratch, dsn, **environment))
        if request.node.get_closest_marker("fresh_processes"):
            made[-1].may_fork = False
        return made[-1]

    def abort():
        for machine in made:
            machine.abort()

    # A call that hangs in a mount cannot be interrupted, so the test's timeout alone would not end it.
    watchdog = threading.Timer(_timeout(request.node) - 10, abort)
    watchdog.start()
    make.scratch = scratch
    yield make
    watchdog.cancel()
    for machine in reversed(made):
        machine.unmount_all()
    abort()
    logs = [log.read_text() for m in made if m.home.is_relative_to(scratch) for log in m.home.glob("mounts/*/*.log")]
    for machine in made:
        if machine.home.is_relative_to(scratch):
            machine.close()
    Machine(scratch, scratch).execute(["chmod", "-R", "u+rwx", scratch], status=None)
    shutil.rmtree(scratch)
    assert not [log for log in logs if "Traceback" in log]


@pytest.fixture
def machine(machines, server):
    """On the shared server."""
    return machines(*server)


@pytest.fixture
def new_machine(machines):
    """On which pgfs has never run."""
    return machines()


@pytest.fixture(scope="session")
def stopped_home():
    scratch = _scratch()
    machine = Machine(scratch / "home", scratch)
    machine.run("server", "start")
    machine.close()
    (machine.home / "ballast").unlink()  # each copy would write its 256 MiB, whereas pgfs only allocates a new one
    yield machine.home
    shutil.rmtree(scratch)


@pytest.fixture
def own_machine(new_machine, stopped_home):
    """With a private server that the test may stop or damage. Copying one is faster than creating it."""
    new_machine.execute(["cp", "-a", stopped_home, new_machine.home])
    return new_machine


@pytest.fixture
def mount(machine):
    """A new, empty workspace. Afterwards it must pass `pgfs check`, and its daemon must not have met a bug."""
    mount = machine.mount("work", "-w", f"test-{uuid.uuid4().hex[:12]}")
    log = machine.home / "mounts" / registry.key_of(mount.path) / "daemon.log"
    yield mount
    mount.check()
    assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture
def api(machine, monkeypatch):
    """Points this process's own calls of pgfs.api at the machine."""
    monkeypatch.setenv("PGFS_HOME", str(machine.home))
    monkeypatch.setenv("PGFS_DSN", machine.dsn or "")
    for name in AGENT_HOMES:
        monkeypatch.setenv(name, machine.environment[name])


@pytest.fixture
def workspace(mount, api):
    with Workspace.open(mount) as workspace:
        yield workspace


@pytest.fixture(scope="module")
def mounted_pair(request, server):
    for make in _machines(request):
        machine = make(*server)
        with pytest.MonkeyPatch.context() as patch:
            for name in ("PGFS_HOME", "PGFS_DSN", "GIT_CONFIG_GLOBAL"):
                patch.setenv(name, machine.environment.get(name, ""))
            with contextlib.closing(Pair(machine)) as pair:
                yield pair


@pytest.fixture
def pair(mounted_pair):
    """Two mounted branches with the same empty tree. A module's tests share the mounts, which are slow to make."""
    mounted_pair.empty()
    return mounted_pair
