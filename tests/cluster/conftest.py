import pytest

from tests.support import clusters, programs


@pytest.fixture(params=["installed", "newest"])
def site(request, machines):
    """With the PostgreSQL that pgfs finds, and with conda-forge's newest."""
    with clusters.Site(
        machines.scratch, programs.find("postgres").parent if request.param == "newest" else None
    ) as site:
        yield site
        machines().unmount_all()


@pytest.fixture
def installed(machines):
    """Debian's Patroni does not know the newest PostgreSQL."""
    with clusters.Site(machines.scratch) as site:
        yield site
        machines().unmount_all()
