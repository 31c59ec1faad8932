"""Mounting takes longer than most of these tests, so each module shares one mount."""

import shutil
import tempfile
import threading
import uuid
from pathlib import Path

import pytest

from tests.support.calls import IS_ROOT
from tests.support.harness import Machine
from tests.support.trees import snapshot


@pytest.fixture(scope="module")
def shared_mount(server):
    """All that the tests leave in it must be the same after a remount, and pass `pgfs check`."""
    scratch = Path(tempfile.mkdtemp(prefix="pgfs-test-")).resolve()
    scratch.chmod(0o755)
    home, dsn = server
    machine = Machine(home, scratch, dsn)
    try:
        mount = machine.mount("work", "-w", f"test-{uuid.uuid4().hex[:12]}", *["--allow-other"] * IS_ROOT)
        yield mount
        left = snapshot(mount)
        mount.remount()
        assert snapshot(mount) == left
        mount.check()
        assert "Traceback" not in mount.log_text()
    finally:
        machine.unmount_all()
        machine.abort()
        shutil.rmtree(scratch)


@pytest.fixture
def here(shared_mount, request):
    """An empty directory in the shared mount, in which anyone may write."""
    # A call that hangs in a mount cannot be interrupted, so the test's timeout alone would not end it.
    watchdog = threading.Timer(float(request.config.getini("timeout")) - 10, shared_mount.machine.abort)
    watchdog.start()
    try:
        path = Path(tempfile.mkdtemp(dir=shared_mount.path))
        path.chmod(0o777)
        yield path
    finally:
        watchdog.cancel()
