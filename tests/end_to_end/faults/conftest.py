import pytest

from tests.support.proxy import Proxy


@pytest.fixture
def network(own_machine):
    own_machine.run("server", "start")
    with Proxy(own_machine.home) as proxy:
        yield proxy


@pytest.fixture
def mount_remotely(machines, network):
    """Mounts workspace `work` from a second machine, which reaches own_machine's server through the network."""
    return lambda **environment: machines(dsn=network.dsn, **environment).mount("remote", "-w", "work")
