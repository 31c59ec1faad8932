"""Random operations on a tree, chosen so that they often meet each other."""

import ctypes
import os
import random

MIB = 1 << 20
NAMES = ["a", "b", "c", "d", "caf\udce9", "x y"]
_libc = ctypes.CDLL(None, use_errno=True)
NOREPLACE, EXCHANGE = 1, 2


def renameat2(source, destination, flags):
    if _libc.renameat2(-100, os.fsencode(source), -100, os.fsencode(destination), flags):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _open(path, flags):
    os.close(os.open(path, flags | os.O_WRONLY | os.O_NOFOLLOW, 0o644))


def _write(path, offset, data):
    descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | (os.O_APPEND if offset is None else 0))
    try:
        os.write(descriptor, data) if offset is None else os.pwrite(descriptor, data, offset)
    finally:
        os.close(descriptor)


class Generator:
    """Each operation is a function of a root, so that it can be repeated on another tree."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def next(self, model):
        """`model` is a plain directory in the present state."""
        r = self.random
        directories, files = [""], []
        for top, subdirectories, names in os.walk(model):
            subdirectories.sort()
            inside = os.path.relpath(top, model)
            directories += [os.path.join(inside, name) for name in subdirectories]
            files += [os.path.join(inside, name) for name in sorted(names)]
        fresh = os.path.join(r.choice(directories), r.choice(NAMES))
        file, anything = r.choice(files or [fresh]), r.choice(files + directories[1:] or [fresh])
        other = r.choice([fresh, r.choice(files + directories[1:] or [fresh])])
        position = r.choice([0, r.randrange(200), r.randrange(70_000), MIB - r.randrange(100), r.randrange(3 * MIB)])
        data = r.randbytes(r.choice([1, 80, 80, 4096, 70_000]))
        mode, time = r.choice([0o700, 0o755, 0o750, 0o2755]), r.randrange(2**60)
        choices = [
            (5, lambda at: _open(at(fresh), os.O_CREAT)),
            (1, lambda at: _open(at(file), os.O_TRUNC)),
            (7, lambda at: _write(at(file), position, data)),
            (3, lambda at: _write(at(file), None, data)),
            (3, lambda at: os.truncate(at(file), position)),
            (2, lambda at: os.mkdir(at(fresh))),
            (1, lambda at: os.rmdir(at(anything))),
            (2, lambda at: os.unlink(at(file))),
            (4, lambda at: os.rename(at(anything), at(other))),
            (1, lambda at: renameat2(at(anything), at(other), EXCHANGE)),
            (1, lambda at: os.link(at(file), at(fresh), follow_symlinks=False)),
            (1, lambda at: os.symlink("/nowhere/at/all", at(fresh))),
            (1, lambda at: os.chmod(at(anything), mode)),
            (1, lambda at: os.utime(at(anything), ns=(time, time + 1), follow_symlinks=False)),
            (1, lambda at: os.setxattr(at(anything), "user.note", data[:20])),
        ]
        (action,) = r.choices([action for _, action in choices], [weight for weight, _ in choices])

        def operation(root):
            """Returns the errno, or 0."""
            try:
                action(lambda path: os.path.join(root, path))
            except OSError as error:
                return error.errno
            return 0

        return operation
