"""Checks that this machine can mount FUSE filesystems."""

import importlib.util
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from pgfs.errors import PgfsError
from pgfs.model.checks import Finding
from pgfs.model.mounts import STILL_WORKS

_DEVICE = "/dev/fuse"
_FUSE_SETTINGS = Path("/etc/fuse.conf")


def fuse_findings() -> Iterator[Finding]:
    try:
        os.close(os.open(_DEVICE, os.O_RDWR))
    except PermissionError:
        hint = f"sudo chmod 666 {_DEVICE}; in a container, start it with --device {_DEVICE} --cap-add SYS_ADMIN"
        yield Finding("FUSE device", False, f"You may not open {_DEVICE}.", hint)
    except OSError:
        hint = f"sudo modprobe fuse; in a container, start it with --device {_DEVICE} --cap-add SYS_ADMIN"
        yield Finding("FUSE device", False, f"This machine has no {_DEVICE}.", hint)
    else:
        yield Finding("FUSE device", True, _DEVICE)

    if program := shutil.which("fusermount3"):
        yield Finding("fusermount3", True, program)
    else:
        yield Finding("fusermount3", False, "fusermount3 is not installed.", "sudo apt-get install fuse3")

    if os.geteuid() != 0 and not os.path.exists("/etc/mtab"):
        cause = "There is no /etc/mtab, without which fusermount3 cannot unmount."
        yield Finding("mount table", False, cause, "sudo ln -s /proc/self/mounts /etc/mtab")

    if importlib.util.find_spec("pyfuse3"):
        yield Finding("pyfuse3", True, "installed")
    else:
        yield Finding("pyfuse3", False, "pyfuse3 is not installed.", "install pgfs again, without PGFS_NO_FUSE")


def require_fuse(options: Collection[str]) -> None:
    for finding in fuse_findings():
        if not finding.ok:
            raise PgfsError(finding.detail, f"{finding.hint}. {STILL_WORKS}")
    if os.geteuid() != 0 and ("suid" in options or "dev" in options):
        raise PgfsError(
            "Only root can enable setuid bits or devices on a mount.", "leave out --allow-suid and --allow-dev"
        )
    if os.geteuid() != 0 and "allow_other" in options:
        lines = _FUSE_SETTINGS.read_text().splitlines() if os.access(_FUSE_SETTINGS, os.R_OK) else []
        if "user_allow_other" not in map(str.strip, lines):
            raise PgfsError(
                "This machine lets only root use --allow-other.", f"add the line user_allow_other to {_FUSE_SETTINGS}"
            )
