"""Directories, links and renames."""

import errno
import os
import socket
import stat

import pytest

from tests.support.calls import fails_with, opened
from tests.support.random_operations import EXCHANGE, NOREPLACE, renameat2
from tests.support.trees import snapshot


def links(*paths):
    return [os.lstat(path).st_nlink for path in paths]


def test_names_and_link_targets_may_hold_any_bytes(here, shared_mount):
    names = [b"a%cz" % byte for byte in range(1, 256) if byte != ord("/")]
    names += [b"caf\xe9", "café".encode(), "cafe\u0301".encode(), rb"caf\xe9", b"\xed\xa0\x80", b"...", b" ", b"-"]
    top = os.fsencode(here)
    for name in names:
        os.symlink(name + b"//\xff/", os.path.join(top, name))
    shared_mount.remount()
    assert sorted(os.listdir(top)) == sorted(names)
    assert [os.readlink(os.path.join(top, name)) for name in names] == [name + b"//\xff/" for name in names]
    spelled = shared_mount.sql(f"select path from pgfs.tree(:ws) where path ^@ '/{here.name}/'")
    assert len({row["path"] for row in spelled}) == len(names)


def test_a_symlink_may_come_before_its_target(here):
    (here / "link").symlink_to("later/file")
    with fails_with(errno.ENOENT):
        (here / "link").stat()
    (here / "later").mkdir()
    (here / "link").write_text("through")
    assert (here / "later/file").read_text() == "through"
    info = (here / "link").lstat()
    assert (info.st_mode, info.st_size) == (stat.S_IFLNK | 0o777, len("later/file"))


def test_hard_links_are_one_file(here, shared_mount):
    first, second = here / "a", here / "d/b"
    first.write_text("one")
    second.parent.mkdir()
    os.link(first, second)
    second.write_text("two")
    inode = first.stat().st_ino
    for _ in ("before", "after"):
        assert [(p.stat().st_ino, p.stat().st_nlink, p.read_text()) for p in (first, second)] == [(inode, 2, "two")] * 2
        shared_mount.remount()
    with opened(first) as descriptor:
        first.unlink()
        os.write(descriptor, b"three")
    assert (links(second), second.read_text()) == ([1], "three")
    assert shared_mount.json("log", "-n", "1")[0]["path"] == f"/{here.name}/d/b"


def test_renaming_one_link_over_another_of_the_same_file_does_nothing(here):
    (here / "a").touch()
    os.link(here / "a", here / "b")
    before = snapshot(here)
    os.rename(here / "a", here / "b")
    assert snapshot(here) == before


def test_a_directory_has_a_link_for_each_subdirectory(here):
    a, b = here / "a", here / "b"
    for path in (a, b, a / "x", a / "y", b / "z"):
        path.mkdir()
    (b / "file").touch()
    assert links(here, a, b) == [4, 4, 3]
    os.rename(a / "x", b / "x")
    assert links(a, b) == [3, 4]
    os.rename(b / "x", b / "z")
    assert links(a, b) == [3, 3]
    renameat2(a / "y", b / "file", EXCHANGE)
    assert links(a, b) == [2, 4]
    (b / "z").rmdir()
    assert links(a, b) == [2, 3]


def test_exchange_swaps_two_names_and_noreplace_keeps_what_is_there(here):
    (here / "a").write_text("file")
    (here / "b").mkdir()
    (here / "b/inside").touch()
    renameat2(here / "a", here / "b", EXCHANGE)
    assert (os.listdir(here / "a"), (here / "b").read_text()) == (["inside"], "file")
    with fails_with(errno.EEXIST):
        renameat2(here / "b", here / "a/inside", NOREPLACE)
    with fails_with(errno.ENOENT):
        renameat2(here / "b", here / "c", EXCHANGE)
    renameat2(here / "b", here / "c", NOREPLACE)
    assert sorted(os.listdir(here)) == ["a", "c"]


