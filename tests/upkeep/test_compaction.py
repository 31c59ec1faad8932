"""Tables shrink in place."""

import os
from concurrent.futures import ThreadPoolExecutor

from pgfs.api.connection import ServerConnection
from pgfs.store import vacuum
from pgfs.store.log.tables import LARGE_TABLES
from tests.support.trees import commit


def test_rows_move_to_the_front_unchanged_beside_a_writer(own_machine, monkeypatch):
    monkeypatch.setenv("PGFS_HOME", str(own_machine.home))
    monkeypatch.setattr(vacuum, "_BYTES_PER_STEP", 16 << 10)
    source = own_machine.scratch / "source"
    source.mkdir()
    for name in ("gone", "kept"):
        for number in range(600):
            (source / f"{number}-{'x' * 200}").write_bytes(os.urandom(20_000 if number % 10 == 0 else 500))
        (mount := own_machine.mount(name)).run("import", source)
    own_machine.run("unmount", own_machine.scratch / "gone")
    own_machine.run("delete", "workspace", "gone", "--now", "--yes")
    mount.run("savepoint", "before")
    before, tallies = mount.run("hash", "before").stdout, int(own_machine.psql("select count(*) from pgfs_data.tally"))

    def write():
        for number in range(20):
            (mount / "busy").write_bytes(b"%d" % number)
            commit(mount)

    with ServerConnection(None) as connection, ThreadPoolExecutor() as pool:
        call, database, writing = connection.call, connection.database, pool.submit(write)
        for table in LARGE_TABLES:
            call(database.vacuum(table, "index_cleanup on"))
            size = call(vacuum.size_of(database, table))
            call(vacuum.shrink(database, table, size // 2))
            assert call(vacuum.size_of(database, table)) < 0.85 * size, table
        writing.result()
    assert mount.run("hash", "before").stdout == before
    assert int(own_machine.psql("select count(*) from pgfs_data.tally")) >= tallies
    mount.check()
