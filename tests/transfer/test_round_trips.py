import hashlib
import io
import os
import random
import socket
import subprocess
import tracemalloc

import pytest

from pgfs.api.reading.hashes import tree_hash
from pgfs.api.transfer.import_export import export, import_
from pgfs.errors import PgfsError
from pgfs.transfer.tar.compression import SUFFIXES
from tests.support.effort import LONG, SEED
from tests.support.handles import Workspace
from tests.support.random_operations import MIB, Generator
from tests.transfer.samples import awkward_tree, kept, random_tree


def hash_of(workspace, path=None):
    return tree_hash(workspace.history(), "now", path).hash


def holding(new_workspace, source):
    workspace = new_workspace()
    assert import_(workspace, source).omissions == []
    return workspace


def exported(workspace, place):
    assert export(workspace.history(), "now", place).omissions == []
    return place


@pytest.mark.parametrize("seed", range(SEED, SEED + 5 * LONG))
def test_export_then_import_is_the_identity(new_workspace, scratch, seed):
    source = random_tree(scratch / "source", seed)
    first = holding(new_workspace, source)
    for name in ("directory", "archive.tar"):
        copy = holding(new_workspace, exported(first, scratch / name))
        assert kept(exported(copy, scratch / f"{name}-again")) == kept(source)
        assert hash_of(copy) == hash_of(first)
        assert import_(first, scratch / name).edit.version is None


def test_a_tree_written_through_a_mount_exports_and_hashes_as_its_copy_does(mount, new_workspace, scratch):
    """Its files are layers of overwritten slices and holes, which no import makes."""
    (model := scratch / "model").mkdir()
    generator = Generator(SEED)
    with Workspace.open(mount) as workspace:
        for round_ in range(2 * LONG):
            for _ in range(120):
                operation = generator.next(model)
                assert operation(model) == operation(mount.path)
            assert kept(exported(workspace, scratch / f"directory-{round_}")) == kept(mount)
            copy = holding(new_workspace, exported(workspace, scratch / f"{round_}.tar"))
            assert kept(exported(copy, scratch / f"again-{round_}")) == kept(mount)
            assert hash_of(workspace) == hash_of(copy) == hash_of(holding(new_workspace, model))
            assert import_(workspace, scratch / f"directory-{round_}").edit.version is None
        # Over a live mount, whose kernel has cached the tree.
        import_(workspace, source := awkward_tree(scratch / "awkward"), "new/place")
        assert kept(mount / "new/place") == kept(source)


def test_awkward_files_survive_each_format(new_workspace, scratch):
    source = awkward_tree(scratch / "source")
    first = holding(new_workspace, source)
    for suffix in ("", ".tar", ".tar.zst"):
        copy = exported(holding(new_workspace, exported(first, scratch / f"a{suffix}")), scratch / f"b{suffix}-again")
        assert kept(copy) == kept(source)
        assert (copy / "sparse \udce9").stat().st_blocks * 512 < MIB


def test_gnu_tar_reads_our_archives_and_we_read_its(new_workspace, scratch):
    source, tar = awkward_tree(scratch / "source"), ["tar", "--xattrs", "--numeric-owner", "--warning=none"]
    os.utime(source / "empty", (1, 1))  # GNU tar 1.34 misreads the fraction of a time before 1970
    (unpacked := scratch / "unpacked").mkdir()
    subprocess.run(
        [*tar, "-xpf", exported(holding(new_workspace, source), scratch / "ours.tar"), "-C", unpacked], check=True
    )
    assert kept(unpacked) == kept(source)
    for version in ("0.0", "0.1", "1.0"):
        subprocess.run(
            [*tar, "--format=pax", f"--sparse-version={version}", "-Scf", "its.tar", "-C", source, "."], check=True
        )
        assert kept(exported(holding(new_workspace, "its.tar"), scratch / version)) == kept(source)
    subprocess.run(["tar", "--format=gnu", "-Scf", "its.tar", "-C", source, "."], check=True)
    plain = kept(exported(holding(new_workspace, "its.tar"), scratch / "gnu"))
    assert {p: e.get("content") for p, e in plain.items()} == {p: e.get("content") for p, e in kept(source).items()}


def test_each_suffix_names_an_archive_that_tar_knows(new_workspace, scratch):
    (scratch / "source").mkdir()
    (scratch / "source/file").write_text("text" * 1000)
    workspace = holding(new_workspace, "source")
    for suffix, kind in SUFFIXES.items():
        archive = exported(workspace, scratch / f"a{suffix}")
        assert (archive.stat().st_size < 1000) == (kind is not None)
        assert import_(workspace, io.BytesIO(archive.read_bytes())).edit.version is None
        if kind in (None, "gzip"):
            assert subprocess.check_output(["tar", "-xOf", archive, "./file"]) == b"text" * 1000


def test_a_socket_survives_a_directory_and_is_reported_for_an_archive(new_workspace, scratch):
    (scratch / "source").mkdir()
    with socket.socket(socket.AF_UNIX) as bound:
        bound.bind("source/socket")
    workspace = holding(new_workspace, "source")
    assert kept(exported(workspace, scratch / "copy")) == kept("source")
    (omission,) = export(workspace.history(), "now", io.BytesIO()).omissions
    assert omission.first_path == "/socket"


def test_a_terabyte_of_holes_costs_nothing(new_workspace, scratch):
    (scratch / "source").mkdir()
    with open("source/holes", "wb") as file:
        file.seek(1 << 39)
        file.write(b"middle")
        file.truncate(1 << 40)
    first = holding(new_workspace, "source")
    second = holding(new_workspace, exported(first, scratch / "a.tar"))
    assert hash_of(first) == hash_of(second)
    with (exported(second, scratch / "copy") / "holes").open("rb") as file:
        assert (os.pread(file.fileno(), 7, 1 << 39), file.seek(0, os.SEEK_END)) == (b"middle\0", 1 << 40)


