"""Archives that are damaged, or whose members point elsewhere."""

import gzip
import io
import os
import tarfile
from tarfile import DIRTYPE, LNKTYPE, REGTYPE, SYMTYPE

import pytest

from pgfs.api.transfer.import_export import export, import_
from pgfs.errors import PgfsError
from tests.transfer.samples import kept


def archive(*members, content=b"new"):
    """Each is a name, and maybe a type, a link's target and extended headers."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name, *rest in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.pax_headers = *rest, *(REGTYPE, "", {})[len(rest) :]
            info.size, info.mode, info.uid, info.gid = 3 * info.isreg(), 0o755, os.geteuid(), os.getegid()
            tar.addfile(info, io.BytesIO(content))
    return io.BytesIO(stream.getvalue())


@pytest.fixture
def workspace(new_workspace, scratch):
    """It has a file beside the target, and in the target symlinks to that and to a directory of the disk."""
    (scratch / "disk").mkdir()
    workspace = new_workspace()
    import_(
        workspace,
        archive(
            ("beside/file",), ("target/up", SYMTYPE, "../beside"), ("target/out", SYMTYPE, str(scratch / "disk")),
            ("target/link", SYMTYPE, "../beside/file"), ("target/hard", LNKTYPE, "beside/file"), content=b"old",
        ),
    )  # fmt: skip
    return workspace


def test_members_that_point_elsewhere_are_refused_and_nothing_is_imported(workspace):
    before = workspace.history().version("now")
    for members, fault in [
        ([("../escaped",)], r"has \.\."),
        ([("a/../../escaped",)], r"has \.\."),
        ([("a", REGTYPE, "", {"path": "../escaped"})], r"has \.\."),
        ([("a", REGTYPE, "", {"GNU.sparse.name": "../escaped"})], r"has \.\."),
        ([("s", SYMTYPE, ".."), ("s/escaped",)], "leads through"),
        ([("s/escaped",), ("s", SYMTYPE, "..")], "leads through"),
        ([("s", SYMTYPE, ".."), ("t", LNKTYPE, "s"), ("t/escaped",)], "leads through"),
        ([(".", SYMTYPE, "..")], "not a directory"),
        ([("h", LNKTYPE, "../beside/file")], r"has \.\."),
        ([("h", LNKTYPE, "/beside/file")], "not an earlier file"),
        ([("h", LNKTYPE, "up/file")], "not an earlier file"),
        ([("d", DIRTYPE), ("h", LNKTYPE, "d")], "not an earlier file"),
        ([("s", SYMTYPE, "")], "impossible target"),
        ([("x" * 256,)], "at most 255"),
        ([("d/" * 2000 + "f",)], "too long"),
        ([("a", REGTYPE, "", {"path": "a\0b"})], "reserved"),
        ([("a", REGTYPE, "", {"mtime": "1e400"})], "impossible time"),
        ([("a", REGTYPE, "", {"uid": "-5"})], "impossible owner"),
        ([("a", REGTYPE, "", {"GNU.sparse.map": "5,3", "GNU.sparse.size": "4"})], "map of holes"),
    ]:
        with pytest.raises(PgfsError, match=fault):
            import_(workspace, archive(("harmless",), *members), "target")
    with pytest.raises(PgfsError, match="reserved"):
        import_(workspace, archive((".pgfs/file",)))
    with pytest.raises(PgfsError, match="not a directory"):
        import_(workspace, archive(("file",)), "target/up")
    assert workspace.history().version("now") == before


def test_absolute_names_and_the_trees_own_links_lead_nowhere_else(workspace, scratch):
    export(workspace.history(), "now", "before", "beside")
    members = [("/beside/new",), (f"{scratch}/disk/new",), ("up/new",), ("out/new",), ("link",), ("hard",)]
    import_(workspace, archive(*members), "target")
    export(workspace.history(), "now", "after")
    assert (sorted(os.listdir("after")), os.listdir("disk")) == (["beside", "target"], [])
    assert kept("after/beside") == kept("before")
    for (name,) in members:
        assert (file := scratch / "after/target" / name.lstrip("/")).resolve() == file
        assert file.read_text() == "new"


def test_a_damaged_archive_imports_nothing(new_workspace):
    workspace, whole = new_workspace(), archive(("a",), ("b",)).getvalue()
    packed = gzip.compress(whole)
    for damaged in [
        b"", b"text", b"text" * 1000, whole[:300], whole[:514], whole[:1024], whole[:2048], whole + whole,
        whole[:1030] + b"!" + whole[1031:], packed[:-4], packed[:-8] + bytes(8),
    ]:  # fmt: skip
        with pytest.raises(PgfsError, match="not a whole tar archive"):
            import_(workspace, io.BytesIO(damaged))
    assert workspace.history().ls("now") == []
    assert import_(workspace, io.BytesIO(packed)).entries == 2
