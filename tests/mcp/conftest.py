import pytest

from tests.support.mcp_client import connected


@pytest.fixture(scope="session")
def connect():
    return connected


@pytest.fixture(scope="module")
def agent(mounted_pair):
    """The actor `robot`, at the root of `pair.ours`. A module's tests share it, since it is slow to start."""
    with connected(mounted_pair.ours.machine, cwd=mounted_pair.ours.path, PGFS_ACTOR="robot") as session:
        yield session
