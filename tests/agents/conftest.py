import pytest

import pgfs
from pgfs.api.agents import hooks
from tests.support.agent import Agent


@pytest.fixture
def agents(mount, api):
    """Makes agents, with their hooks installed."""
    made = []

    def make(name="claude", directory=None, **environment):
        hooks.install(name, mount)
        made.append(Agent(mount, name, directory, **environment))
        assert made[-1].event("SessionStart") is None
        return made[-1]

    yield make
    for agent in made:
        agent.close()


@pytest.fixture
def public(mount, api):
    with pgfs.open(mount) as workspace:
        yield workspace
