"""Reads a repository's configuration, and takes from it what cannot make git run a program."""

import os
import re
import tempfile

_INERT = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|worktree|logallrefupdates|ignorecase|symlinks|precomposeunicode"
    r"|sparsecheckout|sparsecheckoutcone|splitindex)"
    r"|extensions\.\w+|index\.(sparse|version)|user\.(name|email)|branch\..+\.(remote|merge)"
    r"|remote\..+\.(url|fetch|promisor|partialclonefilter)|submodule\.(.+\.)?(url|active)"
)


def settings(config: bytes) -> list[tuple[str, str]] | None:
    """Each key with its value. None if libgit2 cannot read it."""
    from pgfs.model.git.libgit2 import pygit2

    with tempfile.NamedTemporaryFile(prefix="pgfs-config-") as file:
        file.write(re.sub(rb"(?i)\[include", b"[unfollowed-include", config))
        file.flush()
        try:
            found = pygit2.Config(file.name)
            return [
                (os.fsdecode(e.raw_name), "true" if e.raw_value is None else os.fsdecode(e.raw_value)) for e in found
            ]
        except (pygit2.GitError, OSError, ValueError, RuntimeError):
            return None


def inert(config: bytes) -> bytes:
    """Only the settings that describe the repository's format and its remotes."""
    found = settings(config)
    kept = [(key, value) for key, value in found or () if _INERT.fullmatch(key) and "::" not in value]
    return config if kept == found else written(kept)


def written(pairs: list[tuple[str, str]]) -> bytes:
    lines, last = [], None
    for key, value in pairs:
        place, _, name = key.rpartition(".")
        section, _, subsection = place.partition(".")
        if place != last:
            lines.append(f"[{section} {_quoted(subsection)}]\n" if subsection else f"[{section}]\n")
        lines.append(f"\t{name} = {_quoted(value)}\n")
        last = place
    return os.fsencode("".join(lines))


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n") + '"'