def test_a_large_file_is_never_held_whole(new_workspace, scratch):
    (scratch / "source").mkdir()
    block, size = random.Random(SEED).randbytes(8 * MIB), 192 * MIB
    with open("source/large", "wb") as file:
        file.writelines([block] * (size // len(block)))
    workspace = new_workspace()
    tracemalloc.start()
    try:
        import_(workspace, "source")
        with open(os.devnull, "wb") as sink:
            assert export(workspace.history(), "now", sink).bytes == size
        assert tracemalloc.get_traced_memory()[1] < size // 2
    finally:
        tracemalloc.stop()


def test_an_import_goes_over_what_is_there(new_workspace, scratch):
    script = """
        mkdir -p old/{kept,was-directory} new/{kept,was-file}; cd old
        echo 1 | tee kept/only-old same edited was-file was-directory/inner linked; ln linked twin; cd ../new
        echo 2 | tee kept/only-new edited was-file/inner was-directory linked; cp -p ../old/same .
    """
    subprocess.run(["bash", "-ec", script], check=True, capture_output=True)
    workspace = holding(new_workspace, "old")
    before, preview = hash_of(workspace), import_(workspace, "new", dry_run=True).edit
    assert (hash_of(workspace), preview.version) == (before, None)
    assert import_(workspace, "new").edit.changes == preview.changes
    assert "/same" not in [change.path for change in preview.changes]
    result = exported(workspace, scratch / "result")
    assert {str(p.relative_to(result)): int(p.read_text()) for p in result.rglob("*") if p.is_file()} == {
        "kept/only-old": 1, "same": 1, "twin": 1,
        "kept/only-new": 2, "edited": 2, "was-file/inner": 2, "was-directory": 2, "linked": 2,
    }  # fmt: skip
    export(workspace.history(), f"v{preview.before}", "past", "kept")
    assert kept("past") == kept("old/kept")


def test_an_export_replaces_nothing(new_workspace, scratch):
    workspace = holding(new_workspace, random_tree(scratch / "source", SEED, 20))
    (scratch / "full").mkdir()
    for name in ("full/file", "taken.tar"):
        (scratch / name).write_text("mine")
    for name in ("full", "full/file", "taken.tar", "taken.tar/below"):
        with pytest.raises(PgfsError):
            export(workspace.history(), "now", name)
    assert [path.read_text() for path in (scratch / "taken.tar", *scratch.glob("full/*"))] == ["mine"] * 2
    (scratch / "empty").mkdir()
    assert kept(exported(workspace, scratch / "empty")) == kept("source")


@pytest.mark.parametrize("name", ["directory", "archive.tar"])
def test_an_interrupted_export_leaves_nothing(new_workspace, scratch, name):
    def interrupt(_):
        raise KeyboardInterrupt

    workspace = holding(new_workspace, awkward_tree(scratch / "source"))
    with pytest.raises(KeyboardInterrupt):
        export(workspace.history(), "now", name, progress=interrupt)
    assert os.listdir(scratch) == ["source"]


def test_the_hash_tells_trees_apart_by_what_it_covers(new_workspace, scratch):
    base = "mkdir d; printf 'a\\0\\0' > d/f; cp d/f g; ln -s g l"
    equal = ["touch -d 2001-01-01 d d/f", "ln -f d/f g", "printf a > g; truncate -s 3 g", "chmod 700 ."]
    different = [
        "printf b | dd of=g conv=notrunc", "truncate -s 4 g", "chmod +x g", "chmod 700 d", "mv g h", "mv g d",
        "ln -sf d l", "rm l; printf g > l", "mkdir e", "touch e", "mkfifo e", "rm g",
    ]  # fmt: skip
    for number, change in enumerate(["", *equal, *different, ""]):
        (place := scratch / "source" / str(number)).mkdir(parents=True)
        subprocess.run(["bash", "-ec", f"{base}; {change}"], cwd=place, check=True, capture_output=True)
    os.setxattr(place / "g", "user.note", b"")
    workspace = holding(new_workspace, "source")
    first, *others = (hash_of(workspace, str(n)) for n in range(number + 1))
    assert others[: len(equal)] == [first] * len(equal)
    assert len({first, *others}) == len(different) + 2


def test_the_hash_is_as_documented(new_workspace, scratch):
    def h(*parts):
        return hashlib.sha256(b"".join(parts)).digest()

    def n(number):
        return number.to_bytes(8)

    def s(string):
        return n(len(string)) + string

    (scratch / "source").mkdir()
    (file := scratch / "source/file").write_bytes(bytes(MIB) + b"end")
    file.chmod(0o640)
    os.setxattr(file, "user.a", b"b")
    os.symlink("file", "source/link")
    entry = h(b"entry", n(0o100640), s(h(b"file", n(MIB + 3), n(1), b"end")), s(b"user.a"), s(b"b"))
    top = h(b"directory", s(b"file"), entry, s(b"link"), h(b"entry", n(0o120777), s(b"file")))
    workspace = holding(new_workspace, "source")
    assert (hash_of(workspace), hash_of(workspace, "file")) == (top.hex(), entry.hex())


def test_chattr_flags_are_reported(new_workspace, scratch):
    (source := scratch / "source" / "directory").mkdir(parents=True)
    for name in ("flagged", "plain"):
        (source / name).touch()
    subprocess.run(["chattr", "+d", source, source / "flagged"], check=True)
    (omission,) = import_(new_workspace(), source.parent).omissions
    assert (omission.what.startswith("a chattr flag"), omission.count) == (True, 2)
