"""init and eject."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from msgspec.structs import replace

from pgfs.api.mounts import mounting
from pgfs.api.transfer.adoption import init
from pgfs.api.transfer.ejection import eject
from pgfs.daemon import registry
from pgfs.errors import PgfsError
from pgfs.store import workspaces
from tests.support.handles import Workspace
from tests.support.harness import mounted_paths
from tests.transfer.samples import awkward_tree, kept

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def project(scratch, connection):
    return awkward_tree(scratch / f"project-{uuid.uuid4().hex[:8]}")


@pytest.fixture
def copies(project, connection):
    """The workspaces that are named after the project."""
    return lambda: [
        branch.workspace
        for branch in connection.call(workspaces.branches(connection.database))
        if branch.workspace.startswith(project.name)
    ]


def kill_at(machine, point, *arguments):
    script = Path(__file__).with_name("killed.py")
    machine.execute([sys.executable, "-P", script, *point.split(), *arguments], status=-signal.SIGKILL)


def upon(word, action, times=1):
    """Progress that acts when a phase of the work begins."""
    was_in_phase = False

    def show(line):
        nonlocal was_in_phase, times
        if line.startswith(word) and not was_in_phase and times:
            times -= 1
            action()
        was_in_phase = line.startswith(word)

    return show


@contextlib.contextmanager
def writing_to(path):
    with path.open("a") as file:
        process = subprocess.Popen(["sleep", "100"], stdout=file, cwd="/", start_new_session=True)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def test_a_project_is_adopted_and_given_back(project, scratch, copies):
    before = kept(project)
    assert init(project, dry_run=True).entries == len(before) - 1
    assert (os.listdir(scratch), copies()) == ([project.name], [])

    os.chdir(project)
    done = init()
    assert project in mounted_paths()
    assert kept(".") == kept(project) == kept(done.original) == before
    assert os.path.samefile(".", project)
    assert init(project).already_done
    assert init(done.original).already_done
    with pytest.raises(PgfsError, match="in the original that init set aside") as refusal:
        Workspace.open(Path(done.original, "empty directory"))
    assert shlex.split(refusal.value.hint) == ["cd", str(project / "empty directory")]
    with Workspace.open(project) as workspace:
        assert [(s.name, s.version) for s in workspace.history().savepoints()] == [("init", done.version)]
        assert workspace.history().check().problems == []

    (project / "new").write_text("work")
    with pytest.raises(PgfsError, match="only a part"):
        eject(project / "empty directory")
    assert eject(project, dry_run=True).entries == len(before)
    with writing_to(project / "log") as process:
        with pytest.raises(PgfsError, match=f"in use by sleep .pid {process.pid}"):
            eject(project)
        after = kept(project)
        assert eject(".", force=True).omissions == []
    assert project not in mounted_paths()
    assert kept(".") == kept(project) == after
    assert eject(project).already_done
    assert sorted(os.listdir(scratch)) == [project.name, Path(done.original).name]
    assert (copies(), registry.read(registry.key_of(project))) == ([project.name], None)


def test_what_is_written_meanwhile_is_not_lost(project):
    def edit():
        (project / "program").write_text("edited")
        (project / ".env").unlink()
        (project / "late").write_text("1")

    done = init(project, progress=upon("Verifying", edit))
    assert kept(project) == kept(done.original)
    assert (project / "program").read_text() == "edited"
    eject(project, progress=upon("Verifying", lambda: (project / "late").write_text("2")))
    assert (project not in mounted_paths(), (project / "late").read_text()) == (True, "2")


def test_init_backs_out_if_it_cannot_finish(project, scratch, copies, monkeypatch):
    def grow():
        for place in scratch.iterdir():
            with contextlib.suppress(OSError), open(place / "program", "r+") as file:
                file.write(uuid.uuid4().hex)

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(PgfsError, match="program differed"):
        init(project, progress=upon("Verifying", grow, times=100))
    before = kept(project)
    with pytest.raises(KeyboardInterrupt):
        init(project, progress=upon("Verifying", interrupt))
    mount = mounting.mount_record
    monkeypatch.setattr(mounting, "mount_record", lambda it, *rest: mount(replace(it, options=("no_such",)), *rest))
    with pytest.raises(PgfsError, match="no_such"):
        init(project)
    assert (kept(project), os.listdir(scratch), copies()) == (before, [project.name], [])
    assert registry.read(registry.key_of(project)) is None


def test_init_notices_a_copy_that_differs(project, connection, copies):
    """A chunk is stored once, so a damaged one stands in for what the import sends."""

    def damage():
        connection.call(
            connection.database.fetch(
                "insert into pgfs_data.chunk select id, sha256('SECRET=1\n'), 'SECRET=2\n' from pgfs_data.workspace"
                " where name = $1 on conflict (workspace, hash) do update set data = excluded.data",
                project.name,
            )
        )

    before = kept(project)
    with pytest.raises(PgfsError, match="damaged"):
        init(project, progress=upon("Committing", damage))
    assert (kept(project), copies()) == (before, [])


def test_init_refuses_what_it_cannot_adopt(project, scratch, machine, new_workspace, copies):
    for arguments, fault in [
        ((scratch / "missing",), "does not exist"),
        ((project / "program",), "not a directory"),
        ((machine.home,), "keeps its own data"),
        ((project, new_workspace().branch.workspace), "already"),
        ((project, "name/branch"), "branch is main"),
    ]:
        with pytest.raises(PgfsError, match=fault):
            init(*arguments, dry_run=True)
    with writing_to(project / "program") as process, pytest.raises(PgfsError, match=f"sleep .pid {process.pid}"):
        init(project)
    (project / ".pgfs-layer").mkdir()
    with pytest.raises(PgfsError, match="sandbox's files"):
        init(project)
    (project / ".pgfs").mkdir()
    with pytest.raises(PgfsError, match="shows its past"):
        init(project)
    assert (os.listdir(scratch), copies()) == ([project.name], [])


def test_init_and_eject_can_be_killed_anywhere(project, scratch, machine, copies):
    """Each run starts from what the one before it left."""
    before, original = kept(project), project.with_name(project.name + ".pgfs-original")
    for point in [
        "call Ingest.add_range",
        "call _batches",
        "return rename_no_replace",
        "call _erase_copy",
        "call _mount_first",
    ]:
        kill_at(machine, point, "init", project)
        assert kept(original if original.exists() else project) == before, point
    (original / "later").write_text("from a shell that moved along")
    before = kept(original)
    kill_at(machine, "call _PollLikeSelector.unregister", "init", original)  # its daemon is still starting
    init(project)
    assert (kept(project), kept(original), copies()) == (before, before, [project.name])

    (project / "work").write_text("only in the mount")
    after = kept(project)
    for point in ["call DirectoryWriter._fill", "call unmount_record"]:
        kill_at(machine, point, "eject", project)
        assert kept(project) == after, point
    for point in ["return unmount_record", "call _finished"]:
        kill_at(machine, point, "eject", project)
    assert not eject(project).already_done
    assert (project not in mounted_paths(), kept(project)) == (True, after)
    assert sorted(scratch.iterdir()) == [project, original]


def test_init_and_eject_leave_files_in_the_bare_directory_alone(machine, api):
    mount = machine.mount()
    (mount / "file").write_text("in the workspace")
    mounting.unmount(mount)
    mount.path.chmod(0o755)
    (mount / "file").write_text("beneath the mount")
    with pytest.raises(PgfsError, match="holds files"):
        eject(mount)
    with pytest.raises(PgfsError, match=f"belongs to {mount.workspace}/main"):
        init(mount)
    assert init(mount, force=True, dry_run=True).entries == 1
    assert (mount / "file").read_text() == "beneath the mount"
    (mount / "file").unlink()
    eject(mount)
    assert (mount / "file").read_text() == "in the workspace"
