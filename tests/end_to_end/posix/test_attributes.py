"""Modes, owners, times and extended attributes."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
import struct
import tempfile
from pathlib import Path

import pytest

from pgfs.model.clock import NANOSECONDS
from tests.support.calls import IS_ROOT, NOBODY, fails_with, mapped_and_closed, opened, unprivileged
from tests.support.harness import wait_until

NULL_DEVICE = os.makedev(1, 3)
RAW_SOCKETS = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)  # cap_net_raw=ep


def mode_of(path):
    return stat.S_IMODE(os.lstat(path).st_mode)


def times_of(path):
    info = os.lstat(path)
    return {"atime": info.st_atime_ns, "mtime": info.st_mtime_ns, "ctime": info.st_ctime_ns}


def is_nosuid_and_nodev(path):
    both = os.ST_NOSUID | os.ST_NODEV
    return os.statvfs(path).f_flag & both == both


def store_through_a_mapping(path):
    with mapped_and_closed(path, 1) as memory:
        memory[0] = b"y"


def test_a_new_file_has_the_callers_owner_and_umask(here):
    previous = os.umask(0o027)
    try:
        with unprivileged():
            (here / "file").touch()
            (here / "directory").mkdir()
            os.mkfifo(here / "fifo")
            (here / "link").symlink_to("file")
            caller = (os.geteuid(), os.getegid())
    finally:
        os.umask(previous)
    modes = {path.name: mode_of(path) for path in here.iterdir()}
    assert modes == {"file": 0o640, "directory": 0o750, "fifo": 0o640, "link": 0o777}
    assert {(p.lstat().st_uid, p.lstat().st_gid) for p in here.iterdir()} == {caller}


def test_modes_are_enforced_as_soon_as_they_change(here):
    with unprivileged():
        (here / "d").mkdir()
        (here / "d/a").write_text("x")
        for path, mode, call in [
            (here / "d/a", 0o200, (here / "d/a").read_text),
            (here / "d/a", 0o400, lambda: os.truncate(here / "d/a", 0)),
            (here / "d", 0o500, (here / "d/a").unlink),
            (here / "d", 0o600, (here / "d/a").stat),
            (here / "d", 0o300, lambda: os.listdir(here / "d")),
        ]:
            path.chmod(mode)
            with fails_with(errno.EACCES):
                call()
            path.chmod(0o700)
        assert (here / "d/a").read_text() == "x"


def test_only_root_gives_files_away(here):
    largest = 2**32 - 2
    with unprivileged():
        (here / "a").touch()
        with fails_with(errno.EPERM):
            os.chown(here / "a", largest, -1)
    if IS_ROOT:
        os.chown(here / "a", largest, -1)
        os.chown(here / "a", -1, largest - 1)
    info = (here / "a").stat()
    assert (info.st_uid, info.st_gid) == ((largest, largest - 1) if IS_ROOT else (os.geteuid(), os.getegid()))


def test_in_a_sticky_directory_one_removes_only_ones_own(here):
    here.chmod(0o1777)
    (here / "first").touch()
    with unprivileged():
        (here / "second").touch()
        (here / "second").unlink()
        if IS_ROOT:
            with fails_with(errno.EPERM):
                (here / "first").unlink()
    assert (mode_of(here), os.listdir(here)) == (0o1777, ["first"])


def test_a_setgid_directory_hands_down_its_group(here):
    group = 4242 if IS_ROOT else max([os.getegid(), *os.getgroups()])
    os.chown(here, -1, group)
    here.chmod(0o2777)
    with unprivileged():
        (here / "d").mkdir()
        (here / "d/a").touch()
    inherited = [(path.stat().st_gid, mode_of(path) & stat.S_ISGID) for path in (here / "d", here / "d/a")]
    assert inherited == [(group, stat.S_ISGID), (group, 0)]


_each_change = pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda path, descriptor: os.write(descriptor, b"y"), id="write"),
        pytest.param(lambda path, descriptor: os.ftruncate(descriptor, 0), id="ftruncate"),
        pytest.param(lambda path, descriptor: os.truncate(path, 5), id="truncate"),
        pytest.param(lambda path, descriptor: path.write_bytes(b""), id="O_TRUNC"),
        pytest.param(lambda path, descriptor: os.chown(path, -1, os.getegid()), id="chown"),
        pytest.param(lambda path, descriptor: os.chown(path, -1, -1), id="empty chown"),
    ],
)


@_each_change
def test_changing_a_program_takes_its_setuid_and_setgid_bits(here, change):
    with unprivileged(), opened(here / "program") as descriptor:
        os.write(descriptor, b"x")
        os.fchmod(descriptor, 0o6755)
        assert mode_of(here / "program") == 0o6755
        change(here / "program", descriptor)
    assert mode_of(here / "program") == 0o755


@pytest.mark.root
@_each_change
def test_a_change_takes_the_same_privileges_as_on_a_disk(here, shared_mount, change, request):
    """Root opens each file, so an unprivileged writer has fewer rights than the opener."""
    is_write = request.node.callspec.id == "write"

    def left_in(directory):
        found = []
        for mode, has_capabilities, writer in itertools.product(
            (0o6777, 0o4666, 0o2777, 0o777), (False, True), (contextlib.nullcontext, unprivileged)
        ):
            if is_write and has_capabilities and mode != 0o777 and writer != unprivileged:
                continue  # a listed difference: the kernel's requests are those of an empty chown
            with opened(path := directory / str(len(found))) as descriptor:
                os.write(descriptor, b"x")
                os.fchown(descriptor, NOBODY, NOBODY)
                os.fchmod(descriptor, mode)
                if has_capabilities:
                    os.setxattr(path, "security.capability", RAW_SOCKETS)
                with writer():
                    change(path, descriptor)
            found.append((oct(mode), has_capabilities, writer.__name__, oct(mode_of(path)), os.listxattr(path)))
        return found

    with tempfile.TemporaryDirectory(dir=shared_mount.machine.scratch) as disk:
        os.chmod(disk, 0o755)
        assert left_in(here) == left_in(Path(disk))


def test_setuid_bits_and_devices_have_no_effect_by_default(here, shared_mount):
    assert is_nosuid_and_nodev(here)
    with unprivileged(), fails_with(errno.EPERM):
        os.mknod(here / "null", stat.S_IFCHR | 0o666, NULL_DEVICE)
    if IS_ROOT:
        os.mknod(here / "null", stat.S_IFCHR | 0o666, NULL_DEVICE)
        with fails_with(errno.EACCES):
            (here / "null").read_bytes()
        assert user_of_a_setuid_program(shared_mount.machine, here) == 0


def test_only_root_can_give_effect_to_setuid_bits_and_devices(machine):
    if not IS_ROOT:
        assert "Only root" in machine.refused("mount", machine.scratch / "trusting", "--allow-suid")
        return
    mount = machine.mount("trusting", "--allow-suid", "--allow-dev", "--allow-other")
    largest = os.makedev(2**12 - 1, 2**20 - 1)
    os.mknod(mount / "null", stat.S_IFCHR | 0o666, NULL_DEVICE)
    os.mknod(mount / "never-opened", stat.S_IFBLK, largest)
    mount.remount()
    assert (mount / "null").read_bytes() == b""
    assert ((mount / "never-opened").is_block_device(), (mount / "never-opened").stat().st_rdev) == (True, largest)
    assert user_of_a_setuid_program(machine, mount.path) == NOBODY


def user_of_a_setuid_program(machine, directory):
    program = Path(shutil.copy(shutil.which("id"), directory))
    os.chown(program, NOBODY, NOBODY)
    program.chmod(0o4755)
    return int(machine.execute([program, "-u"]).stdout)


def test_every_time_that_the_kernel_can_express_is_kept(here, shared_mount):
    # In the first and the last second, the kernel drops the nanoseconds.
    seconds = [-(2**63) + 1, -(2**40), -(2**31) - 1, -1, 0, 2**31, 2**32, 2**34, 2**40, 2**63 - 2]
    times = [second * NANOSECONDS + nanoseconds for second in seconds for nanoseconds in (0, 1, NANOSECONDS - 1)]
    times += [-(2**63) * NANOSECONDS, (2**63 - 1) * NANOSECONDS]
    wanted = {here / str(mtime): (atime, mtime) for atime, mtime in zip(reversed(times), times, strict=True)}
    for path, pair in wanted.items():
        path.touch()
        os.utime(path, ns=pair)
    shared_mount.remount()
    assert {path: (path.stat().st_atime_ns, path.stat().st_mtime_ns) for path in wanted} == wanted
    assert len(shared_mount.run("ls", "now", here.name).stdout.splitlines()) >= len(wanted)
    assert len(shared_mount.json("ls", "now", here.name)) == len(wanted)
    assert len(shared_mount.sql(f"select mtime::text from pgfs.tree(:ws) where path ^@ '/{here.name}/'")) == len(wanted)


def test_cp_keeps_a_time_to_the_nanosecond(here, shared_mount):
    source, moment = shared_mount.machine.scratch / "source", 1_234_567_890_123_456_789
    source.write_text("content")
    os.utime(source, ns=(moment, moment))
    shared_mount.machine.execute(["cp", "-p", source, here / "copy"])
    assert (here / "copy").stat().st_mtime_ns == moment
    shared_mount.remount()
    assert (here / "copy").stat().st_mtime_ns == moment


@pytest.mark.parametrize(
    ("call", "of_the_file", "of_its_directory"),
    [
        pytest.param(lambda path: path.read_bytes(), "", "", id="read"),
        pytest.param(lambda path: path.open("r+").close(), "", "", id="open"),
        pytest.param(lambda path: path.write_bytes(b""), "mtime ctime", "", id="O_TRUNC"),
        pytest.param(lambda path: path.write_bytes(b"y"), "mtime ctime", "", id="write"),
        pytest.param(store_through_a_mapping, "mtime ctime", "", id="mmap"),
        pytest.param(lambda path: os.truncate(path, 9), "mtime ctime", "", id="truncate"),
        pytest.param(os.utime, "atime mtime ctime", "", id="touch"),
        pytest.param(lambda path: path.chmod(0o600), "ctime", "", id="chmod"),
        pytest.param(lambda path: os.chown(path, os.geteuid(), -1), "ctime", "", id="chown"),
        pytest.param(lambda path: os.setxattr(path, "user.a", b""), "ctime", "", id="setxattr"),
        pytest.param(lambda path: os.link(path, path.with_name("b")), "ctime", "mtime ctime", id="link"),
        pytest.param(lambda path: path.rename(path.with_name("b")), "ctime", "mtime ctime", id="rename"),
        pytest.param(lambda path: path.unlink(), "ctime", "mtime ctime", id="unlink"),
        pytest.param(lambda path: path.with_name("b").mkdir(), "", "mtime ctime", id="mkdir"),
    ],
)
def test_each_call_moves_the_times_that_it_should(here, call, of_the_file, of_its_directory):
    directory, file, clock = here / "d", here / "d/a", here / "clock"
    directory.mkdir()
    file.write_bytes(b"x")
    os.link(file, here / "lasting")
    before = {path: times_of(path) for path in (here / "lasting", directory)}
    latest = max(time for times in before.values() for time in times.values())
    wait_until(lambda: clock.touch() or clock.stat().st_mtime_ns > latest)
    call(file)
    moved = [" ".join(kind for kind, time in times_of(path).items() if time != before[path][kind]) for path in before]
    assert moved == [of_the_file, of_its_directory]


def test_what_is_touched_later_is_never_older(here):
    (here / "touched").touch()
    times = []
    for _ in range(200):
        (here / "written").write_bytes(b"x")
        os.utime(here / "touched")
        times += [(here / "written").stat().st_mtime_ns, (here / "touched").stat().st_mtime_ns]
    assert times == sorted(times)


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir])
def test_extended_attributes_hold_any_bytes(here, make):
    path, odd_name = here / "a", os.fsdecode(b"user.caf\xe9 \\")
    make(path)
    os.setxattr(path, "user.empty", b"", os.XATTR_CREATE)
    os.setxattr(path, odd_name, b"old")
    os.setxattr(path, odd_name, bytes(range(256)), os.XATTR_REPLACE)
    os.setxattr(path, "user.brief", b"x")
    os.removexattr(path, "user.brief")
    for error, call, *arguments in [
        (errno.EEXIST, os.setxattr, "user.empty", b"x", os.XATTR_CREATE),
        (errno.ENODATA, os.setxattr, "user.brief", b"x", os.XATTR_REPLACE),
        (errno.ENODATA, os.getxattr, "user.brief"),
        (errno.ENODATA, os.removexattr, "user.brief"),
        (errno.EOPNOTSUPP, os.setxattr, "unknown.name", b"x"),
        (errno.EINVAL, os.setxattr, "user.", b"x"),
    ]:
        with fails_with(error):
            call(path, *arguments)
    stored = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    assert stored == {"user.empty": b"", odd_name: bytes(range(256))}


def test_trusted_attributes_are_roots_alone(here):
    if IS_ROOT:
        os.setxattr(here, "trusted.note", b"x")
    with unprivileged():
        assert os.listxattr(here) == []
        with fails_with(errno.EPERM):
            os.setxattr(here, "trusted.note", b"y")
    assert os.listxattr(here) == ["trusted.note"] * IS_ROOT
