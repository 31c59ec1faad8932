"""How the daemon ends, what a bug in it costs, and whom it lets in."""

import errno
import hashlib
import mmap
import os
import pwd
import signal
import stat
import subprocess
import sys
import uuid

import pytest

from tests.support import crashes
from tests.support.harness import PGFS, is_running, mounted_paths, wait_until
from tests.support.outcomes import append_lines, errno_of, lines

_BUG = "from pgfs.vfs.metadata import Metadata; Metadata.set_xattr = lambda *_: 1 / 0"
_AS_ANOTHER_USER = """
import os, socket, sys

os.chdir(sys.argv[2])
os.setuid(int(sys.argv[1]))
with socket.socket(socket.AF_UNIX) as connection:
    try:
        connection.connect("control.sock")
        connection.sendall(b'{"type": "Describe"}\\n')
        print(connection.recv(1000).decode() or "hung up")
    except PermissionError:
        print("denied")
    except ConnectionError:
        print("hung up")
"""


@pytest.mark.parametrize("committer_gets", [signal.SIGTERM, signal.SIGKILL])
def test_sigterm_drains_and_unmounts(mount, committer_gets):
    (mount / "mapped").write_bytes(b"old")
    with (mount / "mapped").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:] = b"new"
        append_lines(mount / "journal", range(500))
        os.kill(crashes.helper(mount.pid, "committer"), committer_gets)
        os.kill(mount.pid, signal.SIGTERM)
        wait_until(lambda: not is_running(mount.pid))
    assert mount.path not in mounted_paths()
    for name, content in (("journal", lines(range(500)).strip()), ("mapped", "new")):
        assert mount.machine.psql(f"select convert_from(pgfs.read('{mount.workspace}', '/{name}'), 'utf8')") == content


def test_all_of_a_large_write_is_committed_when_unmount_returns(mount):
    data = os.urandom(96 << 20)
    (mount / "large").write_bytes(data)
    mount.unmount()
    stored = mount.machine.psql(f"select size from pgfs.tree('{mount.workspace}')")
    assert int(stored) == len(data)
    mount.mount()
    assert hashlib.sha256((mount / "large").read_bytes()).digest() == hashlib.sha256(data).digest()


def test_a_bug_in_a_handler_fails_only_that_call(machine):
    path = machine.scratch / "work"
    command = [*PGFS, "mount", path, "--foreground", "-w", f"test-{uuid.uuid4().hex[:12]}"]
    environment = machine.environment | machine.patching_daemons(_BUG)
    daemon = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    machine.daemons.append(daemon.pid)
    assert daemon.stdout.readline().startswith("Mounted")
    (path / "a").write_text("before")
    assert errno_of(os.setxattr, path / "a", "user.note", b"x") == errno.EIO
    (path / "b").write_text("after")
    assert machine.run("-C", path, "cat", "now", "b").stdout == "after"
    machine.run("unmount", path)
    log = daemon.communicate(timeout=60)[1]
    assert daemon.returncode == 0
    assert "setxattr failed" in log
    assert "ZeroDivisionError" in log


def test_only_the_owner_can_use_the_control_socket_or_read_the_spool(new_machine):
    new_machine.home.mkdir(mode=0o755)
    mount = new_machine.mount(umask=0)
    (mount / "a").write_text("secret")
    (control,) = new_machine.home.glob("mounts/*/control.sock")
    (spooled,) = crashes.spool_files(new_machine.home)
    for path in (control, *control.parents[:2], spooled, *spooled.parents[:3]):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    if os.geteuid() == 0:
        other = pwd.getpwnam("nobody").pw_uid

        def ask(uid):
            return new_machine.execute([sys.executable, "-c", _AS_ANOTHER_USER, uid, control.parent]).stdout.strip()

        assert "Permission denied" in new_machine.execute(["cat", spooled], status=1, user=other).stderr
        assert str(mount.pid) in ask(0)
        assert ask(other) == "denied"
        control.parent.chmod(0o777)
        control.chmod(0o777)
        assert ask(other) == "hung up"


def test_a_mount_that_the_kernel_refuses_says_why_and_leaves_its_branch(own_machine):
    own_machine.mount().unmount()
    refusing = own_machine.patching_daemons("import pyfuse3\ndef refuse(*_): raise RuntimeError\npyfuse3.init = refuse")
    failed = own_machine.run("mount", own_machine.scratch / "work", env=refusing, status=1)
    assert "Cannot mount" in failed.stderr
    assert own_machine.psql("select count(*) from pgfs_data.branch") == "1"
    assert own_machine.psql("select count(*) from pgfs_data.member") == "0"
    assert own_machine.mount().sh("echo mounted > a; cat a") == "mounted\n"
