"""Up to each limit all is stored; beyond it the call is refused, and the queue moves on."""

import contextlib
import errno
import os
import random

from pgfs.config import MIB
from tests.support.calls import fails_with, opened

LARGEST_FILE = 2**50
LONGEST_PATH = 16 << 10


def test_a_name_has_at_most_255_bytes(here):
    longest, too_long = here / os.fsdecode(b"\xff" * 255), here / ("é" * 128)
    longest.touch()
    for call in (
        too_long.touch,
        too_long.mkdir,
        too_long.stat,
        lambda: too_long.symlink_to("a"),
        lambda: os.link(longest, too_long),
        lambda: os.rename(longest, too_long),
    ):
        with fails_with(errno.ENAMETOOLONG):
            call()
    assert list(here.iterdir()) == [longest]


def test_a_link_target_has_at_most_4095_bytes(here):
    os.symlink("x" * 4095, here / "longest")
    assert os.readlink(here / "longest") == "x" * 4095
    with fails_with(errno.ENAMETOOLONG):
        os.symlink("x" * 4096, here / "too-long")


def test_extended_attributes_have_at_most_64_kib_each_and_128_kib_together(here):
    value, longest_name = random.Random(0).randbytes(64 << 10), "user.".ljust(255, "n")
    rest = value[len(longest_name) + len("user.b") :]
    os.setxattr(here, longest_name, value)
    os.setxattr(here, "user.b", rest)
    for error, name, refused in [
        (errno.ERANGE, longest_name + "n", b""),
        (errno.E2BIG, longest_name, value + b"x"),
        (errno.ENOSPC, "user.b", rest + b"x"),
    ]:
        with fails_with(error):
            os.setxattr(here, name, refused)
    assert {name: os.getxattr(here, name) for name in os.listxattr(here)} == {longest_name: value, "user.b": rest}


def test_no_more_extended_attributes_are_taken_than_can_be_listed(here):
    names = [f"user.{number}".ljust(255, "n") for number in range(256)]
    for name in names:
        os.setxattr(here, name, b"")
    with fails_with(errno.ENOSPC):
        os.setxattr(here, "user.a", b"")
    assert sorted(os.listxattr(here)) == sorted(names)


def test_a_file_has_at_most_one_pebibyte(mount):
    offsets = [2**31 - 2, 2**32 - 2, 2**40 - 2, LARGEST_FILE - 4]
    with opened(mount / "huge") as descriptor:
        for offset in offsets:
            os.pwrite(descriptor, b"mark", offset)
        with fails_with(errno.EFBIG):
            os.pwrite(descriptor, b"x", LARGEST_FILE)
        with fails_with(errno.EFBIG):
            os.ftruncate(descriptor, LARGEST_FILE + 1)
        assert os.pwrite(descriptor, b"mark".rjust(4096, b"\0") + bytes(4096), LARGEST_FILE - 4096) == 4096
    mount.remount()
    with opened(mount / "huge") as descriptor:
        assert os.fstat(descriptor).st_size == LARGEST_FILE
        assert [os.pread(descriptor, 6, offset - 2) for offset in offsets] == [b"\0\0mark"] * len(offsets)
        os.ftruncate(descriptor, 2**32)
        os.ftruncate(descriptor, LARGEST_FILE)
        assert os.fstat(descriptor).st_blocks * 512 < MIB
    read = [f"encode(pgfs.read(:ws, '/huge', 'now', {offset}, 4), 'escape')" for offset in offsets]
    assert mount.sql(f"select array[{', '.join(read)}] found")[0]["found"] == [
        "mark",
        r"ma\000\000",
        r"\000" * 4,
        r"\000" * 4,
    ]


@contextlib.contextmanager
def bottom_of(top, names, create=False):
    """One step at a time, since the kernel takes no path of 4,096 bytes or more."""
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(opened(top, os.O_RDONLY))
        for name in names:
            if create:
                os.mkdir(name, dir_fd=directory)
            directory = stack.enter_context(opened(name, os.O_RDONLY, dir_fd=directory))
        yield directory


def test_a_path_has_at_most_16_kib_though_that_outgrows_an_index_row(mount):
    generator = random.Random(0)
    names = [b"d"] * 128 + [generator.randbytes(128).hex()[1:] for _ in range(61)] + [b"\xff" * 255]
    longest = "n" * 255
    assert sum(1 + len(name) for name in [*names, longest]) == LONGEST_PATH
    with bottom_of(mount, names, create=True) as directory, opened("file", dir_fd=directory) as descriptor:
        for _ in range(20):
            os.write(descriptor, b"deep")
        inside = {"src_dir_fd": directory, "dst_dir_fd": directory}
        os.mkdir("e", dir_fd=directory)
        os.rename("file", longest, **inside)
        too_long = f"e/{longest[1:]}"
        for call in (
            lambda: os.mkdir(too_long, dir_fd=directory),
            lambda: os.open(too_long, os.O_CREAT, dir_fd=directory),
            lambda: os.link(longest, too_long, **inside),
            lambda: os.rename(longest, too_long, **inside),
        ):
            with fails_with(errno.ENAMETOOLONG):
                call()
    mount.remount()
    found = mount.sql("select octet_length(pgfs.read(:ws, path)) size from pgfs.tree(:ws) where kind = 'file'")
    assert found == [{"size": 80}]

    # Moving a directory does not look at what is beneath it, and all of that stays usable.
    os.rename(mount / "d", mount / "longer")
    with bottom_of(mount, ["longer", *names[1:]]) as directory:
        with opened(longest, os.O_RDWR | os.O_APPEND, dir_fd=directory) as descriptor:
            os.write(descriptor, b"er")
            assert os.pread(descriptor, 100, 0) == b"deep" * 20 + b"er"
        os.rename(longest, mount / "rescued", src_dir_fd=directory)
    mount.sh("rm -r longer")
    assert os.listdir(mount) == ["rescued"]


def test_runaway_nesting_stops_at_1024_levels_and_can_be_rolled_back(mount):
    mount.run("savepoint")
    path = mount.path
    for _ in range(1024):
        (path := path / "a").mkdir()
    with fails_with(errno.ENAMETOOLONG):
        (path / "a").mkdir()
    mount.run("rollback")
    assert os.listdir(mount) == []


def test_a_full_directory_takes_no_new_name(machine):
    """With the limit lowered from a million, which would take minutes to reach."""
    lowered = machine.patching_daemons("from pgfs.vfs import namespace; namespace.MAX_ENTRIES = 3")
    top = machine.mount("crowded", env=lowered)
    top.sh("mkdir d; touch a b d/c")
    for call in ((top / "c").touch, lambda: os.link(top / "a", top / "c"), lambda: (top / "d/c").rename(top / "c")):
        with fails_with(errno.ENOSPC):
            call()
    top.sh("mv a renamed; mv d/c b")
    assert sorted(os.listdir(top)) == ["b", "d", "renamed"]
