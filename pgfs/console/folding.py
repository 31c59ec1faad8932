"""Recognises generated files, such as those in node_modules, whose changes a page shows as one line."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pgfs.model.changes import Difference

GENERATED_DIRECTORIES = frozenset({
    ".git", ".hg", "node_modules", ".venv", "venv", "site-packages", "__pycache__", ".mypy_cache", ".pytest_cache",
    ".ruff_cache", ".tox", ".cache", ".gradle", ".next", ".nuxt", ".terraform", "dist", "build", "target", "coverage",
})  # fmt: skip
_GENERATED_FILES = (".lock", "-lock.json", "-lock.yaml", "/go.sum", ".min.js", ".min.css", ".js.map", ".css.map")


class Fold(NamedTuple):
    path: str
    changes: dict[str, int]


def generated_directory(path: str, within: str = "/") -> str | None:
    """The topmost generated directory that is above the path and below `within`."""
    names, skipped = path.split("/"), within.rstrip("/").count("/") + 1
    found = next((n for n in range(skipped, len(names) - 1) if names[n] in GENERATED_DIRECTORIES), None)
    return None if found is None else "/".join(names[: found + 1])


def is_generated_file(path: str) -> bool:
    return path.endswith(_GENERATED_FILES)


def fold(differences: Iterable[Difference], within: str) -> tuple[list[Difference], list[Fold]]:
    """A file that was moved into a generated directory is not hidden with it."""
    shown, counts = [], defaultdict[str, Counter[str]](Counter)
    for each in differences:
        directory = generated_directory(each.path + "/" * (each.kind == "directory"), within)
        if directory and (each.old_path is None or generated_directory(each.old_path, within)):
            counts[directory][each.change] += 1
        else:
            shown.append(each)
    return shown, [Fold(path, dict(changes)) for path, changes in counts.items()]
