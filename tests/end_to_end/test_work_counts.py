"""What speed rests on, as counts: requests, queries, rows, and rows read by a query."""

import os
import uuid
from collections import Counter

import pytest

import pgfs
from pgfs.history import refs
from pgfs.model.refs import Ref
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees
from tests.support.calls import NOBODY
from tests.support.handles import Workspace
from tests.support.trees import commit, timestamp

_COUNTING = """
import asyncpg, inspect, os, traceback
from pgfs.fuse.operations import Operations
from pgfs.store.pg.database import Database

tally = os.open(os.environ["TALLY"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def is_load():
    # Unlike heartbeats and polls, which come at any time.
    modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(module.startswith(("pgfs.vfs", "pgfs.store.trees", "pgfs.store.content")) for module in modules)

def counted(function, name, counts=lambda: True):
    def call(*arguments):
        if counts():
            os.write(tally, name.encode() + b"\\n")
        return function(*arguments)
    return call

for name, function in list(vars(Operations).items()):
    if inspect.iscoroutinefunction(function) and name[0] != "_" and name != "forget":
        setattr(Operations, name, counted(function, name))
Database.fetch = counted(Database.fetch, "query", is_load)
asyncpg.Connection._introspect_types = counted(asyncpg.Connection._introspect_types, "types")
"""


@pytest.fixture
def counted(machine, api):
    """A new mount of a tree that was imported, and a function that tells what some work in it took."""
    source, path, tally = (machine.scratch / name for name in ("source", "work", "tally"))
    for directory in range(100):
        (source / f"tree/{directory % 10}/{directory}").mkdir(parents=True)
    for number in range(40 * 10):
        (source / f"wide/{number // 10}/inner/{number}").mkdir(parents=True)
    (source / "many").mkdir()
    for number in range(100):
        (source / f"many/{number}").write_text(f"file {number}")
    (source / "large").write_bytes(os.urandom(24 << 20))
    name = pgfs.mount(path, f"test-{uuid.uuid4().hex[:12]}").workspace
    pgfs.unmount(path)
    with pgfs.open(name=name) as workspace:
        workspace.import_(source)

    def count(work):
        tally.write_bytes(b"")
        work()
        return Counter(name for name in tally.read_text().split() if not name.startswith("release"))  # those come late

    machine.mount(path.name, "-w", name, env=machine.patching_daemons(_COUNTING) | {"TALLY": str(tally)})
    assert "types" not in tally.read_text().split()
    return path, count


def test_requests_for_new_files_and_for_warm_ones(counted):
    path, count = counted
    (path / "new").mkdir()
    created = count(lambda: [(path / f"new/{number}").write_text("text") for number in range(50)])
    assert (created["create"], created["write"], created["query"]) == (50, 50, 0)
    assert created.total() <= 6 * 50

    def read_all():
        return [entry.stat() and (path / "new" / entry.name).read_text() for entry in os.scandir(path / "new")]

    read_all()
    read_all()
    assert count(read_all) == {"opendir": 1, "open": 50}


def test_a_write_and_a_known_symlink_take_no_further_requests(counted):
    path, count = counted
    (path / "link").symlink_to("log")
    os.readlink(path / "link")
    assert count(lambda: [os.readlink(path / "link") for _ in range(50)])["readlink"] == 0
    with open(path / "log", "wb", buffering=0) as log:
        log.write(b"first")
        assert count(lambda: [log.write(b"more") for _ in range(50)]) == {"write": 50}


@pytest.mark.root
def test_the_kernel_asks_for_the_acl_of_another_users_file_only_at_first(counted):
    path, count = counted
    files = list((path / "many").iterdir())
    for each in (path / "many", *files):
        os.chown(each, NOBODY, NOBODY)

    def read_all():
        return [file.read_text() for file in files]

    assert len(files) <= count(read_all)["getxattr"] <= len(files) + 4
    read_all()  # a first read outdates the attributes, and fetching those drops the ACL
    read_all()
    assert count(read_all) == {"open": len(files)}


def test_queries_for_cold_directories_and_files(counted):
    path, count = counted
    os.listdir(path)
    listed = count(lambda: [entry.stat() for entry in os.scandir(path / "many")])
    assert 1 <= listed["query"] <= 2
    assert listed["lookup"] + listed["getattr"] <= 2
    # 111 directories. On a busy machine the walk overtakes the prefetches, and each of ten subtrees takes up to four.
    assert 1 <= count(lambda: list(os.walk(path / "tree")))["query"] <= 1 + 10 * 4
    assert 1 <= count(lambda: [entry.read_text() for entry in (path / "many").iterdir()])["query"] <= 100 / 5
    assert 1 <= count((path / "large").read_bytes)["query"] <= 24 / 2


