"""Short ways to ask what became of some calls."""

import os


def errno_of(action, *arguments):
    """0 if it succeeds."""
    try:
        action(*arguments)
    except OSError as error:
        return error.errno
    return 0


def append_lines(path, numbers):
    """One write for each, and no fsync."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    try:
        for number in numbers:
            os.write(descriptor, lines([number]).encode())
    finally:
        os.close(descriptor)


def lines(numbers):
    """Their length divides a page, so the kernel splits none of them into two writes."""
    return "".join(f"{number:07}\n" for number in numbers)


def logged(mount, kind):
    return mount.sql(f"select count(*) from pgfs.operations where workspace = :ws and kind = '{kind}'")[0]["count"]


def backlog(mount):
    return mount.json("status")["mounts"][0]["backlog"]
