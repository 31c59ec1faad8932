import uuid

import fsspec
import pytest

from pgfs.store.trees import Trees


@pytest.fixture
def fs(mounted_pair):
    return fsspec.filesystem("pgfs")


@pytest.fixture
def shop(pair):
    """The name of an empty workspace, whose branches main and side are mounted."""
    return pair.main.name


@pytest.fixture
def unmounted(pair):
    """WORKSPACE@BRANCH, for an empty branch without a mount."""
    pair.main.fork(name := f"try-{uuid.uuid4().hex[:8]}")
    return f"{pair.main.name}@{name}"


@pytest.fixture
def fetched(monkeypatch):
    """The numbers of the blocks that this process asks the database for."""
    numbers, original = [], Trees.blocks_of

    async def blocks_of(trees, view, keys):
        numbers.extend(number for _, _, number in keys)
        return await original(trees, view, keys)

    monkeypatch.setattr(Trees, "blocks_of", blocks_of)
    return numbers
