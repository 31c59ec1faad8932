"""Runs a shell script as root under another kernel, in QEMU.

The guest has no disk, no network and no shared directory, since some of Debian's kernels come without their modules.
Its RAM disk holds this checkout, this Python and the machine's own programs, each at its usual path.
"""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from pgfs.store.private_server import binaries

CHECKOUT = Path(__file__).resolve().parents[2]
_PACKAGES = """bash dash coreutils diffutils findutils grep sed tar util-linux mount procps git make fuse3 sqlite3
    inotify-tools tzdata python3-pip-whl python3-setuptools-whl"""
_FILES = ("/etc/passwd", "/etc/group", "/etc/ld.so.cache", "/usr/share/postgresql", "/usr/lib/locale/C.utf8", "/bin/sh")
_UNUSED = re.compile(
    r"^/usr/share/(doc|man|locale|info)/|/bitcode/|/llvmjit|/bin/(ruff|uvx?)$|/python3[.\d]*/(test|config-3[^/]*)/"
    r"|/site-packages/(playwright|rattler|mypyc?|botocore)/|__mypyc\.|/_duckdb"
)
_INIT = """#!/bin/bash
export PATH={programs}:/usr/bin:/usr/sbin:/bin:/sbin HOME=/root LANG=C.UTF-8 {variables}
mkdir -p /proc /sys /dev /run /root /tmp /var/tmp; chmod 1777 /tmp /var/tmp
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs devtmpfs /dev; mount -o remount,size=90% /
mkdir /dev/shm /dev/pts; mount -t tmpfs tmpfs /dev/shm; mount -t devpts devpts /dev/pts
ln -s /proc/self/fd /dev/fd; ln -s fd/0 /dev/stdin; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
ln -s /proc/self/mounts /etc/mtab; echo 127.0.0.1 localhost >/etc/hosts; busybox ip link set lo up
[ ! -e /fuse.ko ] || busybox insmod /fuse.ko
mount -t fusectl fusectl /sys/fs/fuse/connections; chmod 666 /dev/fuse
stty -onlcr; cd {checkout}
bash /script </dev/null &> >(cat)
echo $? >/dev/ttyS1; sleep 1; busybox reboot -f
"""
_QEMU = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot"]
_KVM = ["-accel", "kvm", "-cpu", "host", "-smp", "2"]
# The guest's clock counts its instructions, and skips idle time. So timeouts mean the same however slow emulation is.
_EMULATION = ["-accel", "tcg", "-cpu", "Nehalem", "-icount", "shift=0,sleep=off", "-rtc", "clock=vm"]
# Hardening and random addresses would slow emulation down.
_KERNEL_OPTIONS = "console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off init_on_alloc=0 norandmaps"


def pack(image, extra=()):
    """Writes the RAM disk. `extra` names further files and directories of this machine."""
    listed = subprocess.run(["dpkg-query", "--listfiles", *_PACKAGES.split()], capture_output=True, text=True).stdout
    files = [name for name in listed.splitlines() if name.startswith("/") and not os.path.isdir(name)]
    trees = [sys.prefix, sysconfig.get_path("stdlib"), binaries.find()[0].parent, shutil.which("busybox"), *_FILES]
    trees += [path for path in CHECKOUT.iterdir() if not path.name.startswith(".")]
    for tree in map(Path, [*trees, *extra]):
        files += map(str, [tree, *tree.rglob("*")])
    found = {}
    for name in files:
        if not _UNUSED.search(name):
            _add(Path(name), found)
    programs = [path for path in found if not path.is_symlink() and path.is_file() and _is_program(path)]
    libraries = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for name in set(re.findall(r"(/\S+) \(0x", libraries)):
        _add(Path(name), found)
    with open(image, "wb") as output:
        _archive("/", [path.relative_to("/") for path in found if path.name], output)


def _add(path, found):
    """With the directories and the symbolic links on the way to it, each before what lies below it."""
    if path.parent != path:
        directory = _add(path.parent, found)
        path = directory.parent if path.name == ".." else directory / path.name
    if path not in found:
        if not os.access(path, os.R_OK):
            return path
        found[path] = path
        if path.is_symlink():
            found[path] = _add(path.parent / path.readlink(), found)
    return found[path]


def _is_program(path):
    return os.access(path, os.X_OK) or ".so" in path.suffixes


def _archive(top, names, output):
    command = ["cpio", "--create", "--format=newc", "--null", "--quiet", "--owner=0:0"]
    subprocess.run(command, cwd=top, input=b"\0".join(map(os.fsencode, names)), stdout=output, check=True)


@functools.cache
def has_kvm(kernel):
    """Whether the kernel gets as far as missing its root. Inside a virtual machine, KVM may open and yet not work."""
    command = [*_QEMU, *_KVM, "-serial", "stdio", "-kernel", kernel / "vmlinuz", "-append", _KERNEL_OPTIONS]
    try:
        return b"Kernel panic" in subprocess.run(command, input=b"", capture_output=True, timeout=10).stdout
    except subprocess.TimeoutExpired:
        return False


def run(kernel, image, script, kvm, seconds):
    """Shows what the script prints. Returns that and its status, which is None if the guest died or ran out of time."""
    with tempfile.TemporaryDirectory(prefix="pgfs-guest-") as name:
        scratch = Path(name)
        variables = [
            f"{name}={value}" for name, value in os.environ.items() if re.match("PGFS_TEST_(SEED|LONG|EXEC)$", name)
        ]
        init = _INIT.format(
            programs=shlex.quote(f"{sys.prefix}/bin:{binaries.find()[0]}"),
            checkout=shlex.quote(str(CHECKOUT)),
            variables=shlex.join(variables),
        )
        (scratch / "init").write_text(init)
        (scratch / "init").chmod(0o755)
        (scratch / "script").write_text(script)
        for module in kernel.glob("*.ko"):
            shutil.copy(module, scratch)
        own = os.listdir(scratch)
        with open(shutil.copy(image, scratch / "initrd"), "ab") as output:  # the kernel unpacks one after the other
            _archive(scratch, own, output)
        command = [
            "timeout", "--foreground", str(seconds), *_QEMU, *(_KVM if kvm else _EMULATION), "-m", "4G",
            "-kernel", kernel / "vmlinuz", "-initrd", "initrd", "-append", _KERNEL_OPTIONS,
            "-serial", "stdio", "-serial", "file:status",
        ]  # fmt: skip
        printed = bytearray()
        with subprocess.Popen(command, cwd=scratch, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as qemu:
            while more := qemu.stdout.read1():
                printed += more
                sys.stdout.buffer.write(more)
                sys.stdout.buffer.flush()
        status = (scratch / "status").read_text().strip() if (scratch / "status").exists() else ""
        return printed.decode(errors="replace"), int(status) if status.isdigit() else None
