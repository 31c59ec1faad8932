"""Finds this machine's credential stores, for a sandbox to hide. Call in a thread."""

import contextlib
import glob
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from pgfs.model import credentials
from pgfs.model.credentials import SSH_AGENT, STORES

_XDG_DEFAULTS = {"XDG_CONFIG_HOME": ".config", "XDG_DATA_HOME": ".local/share", "XDG_CACHE_HOME": ".cache"}
_NEVER_HIDDEN = re.compile(r"/[^/]*|/(dev|proc|sys|usr|nix/store)/.*", re.DOTALL)
_IDENTITY_FILE = re.compile(rb'^[ \t]*IdentityFile[ \t=]+"?([~/][^"\r\n\0]*)', re.IGNORECASE | re.MULTILINE)
_LARGEST_SETTINGS = 1 << 20
_SEARCHED_ENTRIES = 500


class HiddenPaths(NamedTuple):
    hidden: set[str]
    """Includes paths that do not exist yet, since the user may log in while the sandbox runs."""
    copies: dict[str, bytes]
    """What the sandbox sees at some hidden paths: settings files without their secrets."""

    def leaves_open(self, other: "HiddenPaths") -> str | None:
        """An existing path that `other` hides and this does not, if there is one."""
        for path in sorted(other.hidden - self.hidden):
            if os.path.lexists(path) and not any(_is_within(path, top) for top in self.hidden):
                return path
        return None


def find_hidden_paths(
    allowed: Collection[str], homes: Collection[str], environments: list[Mapping[str, str]], directory: str
) -> HiddenPaths:
    """`directory` is the command's working directory, against which a variable's relative path is resolved."""
    others = set(glob.glob("/home/*")) - set(homes) if os.geteuid() == 0 else set()
    needed = {os.path.realpath(path) for path in (*homes, *others, directory)}
    found = HiddenPaths(set(), {})

    def places(words: str) -> Iterator[str]:
        for word in words.split():
            yield from _expanded(word, homes, environments, directory)
            yield from filter(os.path.lexists, _expanded(word, others, [], directory))

    def hide(path: str) -> list[str]:
        """Hides the path, and its target if it is a symlink. Returns those of the two that may be hidden."""
        both = {_named(path), os.path.realpath(path)}
        safe = [p for p in both if not (_NEVER_HIDDEN.fullmatch(p) or any(_is_within(each, p) for each in needed))]
        found.hidden.update(filter(None, map(_first_missing, safe)))
        return safe

    for name, store in STORES.items():
        if name not in allowed:
            for path in set(places(store.paths)):
                if hide(path) and name != "browsers":  # their links lead to sockets and locks
                    for linked in _links_in(path):
                        hide(linked)
            for path in set(places(store.settings)):
                content = _read(path)
                for each in hide(path) if content is not None or not os.path.exists(path) else ():
                    found.copies.update({} if content is None else {each: credentials.without_secrets(content)})
    for home in homes if "ssh" not in allowed else ():
        for key in _IDENTITY_FILE.findall(_read(f"{home}/.ssh/config") or b""):
            if os.path.isfile(path := re.sub("^~", lambda _: home, os.fsdecode(key.rstrip()))):  # noqa: B023
                hide(path)
        for name in ("config", "known_hosts") if SSH_AGENT in allowed else ():
            if (content := _read(f"{home}/.ssh/{name}")) is not None:
                found.copies[f"{_named(f'{home}/.ssh')}/{name}"] = content
    return found


def _expanded(word: str, homes: Iterable[str], environments: list[Mapping[str, str]], directory: str) -> Iterator[str]:
    head, slash, tail = word.partition("/")
    if not head:
        yield from filter(os.path.lexists, [word])
        return
    name = head.removeprefix("$")
    usual = "" if head == "~" else _XDG_DEFAULTS.get(name)
    tops = [] if usual is None else [os.path.join(home, usual) for home in homes]
    for environment in environments if head != "~" else ():
        value = environment.get(name, "")
        for part in filter(None, {value, *value.split(":")}):  # KUBECONFIG is a list
            home = environment.get("HOME", "")
            tops.append(os.path.join(directory, home + part[1:] if part.startswith("~/") else part))
    for top in tops:
        if "*" in tail:
            yield from glob.glob(f"{glob.escape(top)}/{tail}")
        yield top.rstrip("/") + slash + tail.rstrip("*")


def _named(path: str) -> str:
    """Resolves the symlinks in the path, except in its last component."""
    directory, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(directory), name))


def _first_missing(path: str) -> str | None:
    """The path, or else its topmost missing ancestor, which can be hidden without making up directories.

    None if a file is in the way, so that the path can never exist.
    """
    while not os.path.lexists(parent := os.path.dirname(path)):
        path = parent
    return path if os.path.isdir(parent) else None


def _links_in(top: str) -> Iterator[str]:
    """The symlinks below a store, as dotfile managers make them. A link to a program, as in a venv, is no secret."""
    paths = (f"{directory}/{name}" for directory, inner, names in os.walk(top) for name in (*names, *inner))
    for path in itertools.islice(paths, _SEARCHED_ENTRIES):
        if os.path.islink(path) and os.path.exists(path) and (os.path.isdir(path) or not os.access(path, os.X_OK)):
            yield path


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(_LARGEST_SETTINGS)
    return None


def _is_within(path: str, top: str) -> bool:
    return path == top or path.startswith(top + "/")
