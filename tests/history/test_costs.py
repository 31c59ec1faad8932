"""What questions and edits on history cost, in queries and in the rows that those read."""

import contextlib
import uuid
from functools import partial

import pytest

import pgfs
from pgfs.store.pg.database import Database
from tests.support.handles import Workspace

_ROWS_READ = """
    select sum(pg_stat_get_xact_tuples_returned(oid)) from pg_class where relnamespace = 'pgfs_data'::regnamespace
"""


@pytest.fixture
def machine(own_machine):
    """Plans, and so the rows read, would vary with other tests' data and with when autovacuum last ran."""
    own_machine.psql("alter system set autovacuum = off")
    own_machine.psql("select pg_reload_conf()")
    return own_machine


@pytest.fixture
def cost(monkeypatch):
    """Runs some work, and gives the number of its queries, and of the rows that they read from tables and indexes."""

    def measure(work):
        rows = []

        @contextlib.asynccontextmanager
        async def counted(database, transaction=Database.transaction):
            async with transaction(database) as connection:  # within which the server's counters are not reset
                before = await connection.fetchval(_ROWS_READ)
                yield connection
                rows.append(await connection.fetchval(_ROWS_READ) - before)

        async def fetch(database, query, *arguments):
            async with counted(database) as connection:
                return await connection.fetch(query, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Database, "fetch", fetch)
            patch.setattr(Database, "transaction", counted)
            work()
        return len(rows), sum(rows)

    return measure


@pytest.fixture
def project(machine, api):
    """Makes a workspace in which one file has changed since "start", and so many others, in directories of five."""
    opened, small = [], f"small-{uuid.uuid4().hex}"  # the index of paths covers all workspaces

    def make(others):
        name, source = f"test-{uuid.uuid4().hex[:12]}", machine.scratch / f"source-{others}"
        pgfs.mount(machine.scratch / name, name)
        pgfs.unmount(machine.scratch / name)
        opened.append(workspace := Workspace.open(name=name))
        for savepoint in ("start", "end"):
            for path in (f"{small}/file", *(f"others/{number // 5}/{number}.txt" for number in range(others))):
                (source / path).parent.mkdir(parents=True, exist_ok=True)
                (source / path).write_text(f"{path} at the {savepoint}\n")
            workspace.import_(source)
            workspace.savepoint(savepoint)
        return workspace

    make.small = small
    yield make
    for workspace in opened:
        workspace.close()


def sql(workspace, query, *arguments):
    return workspace.connection.call(workspace.connection.database.fetch(query, *arguments))


def du(workspace, path, by):
    return workspace.du(path, by=by, limit=1, totals=False).rows


def test_a_question_about_one_path_reads_no_more_beside_a_hundred_times_as_many_changes(project, cost, machine):
    (machine.scratch / "new").mkdir()
    (machine.scratch / "new/new.txt").write_text("new\n")
    costs = []
    for others in (10, 1000):
        workspace, file = project(others), f"{project.small}/file"
        workspace.fork("old", at="start")
        workspace.restore("start", file)
        workspace.restore("end", file)
        with Workspace.open(name=f"{workspace.branch.workspace}/old") as fork:
            fork.import_(machine.scratch / "new", project.small)
        questions = {
            "diff of a file": lambda: workspace.diff("start", paths=file),  # noqa: B023
            "diff of a directory": lambda: workspace.diff("start", paths=project.small),  # noqa: B023
            "log of a file": lambda: list(workspace.log(file, limit=1)),  # noqa: B023
            "log's latest entry": lambda: list(workspace.log(limit=1)),  # noqa: B023
            "grep": lambda: list(workspace.grep("start", [project.small])),  # noqa: B023
            "SQL tree": partial(sql, workspace, "select * from pgfs.tree($1, 'start', $2)", workspace.name, file),
            **{by: partial(du, workspace, file, by) for by in ("path", "actor", "branch")},
            "merge": lambda: workspace.merge("old", dry_run=True).changes,  # noqa: B023
        }
        assert [len(ask()) for ask in questions.values()] == [1] * len(questions)
        costs.append({question: cost(ask) for question, ask in questions.items()})
    few, many = costs
    for question, (queries, rows) in many.items():
        assert queries == few[question][0], question
        assert 0 < rows <= 2 * few[question][1], question


def test_a_task_costs_no_more_in_a_tree_of_a_hundred_times_as_many_files(project, cost, machine):
    costs = []
    for others in (20, 2000):
        workspace = project(others)
        mount = machine.mount(f"mount-{others}", "-w", workspace.name)
        with pgfs.open(mount) as public:
            for word in ("first", "second"):
                with public.step("edit", prompt="append"):
                    mount.sh(f"echo {word} >> {project.small}/file")
                mount.sh(f"echo between >> {project.small}/file")
            public.run(["touch", f"{project.small}/new"])
            assert [len(task.changes) for task in public.tasks()] == [1, 1]
            costs.append([cost(public.tasks), cost(lambda: list(public.patches(task=1)))])
        mount.unmount()
    for (few_queries, few_rows), (queries, rows) in zip(*costs, strict=True):
        assert queries == few_queries
        assert 0 < rows <= 2 * few_rows


def test_a_merge_of_one_file_lists_only_the_directories_above_it(project, cost):
    queries = []
    for others in (10, 2000):
        workspace = project(others)
        workspace.fork("old", at="start")
        with Workspace.open(name=f"{workspace.branch.workspace}/old") as fork:
            queries.append(cost(lambda: fork.merge("main", f"{project.small}/file"))[0])
            assert [change.path for change in fork.diff("start")] == [f"/{project.small}/file"]
    assert queries[0] == queries[1]


def test_edits_of_many_files_take_few_queries(project, cost):
    workspace = project(1000)
    assert cost(lambda: list(workspace.patches("start")))[0] < 30
    assert cost(lambda: workspace.restore("start", "."))[0] < 70
    undo = cost(workspace.undo)
    assert workspace.diff("end") == []
    workspace.restore("start", ".")
    rollback = cost(lambda: workspace.rollback("end"))
    assert undo[1] <= 2 * rollback[1]


def test_an_undo_after_another_write_reads_about_as_much_as_the_edit_did(project, cost, machine):
    (machine.scratch / "later").mkdir()
    (machine.scratch / "later/later.txt").write_text("later\n")
    workspace, edits = project(1000), []
    restore = cost(lambda: edits.append(workspace.restore("start", ".")))
    workspace.import_(machine.scratch / "later")
    undo = cost(lambda: workspace.undo(edits[0].version))
    assert [change.path for change in workspace.diff("end")] == ["/later.txt"]
    assert 10 * undo[1] <= 13 * restore[1], (undo, restore)
