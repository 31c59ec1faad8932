"""Commands that go back to a tree in which a rule for paths has thinned some files."""

import os

import pytest

import pgfs
from tests.support.consoles import Console

THEN = """
    git init -q; mkdir -p __pycache__ node_modules/a node_modules/own .venv/lib/__pycache__
    echo old > app.py; echo old > __pycache__/app.pyc; ln __pycache__/app.pyc __pycache__/link.pyc
    echo old > node_modules/a/index.js; echo same > node_modules/a/package.json; echo own > node_modules/own/index.js
    touch package-lock.json .venv/pyvenv.cfg; echo old > .venv/lib/__pycache__/lib.pyc; git add node_modules/own
"""
NOW = """
    echo new > app.py; echo newer > __pycache__/app.pyc; rm node_modules/a/index.js .venv/lib/__pycache__/lib.pyc
    echo new > node_modules/a/index.js
"""
LEFT_OUT = [
    "/.venv/lib/__pycache__/lib.pyc", "/__pycache__/app.pyc", "/__pycache__/link.pyc", "/node_modules",
    "/node_modules/a/index.js",
]  # fmt: skip
REST = {"app.py": "old\n", "node_modules/own/index.js": "own\n", "package-lock.json": "", ".venv/pyvenv.cfg": ""}


def files(top):
    found = {}
    for directory, below, names in os.walk(top):
        below[:] = [name for name in below if name != ".git"]
        for name in names:
            with open(path := os.path.join(directory, name)) as file:
                found[os.path.relpath(path, top)] = file.read()
    return found


@pytest.fixture
def ws(mount, api):
    with pgfs.open(mount) as opened:
        opened.set_retention(paths={"__pycache__/": 0, "node_modules/": 0})
        yield opened


def thinned(mount, ws):
    """A moment, and the step that ended it."""
    mount.sh(THEN)
    moment = ws.version("now")
    step = ws.run(["sh", "-ec", NOW]).step
    for savepoint in ws.savepoints():
        ws.delete_savepoint(savepoint.name)
    assert ws.gc().files == 3
    return moment, step


def test_a_rollback_leaves_them_out_and_names_them_and_can_be_undone(mount, ws):
    moment, _ = thinned(mount, ws)
    present = files(mount)
    foreseen = ws.rollback(moment, dry_run=True)
    with (mount / "__pycache__/app.pyc").open() as held:
        said = mount.run("rollback", moment).stderr
        assert held.read() == ""
    assert "3 files were left out" in said
    assert all(path in said for path in LEFT_OUT)
    assert "All of /node_modules that git does not track was left out" in said
    assert "npm ci" in said
    assert (files(mount), foreseen.left_out) == (REST, LEFT_OUT)
    assert foreseen.changes == ws.diff(foreseen.before, renames=False)
    assert "/node_modules/a/package.json" in [each.path for each in ws.deleted()]
    assert mount.sql("select size from pgfs.history(:ws, '/__pycache__/app.pyc')")[-1] == {"size": None}
    ws.undo()
    assert files(mount) == present
    ws.redo()
    ws.gc(keep=0)
    mount.remount()
    assert files(mount) == REST


def test_a_fork_and_an_export_leave_them_out_and_a_merge_does_not_take_that_for_a_deletion(mount, ws):
    moment, _ = thinned(mount, ws)
    present, scratch = files(mount), mount.machine.scratch
    assert mount.json("export", moment, scratch / "out")["left_out"] == LEFT_OUT
    assert files(scratch / "out") == REST
    with pgfs.open(name=mount.workspace, dsn=ws.create_token("write").dsn) as writer:
        assert writer.fork("then", at=moment).left_out == LEFT_OUT
    fork = mount.machine.mount("fork", "-w", f"{mount.workspace}/then")
    assert files(fork) == REST
    fork.sh("echo 1 > found")
    ws.merge("then")
    assert files(mount) == present | {"found": "1\n"}
    assert mount.json("drill", moment)["passed"]


def test_an_edit_leaves_them_as_they_are(mount, ws):
    moment, step = thinned(mount, ws)
    expected = files(mount) | {"app.py": "old\n"}
    for edit in (lambda: ws.restore(moment, "."), lambda: ws.revert(step)):
        done = edit()
        assert (files(mount), done.left_out) == (expected, LEFT_OUT)
        assert "npm ci" in done.warnings[-1]
        ws.undo(done.version)


def test_a_step_from_before_such_a_rollback_can_be_reverted(mount, ws):
    mount.sh("mkdir -p node_modules/a; echo 1 > node_modules/a/index.js; echo 1 > app.py; pgfs savepoint first")
    step = ws.run(["sh", "-ec", "echo 2 > node_modules/a/index.js; mv node_modules/a node_modules/b; echo 2 > app.py"])
    mount.sh("touch mark")
    moment = ws.version("now")
    mount.sh("echo 3 > node_modules/b/index.js")
    ws.gc(keep=0, paths=["node_modules/"])
    assert "/node_modules" in ws.rollback(moment).left_out
    assert "/node_modules" in ws.revert(step.step).left_out
    assert files(mount) == {"app.py": "1\n", "mark": ""}


def test_the_undo_of_a_deletion_brings_no_part_of_an_installation_back(mount, ws):
    mount.sh(THEN + "git rm -qr --cached node_modules; mkdir kept; echo 1 > kept/f")
    step = ws.run(["sh", "-ec", "rm -r kept node_modules/own; rm -r node_modules"]).step
    for savepoint in ws.savepoints():
        ws.delete_savepoint(savepoint.name)
    ws.gc(keep=0, paths=["node_modules/a/index.js"])
    assert "/node_modules" in ws.undo(f"step:{step}").left_out
    assert ((mount / "kept/f").exists(), (mount / "node_modules").exists()) == (True, False)


def test_the_undo_of_an_edit_and_the_console_name_them(mount, ws):
    empty = ws.version("now")
    mount.sh(THEN)
    moment = ws.version("now")
    ws.restore(empty, "__pycache__", "app.py")
    ws.gc()
    assert ws.undo().left_out == ["/__pycache__/app.pyc", "/__pycache__/link.pyc"]
    assert (os.listdir(mount / "__pycache__"), (mount / "app.py").read_text()) == ([], "old\n")
    mount.sh("echo new > app.py")
    with Console(mount.machine, "-C", mount.path) as console:
        assert "2 files were left out" in console.get("/rollback", to=moment).text
        assert "/__pycache__/app.pyc" in console.confirm("/rollback", to=moment).text
    assert (mount / "app.py").read_text() == "old\n"
