"""POSIX ACLs in a mount, against the plain disk."""

import errno
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.acls import SAMPLE, rights
from tests.support.calls import NOBODY, fails_with, unprivileged

_CREATING = """
    mkdir {0}; cd {0}; setfacl {1} .
    for mask in 000 022 077; do
        umask $mask; touch file$mask; mkdir -p dir$mask/below; mkfifo fifo$mask; ln -s file$mask link$mask
        python3 -c "
import os, socket
os.open('private$mask', os.O_CREAT, 0o600), os.open('program$mask', os.O_CREAT, 0o4755), os.mkdir('own$mask', 0o1700)
socket.socket(socket.AF_UNIX).bind('socket$mask')"
    done
    cd ..
"""
_SCRIPTS = {
    "sample": SAMPLE,
    "inheritance": "".join(
        _CREATING.format(*each)
        for each in (("none", "-b"), ("named", "-dm u:1234:rwx,g:4321:rx"), ("plain", "-dm g::rwx,o::-"))
    ),
    "chmod": SAMPLE + "chmod 604 file; chmod g+x,u-w denied; chmod 700 shared; touch shared/new; chmod 4755 readonly",
    "removal": SAMPLE + "setfacl -b file plain; setfacl -k shared . ; setfacl -x u:daemon denied; touch shared/new",
    "mask": SAMPLE + "setfacl -m m::r file; setfacl -m m::rwx plain; setfacl --set u::rw,g::r,o::- denied",
    "moves": SAMPLE
    + "mv plain shared; ln denied shared/linked; cp file shared/copy; mv shared/inner .; sed -i 1d file",
    "copies": f"mkdir a; cd a\n{SAMPLE}\ncd ..; mkdir b c; cp -a a copy; rsync -aAX a/ b; cp -a a/plain a/shared/kept\n"
    "tar --acls -C a -c . | tar --acls -C c -xp; install -m 750 a/file a/shared/installed",
}


def sh(script, directory, **options):
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], cwd=directory, check=True, **options)


@pytest.fixture
def disk():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name)


@pytest.mark.parametrize("name", _SCRIPTS)
def test_tools_leave_the_same_rights_as_on_a_disk(here, disk, name):
    for directory in (here, disk):
        sh(_SCRIPTS[name], directory)
    assert rights(here) == rights(disk)
    assert "mask::" in rights(here)


def test_a_copy_from_the_disk_keeps_its_acl_and_so_the_groups_rights(here, disk):
    sh(f"{SAMPLE}\ncp -a . {here}", disk)
    assert rights(here) == rights(disk)
    assert "user:1234:rw-\ngroup::r--\nmask::rw-" in rights(here)


def test_the_longest_acl(here):
    sh("touch file; setfacl -m $(seq -s, -f u:%g:r 507) file", here)
    assert rights(here).count("user:") == 508
    done = subprocess.run(["setfacl", "-m", "u:600:r", here / "file"], capture_output=True, text=True)
    assert os.strerror(errno.E2BIG) in done.stderr


def test_a_plain_mode_that_is_set_as_an_acl_is_logged_as_chmod(here, shared_mount):
    sh("touch file; setfacl --set u::rw,g::-,o::- file", here)
    os.removexattr(here / "file", "system.posix_acl_access")
    query = f"select kind from pgfs.operations where workspace = :ws and path = '/{here.name}/file' order by version"
    assert shared_mount.sql(query)[-1] == {"kind": "chmod"}
    assert os.listxattr(here / "file") == []


@pytest.mark.root
@pytest.mark.parametrize(("groups", "mode"), [([], 0o775), ([4321], 0o2775)])
def test_only_a_member_of_the_group_keeps_setgid_when_setting_an_acl(here, disk, groups, mode):
    for directory in (here, disk):
        sh(f"touch file; chown {NOBODY}:4321 file; chmod 2755 file", directory)
        sh("setfacl -m u:1234:rwx file", directory, user=NOBODY, group=NOBODY, extra_groups=groups)
        assert (directory / "file").stat().st_mode & 0o7777 == mode


@pytest.mark.root
def test_acls_are_enforced_now_in_the_past_and_after_a_rollback(here, shared_mount):
    def readable(top):
        with unprivileged():
            return {
                name
                for name in ("granted", "denied", "group", "in/file")
                if os.access(top / name, os.R_OK, effective_ids=True)
            }

    sh(
        f"""mkdir in; touch granted denied group in/file; chmod 600 granted group; chgrp {NOBODY} group; chmod 700 in
        setfacl -m u:{NOBODY}:rx granted in; setfacl -m u:{NOBODY}:- denied; setfacl -m u:1234:rw group""",
        here,
    )
    assert readable(here) == {"granted", "in/file"}
    with unprivileged(), fails_with(errno.EACCES):
        (here / "granted").write_text("text")
    shared_mount.run("savepoint", "first-acls")
    # No mode changes, so only the ACLs tell the two trees apart.
    sh(f"setfacl -n -m u:{NOBODY}:- granted in; setfacl -n -x u:{NOBODY} denied; setfacl -n -m g::r group", here)
    assert readable(here) == {"denied", "group"}
    assert readable(shared_mount / ".pgfs/savepoints/first-acls" / here.name) == {"granted", "in/file"}
    shared_mount.run("rollback", "first-acls")
    assert readable(here) == {"granted", "in/file"}
    shared_mount.run("undo")
    assert readable(here) == {"denied", "group"}
    shared_mount.run("restore", "first-acls", here)
    assert readable(here) == {"granted", "in/file"}
    then = shared_mount.machine.mount("then", "-w", shared_mount.workspace, "--at", "first-acls", "--allow-other")
    assert readable(then / here.name) == {"granted", "in/file"}
    assert rights(then / here.name) == rights(here)
    then.unmount()
