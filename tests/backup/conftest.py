import itertools

import pytest

import pgfs
from pgfs.api.connection import ServerConnection, chosen_dsn

_numbers = itertools.count()


@pytest.fixture
def sql(mounted_pair):
    """Runs a statement that may write, and gives its rows. `:ws` is the number of the pair's workspace, or of `of`."""
    with ServerConnection(chosen_dsn(None)) as connection:

        def run(query, *arguments, of=mounted_pair.main.name):
            query = query.replace(":ws", f"(select id from pgfs_data.workspace where name = '{of}')")
            return [tuple(row) for row in connection.call(connection.database.fetch(query, *arguments))]

        run.connection = connection
        yield run


@pytest.fixture
def restored(mounted_pair):
    """Restores backups beside the original, and opens the copy."""
    copies = []

    def restore(*sources):
        name = f"{mounted_pair.main.name}-copy-{next(_numbers)}"
        assert pgfs.restore_backup(*sources, name=name).check.ok
        copies.append(pgfs.open(name=name))
        return copies[-1]

    yield restore
    for copy in copies:
        copy.close()
