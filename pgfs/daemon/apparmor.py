"""Ubuntu's AppArmor limits: where fusermount3 may mount, and who may use a user namespace."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from pgfs.errors import PgfsError

USUAL_PLACES = "below /home/USER, /root, /mnt, /media, /tmp and /run/user/UID"
"""Where the profile that Ubuntu ships from 25.04 allows mounts. An administrator may have added other places."""
NAMESPACE_SETTING = "kernel.apparmor_restrict_unprivileged_userns"
NAMESPACE_HINT = (
    f"sudo sysctl {NAMESPACE_SETTING}=0 lifts that until the next boot; docs/guides/sandbox.md has lasting ways"
)

_USUAL = re.compile(r"/mnt|(/home/[^/]+|/root|/mnt|/media|/tmp|/run/user/\d+)/.+", re.DOTALL)
_PROFILES = "/etc/apparmor.d"


def confines_fusermount() -> bool:
    """Whether AppArmor enforces a profile on fusermount3.

    Only root may list the loaded profiles, so this runs the program and reads the profile of its process.
    """
    program = shutil.which("fusermount3")
    if not program or _read("/sys/module/apparmor/parameters/enabled") != "Y":
        return False
    with subprocess.Popen([program, "-V"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/") as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        return bool(re.search(r"fusermount.*\(enforce\)", _read(f"/proc/{process.pid}/attr/apparmor/current")))


def is_usual(mount_point: Path) -> bool:
    return bool(_USUAL.fullmatch(str(mount_point)))


def allowing(directory: str) -> str:
    """The shell commands that let fusermount3 mount in the directory and below it."""
    pattern = '"' + re.sub(r'[][{}*?^@"\\,]', r"\\\g<0>", directory) + '/{,**/}"'
    rules = f"mount fstype=fuse.pgfs -> {pattern}, umount {pattern},"
    return (
        f"echo {quote(rules)} | sudo tee -a {_PROFILES}/local/fusermount3 && "
        f"sudo apparmor_parser -r {_PROFILES}/fusermount3"
    )


@contextlib.contextmanager
def explaining(mount_point: Path) -> Iterator[None]:
    """Adds AppArmor's rule to an error from mounting or unmounting, if AppArmor is the likely cause."""
    try:
        yield
    except PgfsError as error:
        if os.geteuid() == 0 or is_usual(mount_point) or not confines_fusermount():
            raise
        raise PgfsError(
            f"{error.cause} AppArmor allows FUSE mounts only {USUAL_PLACES}.",
            f"allow this directory too: {allowing(str(mount_point))}",
        ) from None


def restricts_namespaces() -> bool:
    return os.geteuid() != 0 and _read("/proc/sys/" + NAMESPACE_SETTING.replace(".", "/")) == "1"


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""
