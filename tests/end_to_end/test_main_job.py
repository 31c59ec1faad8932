"""Wreck a real project, and get it back."""

import errno
import os
import sys
import sysconfig
import time

import pytest

from pgfs.model import clock
from tests.support.trees import returning, snapshot

pytestmark = pytest.mark.fresh_processes


def test_a_wrecked_project_comes_back_and_stays(new_machine):
    mount = new_machine.mount("project")
    library = sysconfig.get_path("stdlib")
    mount.sh(f"""
        mkdir src && cp -a {library}/email {library}/asyncio {library}/json src/
        echo SECRET=1 > .env && chmod 600 .env && printf '.env\\n.venv\\n' > .gitignore
        ln src/json/tool.py hard && ln -s src/json soft && mkdir -m 700 empty
        git init -q && git add -A && git commit -qm first
        {sys.executable} -m venv .venv
    """)
    before = snapshot(mount)
    assert len(before) > 1000
    mount.sh("pgfs savepoint good && rm -rf ./* ./.[a-z]*")
    assert os.listdir(mount) == []

    with returning(mount, before, outputs=[path for path in before if "/site-packages/" in path]):
        mount.sh("pgfs rollback")
    restored = snapshot(mount)
    mount.remount()
    assert snapshot(mount) == restored
    mount.unmount()
    new_machine.run("server", "stop")
    mount.mount()
    assert snapshot(mount) == restored

    assert mount.sh("git fsck --strict --no-progress 2>&1; git status --short") == ""
    assert mount.sh(".venv/bin/python -m pip --version").startswith("pip ")
    mount.check()


def test_what_was_looked_for_while_it_was_gone_comes_back(mount):
    """The kernel caches that a name is absent. From 6.19 to early 7.1, it goes on doing so when told otherwise."""
    mount.sh("mkdir src lib && echo one > notes && echo two > src/a && echo three > lib/b && pgfs savepoint good")
    for command in ("rollback good", "restore good notes src lib"):
        mount.sh("rm -r notes src lib/b")
        assert not any((mount / name).exists() for name in ("notes", "src/a", "lib/b"))
        mount.run(*command.split())
        assert mount.sh("cat notes src/a lib/b") == "one\ntwo\nthree\n"


def test_a_repository_comes_back_on_a_machine_without_ca_certificates(machines, server):
    machine = machines(*server, SSL_CERT_FILE="/nowhere", SSL_CERT_DIR="/nowhere")
    mount = machine.mount("work", "-w", machine.scratch.name)
    mount.sh("git init -q && echo one > a && git add a && pgfs savepoint good && echo two > a")
    assert "+two" in mount.sh("pgfs diff good")
    assert mount.sh("pgfs rollback >&2 && cat a") == "one\n"


def test_a_rollback_is_undone_by_the_command_that_it_prints(mount):
    mount.sh("echo one > a && pgfs savepoint && echo two > a && mkdir new")
    changed = snapshot(mount)
    printed = mount.sh("pgfs rollback")
    assert (mount / "a").read_text() == "one\n"
    with returning(mount, changed):
        mount.sh(printed.partition("To undo that: ")[2])


def test_the_past_is_read_only_and_stays_as_it_was(mount):
    mount.sh("echo one > a && mkdir d")
    then, moment = snapshot(mount), f"@{time.time():.6f}"
    mount.sh("echo two > a && rmdir d")
    past = mount.machine.mount("past", "-w", mount.workspace, "--at", moment)
    mount.sh("echo three > a")
    assert snapshot(past) == then
    for change in (lambda: (past / "a").write_text("x"), (past / "new").mkdir, (past / "a").unlink, (past / "d").rmdir):
        with pytest.raises(OSError, match="Read-only") as refusal:
            change()
        assert refusal.value.errno == errno.EROFS
    assert "shows the past" in past.refused("rollback", "now")
    assert past.run("cat", "now", "a").stdout == "three\n"


def test_savepoint_and_rollback_need_no_mount(mount):
    mount.sh("echo one > a")
    mount.unmount()
    mount.machine.run("-w", mount.workspace, "savepoint", "one")
    mount.mount()
    mount.sh("echo two > a")
    mount.unmount()
    mount.machine.run("-w", mount.workspace, "rollback")
    mount.mount()
    assert (mount / "a").read_text() == "one\n"


def test_savepoint_and_rollback_write_the_same_few_rows_for_any_tree(mount):
    def rows():
        tables = [
            "operation",
            "inode_version",
            "entry_version",
            "block_version",
            "chunk",
            "batch",
            "segment",
            "savepoint",
        ]
        own = "workspace = (pgfs_data.find_branch(:ws)).workspace"
        counts = ", ".join(f"(select count(*) from pgfs_data.{table} where {own}) {table}" for table in tables)
        return mount.sql(f"select {counts}")[0]

    def added(command):
        before = rows()
        mount.run(command)
        return {table: count - before[table] for table, count in rows().items() if count != before[table]}

    mount.sh("for n in $(seq 1100); do echo $n > $n; done")
    assert added("savepoint") == {"savepoint": 1}
    mount.sh("rm *")
    assert added("rollback") == {"segment": 1, "operation": 1, "batch": 1, "inode_version": 1}  # the root's new time


def test_the_kernel_is_probed_again_after_a_reboot(own_machine):
    passed = own_machine.home / "kernel-probed"
    mount = own_machine.mount()
    if not passed.exists():
        pytest.skip("this kernel fails the probe, so each mount repeats it")
    mount.unmount()
    passed.write_text("an earlier boot")
    own_machine.mount("again")
    assert passed.read_text() == clock.boot()
    os.utime(passed, (0, 0))
    own_machine.mount("once-more")
    assert passed.stat().st_mtime == 0
