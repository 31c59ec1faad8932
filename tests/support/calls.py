"""System calls as tests make them."""

import contextlib
import ctypes
import errno
import mmap
import os

import pytest

IS_ROOT = os.geteuid() == 0
NOBODY = 65534

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


@contextlib.contextmanager
def fails_with(number):
    with pytest.raises(OSError) as caught:  # noqa: PT011
        yield
    assert errno.errorcode[caught.value.errno] == errno.errorcode[number]


@contextlib.contextmanager
def opened(path, flags=os.O_RDWR | os.O_CREAT, mode=0o644, **options):
    descriptor = os.open(path, flags, mode, **options)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def mapped_and_closed(path, length):
    """A shared mapping with no descriptor left open. Python's own mmap keeps one."""
    with opened(path, os.O_RDWR) as descriptor:
        address = _libc.mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
    assert address != ctypes.c_void_p(-1).value, os.strerror(ctypes.get_errno())
    try:
        yield (ctypes.c_char * length).from_address(address)
    finally:
        _libc.munmap(address, length)


@contextlib.contextmanager
def unprivileged():
    """Root becomes nobody for a while. Anyone else stays who they are."""
    if not IS_ROOT:
        yield
        return
    groups, group = os.getgroups(), os.getegid()
    os.setgroups([])
    os.setegid(NOBODY)
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)