@pytest.mark.parametrize(
    ("call", "names", "error"),
    [
        (os.rmdir, ["full"], errno.ENOTEMPTY),
        (os.rmdir, ["file"], errno.ENOTDIR),
        (os.unlink, ["empty"], errno.EISDIR),
        (os.unlink, ["missing"], errno.ENOENT),
        (os.mkdir, ["file"], errno.EEXIST),
        (os.mkdir, ["file/below"], errno.ENOTDIR),
        (os.link, ["empty", "new"], errno.EPERM),
        (os.link, ["file", "empty"], errno.EEXIST),
        (os.rename, ["empty", "full"], errno.ENOTEMPTY),
        (os.rename, ["file", "empty"], errno.EISDIR),
        (os.rename, ["empty", "file"], errno.ENOTDIR),
        (os.rename, ["full", "full/inside/below"], errno.EINVAL),
    ],
)
def test_a_refused_call_says_why_and_changes_nothing(here, call, names, error):
    (here / "file").touch()
    (here / "empty").mkdir()
    (here / "full/inside").mkdir(parents=True)
    before = snapshot(here)
    with fails_with(error):
        call(*(here / name for name in names))
    assert snapshot(here) == before


def test_a_removed_directory_that_is_still_open_is_empty_and_takes_no_names(here):
    (here / "d").mkdir()
    with opened(here / "d", os.O_RDONLY) as directory:
        (here / "d").rmdir()
        (here / "d").mkdir()
        (here / "d/in-the-new-one").touch()
        assert (os.fstat(directory).st_nlink, os.listdir(directory)) == (0, [])
        with fails_with(errno.ENOENT):
            os.mkdir("x", dir_fd=directory)


def test_each_entry_is_seen_once_while_all_are_being_unlinked(here):
    names = [f"entry-{number}" for number in range(5000)]
    for name in names:
        os.mknod(here / name)
    seen = []
    for entry in os.scandir(here):
        seen.append(entry.name)
        os.unlink(entry.path)
    assert sorted(seen) == sorted(names)
    assert os.listdir(here) == []


def test_a_listing_has_dots_kinds_and_inode_numbers_and_is_fresh_when_rewound(here, shared_mount):
    (here / "d/sub").mkdir(parents=True)
    (here / "d/link").symlink_to("sub")
    (here / "elsewhere").mkdir()
    with opened(here / "d", os.O_RDONLY) as directory:
        kinds = {entry.name: (entry.is_symlink(), entry.inode()) for entry in os.scandir(directory)}
        assert kinds == {name: (name == "link", (here / "d" / name).lstat().st_ino) for name in ("sub", "link")}
        os.rename(here / "d", here / "elsewhere/d")
        (here / "elsewhere/d/new").touch()
        assert sorted(os.listdir(directory)) == ["link", "new", "sub"]
        assert os.stat("..", dir_fd=directory).st_ino == (here / "elsewhere").stat().st_ino
    listed = shared_mount.machine.execute(["ls", "-a", here / "elsewhere"]).stdout
    assert sorted(listed.split()) == [".", "..", "d"]


def test_a_fifo_carries_data(here):
    os.mkfifo(here / "fifo")
    with opened(here / "fifo", os.O_RDONLY | os.O_NONBLOCK) as reader, opened(here / "fifo", os.O_WRONLY) as writer:
        os.write(writer, b"through")
        assert os.read(reader, 100) == b"through"
    assert (here / "fifo").is_fifo()


def test_a_socket_takes_connections(here):
    with opened(here, os.O_RDONLY) as directory, socket.socket(socket.AF_UNIX) as server:
        short_path = f"/proc/self/fd/{directory}/socket"
        server.bind(short_path)
        server.listen()
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(short_path)
            client.send(b"through")
            with server.accept()[0] as accepted:
                assert accepted.recv(100) == b"through"
    assert (here / "socket").is_socket()
