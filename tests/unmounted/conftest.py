import uuid

import pytest

import pgfs


@pytest.fixture
def bare(pair):
    """An empty branch that is not mounted."""
    name = f"bare-{uuid.uuid4().hex[:8]}"
    pair.main.fork(name)
    with pgfs.open(name=f"{pair.main.name}/{name}") as opened:
        yield opened


@pytest.fixture(params=["mounted", "unmounted"])
def branch(request, pair):
    return pair.main if request.param == "mounted" else request.getfixturevalue("bare")