def test_the_start_of_a_file_that_outgrew_the_cache_is_read_without_a_query(machine):
    tally = machine.scratch / "tally"
    environment = machine.patching_daemons(_COUNTING) | {"TALLY": str(tally), "PGFS_CACHE_MIB": "16"}
    mount, data = machine.mount("work", "-w", f"test-{uuid.uuid4().hex[:12]}", env=environment), os.urandom(1 << 20)
    with open(mount / "large", "w+b", buffering=0) as file:
        for _ in range(24):
            file.write(data)
            commit(mount)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        tally.write_bytes(b"")
        assert os.pread(file.fileno(), 3 << 20, 0) == data * 3
        taken = Counter(tally.read_text().split())
    assert taken["read"] >= 3
    assert taken["query"] == 0


def test_a_walk_in_an_order_of_its_own_is_read_ahead(counted):
    path, count = counted
    taken = count(lambda: [os.stat(path / f"wide/{number}/inner") for number in range(40)])
    assert 1 <= taken["query"] <= 40 * 3 / 4
    assert not taken["types"]


def test_rows_for_each_operation(own_machine):
    mount = own_machine.mount()
    for number in range(200):
        (mount / str(number)).write_text("the same")
    with open(mount / "log", "ab", buffering=0) as log:
        for _ in range(2000):
            log.write(b"x" * 64)
    commit(mount)
    tables = ("batch", "log", "operation", "inode_version", "entry_version", "block_version", "chunk")
    counts = own_machine.psql("select " + ", ".join(f"(select count(*) from pgfs_data.{name})" for name in tables))
    batches, operations, runs, inodes, entries, blocks, chunks = map(int, counts.split("|"))
    assert (operations, entries) == (1 + 200 * 3 + 2002, 201)
    assert batches < 100
    assert runs <= 1 + 200 + 11 + batches
    assert 202 <= inodes <= 202 + 2 * batches
    assert 201 <= blocks <= 201 + batches
    assert chunks <= 10 + batches


@pytest.mark.parametrize("plans_once", [False, True])
def test_queries_read_only_the_rows_that_they_need(mount, api, plans_once):
    source = mount.machine.scratch / "source"
    for number in range(2000):
        (source / str(number // 10)).mkdir(parents=True, exist_ok=True)
        (source / f"{number // 10}/{number}").write_text(str(number))
    mount.machine.psql("analyze")  # so that the planner takes the workspace for empty
    with Workspace.open(mount) as workspace:
        with pgfs.open(mount) as public:
            public.import_(source)
        before, then = int(workspace.savepoint().version), Ref.here(timestamp())
        (mount / "7/70").write_text("changed")
        after, branch = int(workspace.savepoint().version), workspace.branch
        database = Database(workspace.connection.database.dsn, size=1, plans_once=plans_once)
        trees, call = Trees(database, branch.workspace_id), workspace.connection.call
        old, new = call(trees.view(before)), call(trees.view(after))
        directory, file = (mount / "7").stat().st_ino, (mount / "7/70").stat().st_ino
        read = """
            select sum(pg_stat_get_xact_tuples_returned(c.oid)) from pg_class c
            where c.relnamespace = 'pgfs_data'::regnamespace and c.relname ~ '^(operation|batch|chunk|.*_version)'
        """
        call(database.fetch("begin"))
        for name, work in {
            "listing": lambda: trees.listing(new, directory),
            "attributes": lambda: trees.attributes(new, [file]),
            "content": lambda: trees.blocks(new, file, 1, [0]),
            "path": lambda: trees.find(new, "/7/70"),
            "names": lambda: trees.places(new, file),
            "changes": lambda: trees.changes(new, old, None),
            "known changes": lambda: trees.changes(new, old, [directory, file]),
            "time": lambda: refs.resolve(database, branch, then),
            "history": lambda: database.fetch("select * from pgfs.history($1, '/7/70')", branch.workspace),
        }.items():
            start = call(database.value(read))
            assert call(work()), name
            assert 0 < call(database.value(read)) - start < 200, name
        call(database.close())


def test_a_query_goes_to_a_connection_that_knows_it_while_that_is_in_use(mount, api, monkeypatch):
    known, other = "select pg_backend_pid() as known", "select pg_backend_pid() as other"

    async def work(database):
        async with database.connection() as outer, database.connection() as inner:
            spare, latest = await inner.fetchval(known), await outer.fetchval(other)
        assert spare != latest
        assert [await database.value(query) for query in (known, other, known, other)] == [spare, latest] * 2
        monkeypatch.setattr("pgfs.store.pg.database._TRUSTED_SECONDS", 0)
        assert await database.value(known) == latest
        await database.close()

    with Workspace.open(mount) as workspace:
        workspace.connection.call(work(Database(workspace.connection.database.dsn)))
