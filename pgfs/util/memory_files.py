"""Files that exist only in memory."""

import os

_CLOSE_ON_EXEC = 1


def create(name: bytes) -> int:
    """Creates an anonymous file with memfd_create, and returns its descriptor."""
    import ctypes  # portable builds of Python, such as conda's, lack os.memfd_create

    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name, _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
