import contextlib
import uuid

import pytest

from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.api.identity import caller
from pgfs.store import workspaces
from tests.support.handles import Workspace


@pytest.fixture
def connection(api):
    with ServerConnection(chosen_dsn(None)) as connection:
        yield connection


@pytest.fixture
def new_workspace(connection):
    """Makes workspaces that are not mounted. Afterwards each must pass `pgfs check`."""
    made = []

    def make():
        branch = connection.call(workspaces.create(connection.database, f"test-{uuid.uuid4().hex[:12]}", caller()))
        made.append(Workspace(connection, branch))
        return made[-1]

    yield make
    for workspace in made:
        assert workspace.history().check().problems == []


@pytest.fixture
def scratch(machine):
    with contextlib.chdir(machine.scratch):
        yield machine.scratch
