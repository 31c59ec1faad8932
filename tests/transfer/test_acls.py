"""ACLs on their way in and out, against the plain disk and GNU tar."""

import os
import subprocess
import uuid
from tarfile import REGTYPE

import pytest

from pgfs.api.transfer.import_export import export, import_
from pgfs.errors import PgfsError
from tests.support.acls import SAMPLE, rights
from tests.transfer.test_archives import archive

NARROWED = {"file": 0o640, "denied": 0o600, "plain": 0o644, "shared": 0o2750, "fifo": 0o644}
"""The modes that give nobody more than the sample's ACLs do."""


def sh(script):
    subprocess.run(["bash", "-euo", "pipefail", "-c", f"umask 022; {script}"], check=True)


def modes(top):
    return {name: (top / name).stat().st_mode & 0o7777 for name in NARROWED}


@pytest.fixture
def source(scratch):
    sh(f"mkdir source; cd source\n{SAMPLE}")
    return scratch / "source"


@pytest.fixture
def filled(new_workspace, source):
    workspace = new_workspace()
    assert import_(workspace, source).omissions == []
    return workspace


def test_init_and_eject_keep_them(machine, source):
    sh("setfacl -m u:1234:rx,d:g:4321:rx source")
    before = rights(source), os.getxattr(source, "system.posix_acl_access")
    for command in (("init", source, "-w", f"test-{uuid.uuid4().hex[:12]}"), ("eject", source)):
        assert machine.json(*command)["omissions"] == []
        assert (rights(source), os.getxattr(source, "system.posix_acl_access")) == before


def test_an_export_inherits_none_from_its_destination(filled, source, scratch):
    sh("mkdir open; setfacl -dm u:5678:rwx open; mkdir open/empty")
    for name in ("new", "empty"):
        assert export(filled.history(), "now", scratch / "open" / name).omissions == []
        assert rights(scratch / "open" / name) == rights(source)
        assert os.listxattr(scratch / "open" / name) == []


def test_gnu_tar_reads_an_export_and_without_acls_widens_no_rights(filled, source, scratch):
    export(filled.history(), "now", scratch / "out.tar")
    sh("mkdir with without; tar --acls -C with -xpf out.tar; tar -C without -xpf out.tar")
    assert rights(scratch / "with") == rights(source)
    assert modes(scratch / "without") == NARROWED


@pytest.mark.parametrize("options", ["--acls", "--xattrs", "--acls --xattrs --numeric-owner", None])
def test_an_import_reads_gnu_tars_archives_and_its_own(filled, new_workspace, source, scratch, options):
    sh(f"tar {options} -C source -cf in.tar .") if options else export(filled.history(), "now", scratch / "in.tar")
    workspace = new_workspace()
    assert import_(workspace, scratch / "in.tar").omissions == []
    export(workspace.history(), "now", scratch / "out")
    assert rights(scratch / "out") == rights(source)


@pytest.mark.root
def test_a_disk_without_acls_gets_no_wider_rights(filled, scratch):
    sh("mkdir bare; mount -t ramfs none bare")
    try:
        omissions = export(filled.history(), "now", scratch / "bare/out").omissions
        assert modes(scratch / "bare/out") == NARROWED
    finally:
        sh("umount bare")
    assert "an ACL that cannot be set there" in [omission.what for omission in omissions]


def test_odd_acls_in_an_archive(new_workspace, scratch):
    def members(**texts):
        return archive(*((name, REGTYPE, "", {"SCHILY.acl.access": text}) for name, text in texts.items()))

    workspace, rest = new_workspace(), "user::rw-,group::r--,other::r--,mask::rw-"
    for text in ("nonsense", "user::rw-", "user::rw-,user:7:r--,group::r--,other::---", f"{rest},mask:7:r--"):
        with pytest.raises(PgfsError, match="impossible ACL"):
            import_(workspace, members(file=text))
    long = ",".join(f"user:{number}:rw-" for number in range(508))
    report = import_(
        workspace, members(star=f"{rest},user:no-one:rw-:77", unknown=f"{rest},user:no-one:---", long=f"{rest},{long}")
    )
    assert [omission.count for omission in report.omissions] == [2]
    export(workspace.history(), "now", out := scratch / "out")
    assert "user:77:rw-" in rights(out)
    assert [(out / name).stat().st_mode & 0o777 for name in ("star", "unknown", "long")] == [0o664, 0o600, 0o644]


def test_a_directory_that_an_import_only_implies_inherits(filled, scratch):
    import_(filled, archive(("shared/implied/file",)))
    export(filled.history(), "now", scratch / "out")
    for name in ("system.posix_acl_access", "system.posix_acl_default"):
        assert os.getxattr("out/shared/implied", name) == os.getxattr("source/shared/inner", name)
