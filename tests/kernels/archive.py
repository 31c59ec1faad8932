"""Debian's kernels. apt fetches them with an index of its own, and leaves the machine's sources as they are."""

import fcntl
import functools
import lzma
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.programs import CACHE

_KERNELS = CACHE / "kernels"
_SUITES = ("bookworm", "trixie", "trixie-backports", "unstable")
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# From 6.19 the image is in linux-binary, and linux-image holds nothing.
_PACKAGE = re.compile(r"linux-(image|binary)-(\d+\.\d+\.\d+(?:-\d+|\+deb\d+(?:\+\d+)?)?-amd64)")


class Unavailable(Exception):
    pass


def fetch(version):
    """The directory of the latest kernel of a version such as 6.1, 7.0.13 or newest.

    It is named after the release, and holds `vmlinuz`, and `fuse.ko` unless FUSE is built in.
    """
    _KERNELS.mkdir(parents=True, exist_ok=True)
    lock = os.open(_KERNELS, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Debian drops old backports, so what the cache has counts too.
        known = {*_packages(), *(image.parent.name for image in _KERNELS.glob("*-amd64/vmlinuz"))}
        fitting = [name for name in known if version == "newest" or re.match(rf"{re.escape(version)}\b", name)]
        if not fitting:
            series = sorted({_numbers(name)[:2] for name in known})
            raise Unavailable(f"Debian has no {version}, only {', '.join(f'{a}.{b}' for a, b in series) or 'none'}")
        directory = _KERNELS / max(fitting, key=_numbers)
        if not directory.exists():
            _download(_packages()[directory.name], directory)
        return directory
    finally:
        os.close(lock)


def _numbers(release):
    return tuple(map(int, re.findall(r"\d+", release)))


@functools.cache
def _packages():
    """By release."""
    mirror = os.environ.get("PGFS_TEST_MIRROR") or _default_mirror()
    (_KERNELS / "apt/lists/partial").mkdir(parents=True, exist_ok=True)
    sources = [f"deb [arch=amd64 signed-by={_KEYRING}] {mirror} {suite} main\n" for suite in _SUITES]
    (_KERNELS / "apt/sources.list").write_text("".join(sources))
    if (done := _apt("apt-get", "update")).returncode:
        print(f"pgfs: going on with a list of kernels that may be incomplete:\n{done.stderr}", file=sys.stderr)
    matches = filter(None, map(_PACKAGE.fullmatch, sorted(_apt("apt-cache", "pkgnames", "linux-").stdout.split())))
    return {match[2]: match[0] for match in reversed(list(matches))}  # so linux-binary wins


def _default_mirror():
    return re.search(r'^DEF_MIRROR="(.+)"', Path("/usr/sbin/debootstrap").read_text(), re.MULTILINE)[1]


def _apt(program, *arguments, cwd=None):
    own = _KERNELS / "apt"
    places = {
        "Etc::sourcelist": own / "sources.list",
        "Etc::sourceparts": os.devnull,
        "State::lists": own / "lists",
        "State::status": os.devnull,
        "Cache": own,
    }
    options = [f"--option=Dir::{name}={place}" for name, place in places.items()]
    return subprocess.run([program, *options, *arguments], cwd=cwd, capture_output=True, text=True)


def _download(package, directory):
    print(f"pgfs: fetching {package} into {directory}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=_KERNELS) as scratch:
        if (done := _apt("apt-get", "download", package, cwd=scratch)).returncode:
            raise Unavailable(f"cannot fetch {package}: {done.stderr.strip()}")
        (unpacked := Path(scratch, "unpacked")).mkdir()
        command = ["dpkg-deb", "--fsys-tarfile", *Path(scratch).glob("*.deb")]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as dpkg, tarfile.open(None, "r|", dpkg.stdout) as files:
            for member in filter(tarfile.TarInfo.isfile, files):
                name = Path(member.name).name
                if name.startswith("vmlinuz"):
                    (unpacked / "vmlinuz").write_bytes(files.extractfile(member).read())
                elif name in ("fuse.ko", "fuse.ko.xz"):
                    module = files.extractfile(member).read()
                    (unpacked / "fuse.ko").write_bytes(lzma.decompress(module) if name.endswith("xz") else module)
        if not (unpacked / "vmlinuz").exists():
            raise Unavailable(f"{package} holds no kernel")
        unpacked.rename(directory)
