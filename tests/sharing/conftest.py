import pytest

from tests.conftest import _machines
from tests.support.fleets import Fleet


@pytest.fixture(scope="module")
def mounted_fleet(request, server):
    for make in _machines(request):
        fleet = Fleet(make, make(*server))
        yield fleet
        fleet.a.check()
        assert fleet.a.json("status")["rescue_branches"] == []


@pytest.fixture
def fleet(mounted_fleet):
    """Two machines that write one empty branch, and a third that follows it. A module's tests share the mounts."""
    mounted_fleet.empty()
    return mounted_fleet
