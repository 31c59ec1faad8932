"""fsspec's own tests for a filesystem, in workspaces that were never mounted."""

import contextlib
import uuid

import fsspec
import pytest
from fsspec.tests import abstract

from pgfs.api import identity, shared_connections
from pgfs.store import workspaces


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, server, monkeypatch):
        monkeypatch.setenv("PGFS_HOME", str(server[0]))
        monkeypatch.setenv("PGFS_DSN", server[1] or "")
        return fsspec.filesystem("pgfs")

    @pytest.fixture
    def fs_path(self, fs):
        server, name = shared_connections.connection(None, None), f"test-{uuid.uuid4().hex[:12]}"
        server.call(workspaces.create(server.database, name, identity.caller()))
        return f"{name}@main"

    def _glob_edge_cases_files(self, some_fs, *arguments):
        """One commit in place of ten, for the many tests that start from this tree."""
        with some_fs.transaction if some_fs.protocol == "pgfs" else contextlib.nullcontext():
            return super()._glob_edge_cases_files(some_fs, *arguments)


class TestCopy(abstract.AbstractCopyTests, Fixtures): ...


class TestGet(abstract.AbstractGetTests, Fixtures): ...


class TestPut(abstract.AbstractPutTests, Fixtures): ...


class TestOpen(abstract.AbstractOpenTests, Fixtures): ...


class TestPipe(abstract.AbstractPipeTests, Fixtures): ...
