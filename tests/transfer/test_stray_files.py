"""Programs go on writing to a project's path while init or eject puts something else there."""

import contextlib
import errno
import os
import subprocess
import sys
import uuid

import pytest
from msgspec.structs import replace

from pgfs.api.mounts import mounting, unmounting
from pgfs.api.transfer import adoption
from pgfs.api.transfer.adoption import init
from pgfs.api.transfer.ejection import eject
from pgfs.errors import PgfsError
from pgfs.transfer import durable_io, stray_files
from tests.support.harness import mounted_paths

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def project(scratch, connection):
    (path := scratch / f"shop-{uuid.uuid4().hex[:8]}").mkdir()
    write(path, {"src/main.js": "main", "app.log": "earlier lines", "dev.db": "orders"})
    return path


def write(top, files):
    """As root can, or anyone while fusermount3 runs."""
    mode = top.stat().st_mode
    top.chmod(0o755)
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    top.chmod(mode)


def texts(top):
    return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}


def stray(project):
    return project.with_name(project.name + ".pgfs-stray")


def after(monkeypatch, module, name, action):
    """Acts once, just after that function has returned."""
    function = getattr(module, name)

    def call(*arguments, **options):
        monkeypatch.setattr(module, name, function)
        result = function(*arguments, **options)
        action()
        return result

    monkeypatch.setattr(module, name, call)


def comes_back(machine, project):
    machine.run("unmount", project)
    assert os.listdir(project) == []
    machine.run("mount", project)


@pytest.mark.parametrize(
    "moment",
    [(durable_io, "rename_no_replace"), (adoption, "_set_aside"), (mounting, "_clear_dead_mounts")],
    ids=lambda m: m[1],
)
def test_new_files_end_up_in_the_project(project, machine, monkeypatch, moment):
    new, before = {".vite/deps/_metadata.json": "{}", "src/new.js": "new"}, texts(project)
    after(monkeypatch, *moment, lambda: (project.mkdir(exist_ok=True), write(project, new)))
    assert init(project).warnings == []
    assert not stray(project).exists()
    comes_back(machine, project)
    assert texts(project) == before | new


def test_a_stray_replaces_nothing_and_one_that_is_open_keeps_all_its_bytes(project, machine, monkeypatch):
    misled, before = {"app.log": "a line", "dev.db": "empty", "dev.db-wal": "frames", "held": ""}, texts(project)
    with contextlib.ExitStack() as ending:
        writers = []

        def meanwhile():
            write(project, misled | {"notes": "new"})
            with (project / "held").open("w") as file:
                writers.append(ending.enter_context(subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=file)))

        after(monkeypatch, adoption, "_set_aside", meanwhile)
        done = init(project)
        writers[0].communicate(b"after init")
    assert str(stray(project)) in done.warnings[0]
    assert [holder.pid for holder in done.left_behind] == [writers[0].pid]
    assert texts(stray(project)) == misled | {"held": "after init"}
    comes_back(machine, project)
    assert texts(project) == before | {"notes": "new"}


def test_an_init_that_fails_puts_the_project_back_over_strays(project, monkeypatch):
    before, mount = texts(project), mounting.mount_record
    after(monkeypatch, adoption, "_set_aside", lambda: write(project, {"notes": "new", "app.log": "a line"}))
    monkeypatch.setattr(mounting, "mount_record", lambda it, *rest: mount(replace(it, options=("no_such",)), *rest))
    with pytest.raises(PgfsError, match=f"no_such.* are in {stray(project)}"):
        init(project)
    assert (texts(project), texts(stray(project))) == (before | {"notes": "new"}, {"app.log": "a line"})


def test_eject_takes_the_place_of_strays(project, monkeypatch):
    before = texts(project)
    init(project)
    after(monkeypatch, unmounting, "unmount_record", lambda: write(project, {"notes": "new", "app.log": "a line"}))
    assert str(stray(project)) in eject(project).warnings[0]
    assert project not in mounted_paths()
    assert (texts(project), texts(stray(project))) == (before | {"notes": "new"}, {"app.log": "a line"})


def test_strays_are_kept_where_rename_gives_eexist(tmp_path, monkeypatch):
    """XFS gives that for a directory that is not empty, where most filesystems give ENOTEMPTY."""
    copy, path = tmp_path / "copy", tmp_path / "project"
    copy.mkdir()
    stray_files.make_bare(path)
    write(copy, {"file": "ejected"})
    write(path, {"notes": "stray"})
    rename = os.rename

    def rename_like_xfs(*arguments):
        try:
            rename(*arguments)
        except OSError as error:
            raise OSError(errno.EEXIST if error.errno == errno.ENOTEMPTY else error.errno, error.strerror) from None

    monkeypatch.setattr(os, "rename", rename_like_xfs)
    assert stray_files.replace_bare(copy, path) == []
    assert texts(path) == {"file": "ejected", "notes": "stray"}


def test_a_later_mount_moves_strays_aside_and_says_so(own_machine):
    mount = own_machine.mount()
    (mount / "file").write_text("kept")
    for command, place in ((["--all"], "work.pgfs-stray"), ([mount.path], "work.pgfs-stray-2")):
        own_machine.run("unmount", "--all")
        write(mount.path, {"file": "stray", ".vite/cache": place})
        assert f"are in {own_machine.scratch / place}." in own_machine.run("mount", *command).stderr
        assert texts(mount.path) == {"file": "kept"}
        assert texts(own_machine.scratch / place) == {"file": "stray", ".vite/cache": place}


WRITER = """
import os, select, sys
top, number = sys.argv[1], 0
while not os.path.exists(top + ".pgfs-original"):
    pass
while not select.select([0], [], [], 0.005)[0]:
    number += 1
    try:
        os.makedirs(f"{top}/cache", exist_ok=True)
        with open(f"{top}/cache/{number}", "w") as file:
            file.write(str(number))
        print(number)
    except OSError:
        pass
"""


def test_nothing_that_a_busy_program_wrote_is_lost(project, machine):
    command = [sys.executable, "-c", WRITER, project]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/") as writer:
        machine.run("init", project)
        written = writer.communicate("")[0].split()
    comes_back(machine, project)
    found = texts(project) | texts(stray(project))
    assert written
    assert [number for number in written if found.get(f"cache/{number}") != number] == []


def test_a_dev_server_is_named_as_node(project):
    command = ["node", "-e", "console.log(); process.stdin.resume()"]
    with subprocess.Popen(command, cwd=project, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        assert [(holder.pid, holder.process) for holder in init(project).left_behind] == [(server.pid, "node")]
