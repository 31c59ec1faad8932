"""Fixtures for workspaces with object storage."""

import atexit
import functools
import os
import random
import shutil
import socket
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.support.harness import NO_CREDENTIALS
from tests.support.seaweed import CREDENTIALS, Folder, Seaweed
from tests.support.trees import commit

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def write_committed(path, data, mode="wb"):
    with open(path, mode) as file:
        file.write(data)
        file.flush()
        commit(file.name)


def in_rows(mount):
    """The bytes of content that PostgreSQL holds."""
    return mount.sql(
        "select coalesce(sum(octet_length(data)), 0) as n from pgfs_data.chunk"
        " where workspace = (select id from pgfs_data.workspace where name = :ws)"
    )[0]["n"]


def cat(mount, path, ref="now"):
    return mount.run("cat", ref, path, text=False).stdout


def mount_with(machine, folder, *arguments, name="work"):
    mount = machine.mount(name, "-w", f"test-{uuid.uuid4().hex[:12]}", *arguments)
    mount.run("objects", "set", folder.url, "--endpoint", folder.relay.endpoint)
    return mount


@functools.cache
def _shared_seaweed():
    """One for all modules, since a new server needs 15 seconds before it accepts writes."""
    directory = Path(tempfile.mkdtemp(prefix="pgfs-s3-"))
    atexit.register(shutil.rmtree, directory)
    atexit.register((server := Seaweed(directory)).close)
    return server


@pytest.fixture(scope="module")
def seaweed():
    """While a module uses it, no client finds this machine's own AWS settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in NO_CREDENTIALS.items():
            patch.setenv(name, value)
        patch.setenv("no_proxy", "127.0.0.1")
        yield _shared_seaweed()


@pytest.fixture
def folder(seaweed):
    folder = Folder(seaweed)
    yield folder
    folder.relay.close()


@pytest.fixture
def dead_end():
    """An endpoint that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def host(folder, machines, server):
    """A machine with the credentials, on the shared server."""
    return machines(*server, **CREDENTIALS)


@pytest.fixture
def work(host, folder):
    """A mount with a bucket. Afterwards it must pass `pgfs check`."""
    mount = mount_with(host, folder)
    yield mount
    folder.relay.heal()
    mount.check()
    assert "Traceback" not in mount.log_text()
