"""fsspec's own tests for a filesystem, in a workspace that was never mounted."""

import contextlib
import uuid

import fsspec
import pytest
from fsspec.tests import abstract

import pgfs


@pytest.fixture(scope="module")
def workspace(server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PGFS_HOME", str(server[0]))
        patch.setenv("PGFS_DSN", server[1] or "")
        with pgfs.create(f"test-{uuid.uuid4().hex[:12]}") as workspace:
            yield workspace


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, workspace):
        return fsspec.filesystem("pgfs")

    @pytest.fixture
    def fs_path(self, workspace):
        workspace.fork(name := f"try-{uuid.uuid4().hex[:8]}")
        return f"{workspace.name}@{name}"

    def _glob_edge_cases_files(self, some_fs, *arguments):
        """One commit in place of ten, for the many tests that start from this tree."""
        with some_fs.transaction if some_fs.protocol == "pgfs" else contextlib.nullcontext():
            return super()._glob_edge_cases_files(some_fs, *arguments)


class TestCopy(abstract.AbstractCopyTests, Fixtures): ...


class TestGet(abstract.AbstractGetTests, Fixtures): ...


class TestPut(abstract.AbstractPutTests, Fixtures): ...


class TestOpen(abstract.AbstractOpenTests, Fixtures): ...


class TestPipe(abstract.AbstractPipeTests, Fixtures): ...
