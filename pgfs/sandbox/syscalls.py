"""The system calls that Python lacks."""

import ctypes
import os

NEWNS, NEWUTS, NEWIPC, NEWUSER, NEWPID, NEWNET = 0x20000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
READ_ONLY, NO_SETUID, NO_DEVICES, NO_EXEC, REMOUNT = 1, 2, 4, 8, 32
BIND, MOVE, RECURSIVE, SLAVE = 0x1000, 0x2000, 0x4000, 0x80000

_AT_CWD, _AT_RECURSIVE, _MOUNT_SETATTR = -100, 0x8000, 442
_SET_DEATH_SIGNAL, _DROP_BOUND, _SET_SUBREAPER, _NO_NEW_PRIVILEGES = 1, 24, 36, 38
_DETACH, _NO_FOLLOW = 2, 8
_ANY_CHANGE = 0xFC2  # IN_MODIFY, and the creation, deletion and renaming of entries and of the directory
_CAPABILITIES_VERSION = 0x20080522
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, subject: str | None = None) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), subject)


def _control(option: int, value: int) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def watch_for_changes(directories: list[str]) -> int:
    """Returns an inotify descriptor, which becomes readable once a directory or a file in one has changed."""
    _checked(descriptor := int(_libc.inotify_init1(os.O_CLOEXEC)))
    for directory in directories:
        _checked(_libc.inotify_add_watch(descriptor, os.fsencode(directory), _ANY_CHANGE), directory)
    return descriptor


def unshare(namespaces: int) -> None:
    _checked(_libc.unshare(namespaces))


def enter(namespace: int) -> None:
    _checked(_libc.setns(namespace, 0))


def become_mounter() -> None:
    """Enters a new mount namespace. A plain user also enters a user namespace, and may mount until the next exec."""
    uid, gid = os.geteuid(), os.getegid()
    if _libc.unshare(NEWNS):
        unshare(NEWUSER | NEWNS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            with open(f"/proc/self/{name}", "wb", buffering=0) as file:
                file.write(text.encode())
    mount("none", "/", RECURSIVE | SLAVE)  # or its mounts would show everywhere


def mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    source_, target_, kind_, options_ = (os.fsencode(text) or None for text in (source, target, kind, options))
    _checked(_libc.mount(source_, target_, kind_, ctypes.c_ulong(flags), options_), kind or source)


def unmount(target: str, lazily: bool) -> None:
    _checked(_libc.umount2(os.fsencode(target), _DETACH * lazily | _NO_FOLLOW))


def make_read_only(target: str) -> None:
    """Includes all the mounts below the target."""
    change = (ctypes.c_uint64 * 4)(READ_ONLY)
    arguments = ctypes.c_long(_AT_CWD), os.fsencode(target), ctypes.c_long(_AT_RECURSIVE), change, ctypes.c_long(32)
    _checked(_libc.syscall(ctypes.c_long(_MOUNT_SETATTR), *arguments), target)


def pivot_here() -> None:
    """Makes the current directory the root of every process that had the caller's root.

    The old root is mounted over it.
    """
    _checked(_libc.pivot_root(b".", b"."))


def die_with_parent() -> None:
    _control(_SET_DEATH_SIGNAL, 9)


def adopt_orphans() -> None:
    _control(_SET_SUBREAPER, 1)


def remove_shared_memory(segment: int) -> None:
    _libc.shmctl(segment, 0, None)  # IPC_RMID


def keep_only(capabilities: set[int]) -> None:
    """Drops all other capabilities for good: neither an exec nor a setuid bit brings them back."""
    with open("/proc/sys/kernel/cap_last_cap", "rb", buffering=0) as file:
        for number in set(range(int(file.read()) + 1)) - capabilities:
            _control(_DROP_BOUND, number)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION), (ctypes.c_uint32 * 6)()
    _checked(_libc.capget(header, sets))
    kept = sets[1] & sum(1 << number for number in capabilities)
    _checked(_libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)))
    _control(_NO_NEW_PRIVILEGES, 1)


def execute(command: list[bytes]) -> None:
    """Unlike Python's, this execvp gives a script without a #! line to the shell, and imports nothing."""
    _checked(_libc.execvp(command[0], (ctypes.c_char_p * (len(command) + 1))(*command, None)))
