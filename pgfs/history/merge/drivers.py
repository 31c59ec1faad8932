"""Merge drivers, which say how to merge a file that both sides changed. They come from .pgfsmerge and --driver."""

import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pgfs.errors import PgfsError, UsageError
from pgfs.model import paths
from pgfs.model.edits import Driver
from pgfs.policy.globs import Globs

RULES_FILE = b"/.pgfsmerge"
BUILT_IN = ("text", "union", "json", "ours", "theirs", "binary")
"""file_merge.py runs each of these, and the help of `pgfs merge` lists them."""

_NAMES = ", ".join(BUILT_IN)
_COMMAND_SECONDS = 600
_PLACEHOLDER = re.compile("%[OABP%]")


class Drivers:
    """Maps paths to drivers. The last matching rule wins, and the caller's rules come after those of .pgfsmerge."""

    def __init__(self, given: Mapping[str, str | Driver]) -> None:
        self._stored: list[tuple[Globs, str | Driver]] = []
        self._given = [(_glob(glob), _checked(driver)) for glob, driver in given.items()]

    def read_rules(self, content: bytes) -> None:
        """Parses .pgfsmerge. It may name only built-in drivers, or anyone who can write the tree could
        run a command.
        """
        try:
            text = content.decode(json.detect_encoding(content), "surrogateescape")
        except UnicodeDecodeError:
            raise PgfsError(f"{paths.spelled(RULES_FILE)} is not valid text.", "save the file as UTF-8") from None
        self._stored = []
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if line and not line.startswith("#"):
                words = re.sub(r"\s+#.*", "", line).rsplit(None, 1)
                if len(words) < 2 or words[1].lower() not in BUILT_IN:
                    raise PgfsError(
                        f"Line {number} of {paths.spelled(RULES_FILE)} is not a glob and a built-in driver.",
                        f"write it as in `*.json json`, with one of {_NAMES}; give a command with --driver",
                    )
                self._stored.append((_glob(words[0]), words[1].lower()))

    def of(self, path: bytes) -> str | Driver:
        rules = reversed(self._stored + self._given)
        return next((driver for glob, driver in rules if glob.matches(os.fsdecode(path))), "text")


def _glob(text: str) -> Globs:
    if text.startswith("!"):
        raise UsageError(f'"{text}" cannot choose a driver.', "leave out the !; a later rule overrides an earlier")
    return Globs([text])


def _checked(driver: str | Driver) -> str | Driver:
    if callable(driver):
        return _remembering(driver)
    if not isinstance(driver, str):
        raise UsageError(f"{driver!r} is not a merge driver.", f"use a function, a command, or one of {_NAMES}")
    if driver in BUILT_IN:
        return driver
    if "%A" not in driver:
        raise UsageError(
            f'"{driver}" is neither a built-in driver nor a command that leaves its result in %A.',
            f"use one of {_NAMES}, or a command such as 'git merge-file %A %O %B'",
        )
    return _remembering(_command(driver))


def _remembering(driver: Driver) -> Driver:
    """Caches a driver's results. If the branch changes during a merge, the merge is redone while writers wait."""
    results: dict[tuple[str, bytes, bytes, bytes], bytes | None] = {}

    def merge(path: str, base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
        key = (path, base, ours, theirs)
        if key not in results:
            merged: object = driver(*key)
            if merged is not None and not isinstance(merged, bytes | bytearray):
                raise UsageError(
                    f"The merge driver for {path} returned {type(merged).__name__}, so nothing was changed.",
                    "return the merged bytes, or None for a conflict",
                )
            results[key] = None if merged is None else bytes(merged)
        return results[key]

    return merge


def _command(template: str) -> Driver:
    def merge(path: str, base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
        raw = paths.in_tree(path)
        with tempfile.TemporaryDirectory(prefix="pgfs-merge-") as scratch:
            words = {"%P": shlex.quote(os.fsdecode(raw[1:])), "%%": "%"}
            files = {mark: Path(scratch, mark[1], os.fsdecode(paths.split(raw)[1])) for mark in ("%O", "%A", "%B")}
            for (mark, file), content in zip(files.items(), (base, ours, theirs), strict=True):
                file.parent.mkdir()
                file.write_bytes(content)
                words[mark] = shlex.quote(str(file))
            line = _PLACEHOLDER.sub(lambda match: words[match[0]], template)
            try:
                # The driver's output goes to stderr, so that it cannot mix with pgfs's own output.
                done = subprocess.run(line, shell=True, stdin=subprocess.DEVNULL, stdout=2, timeout=_COMMAND_SECONDS)
            except subprocess.TimeoutExpired:
                fault = f"took more than {_COMMAND_SECONDS} seconds"
            else:
                if done.returncode in (126, 127) or not 0 <= done.returncode <= 128:
                    fault = f"could not run, or was killed (status {done.returncode})"
                elif done.returncode or files["%A"].is_file():
                    return None if done.returncode else files["%A"].read_bytes()
                else:
                    fault = "left no file at %A"
        raise PgfsError(f"The merge driver for {path} {fault}, so nothing was changed.", f"try it by hand: {template}")

    return merge
