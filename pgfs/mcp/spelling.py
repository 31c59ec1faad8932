"""How paths and changes are written for a model. A path that a result shows can be given back."""

import json
import os
import posixpath

from pgfs.model import paths
from pgfs.model.reports import Difference


def given(path: str) -> str:
    r"""\xNN stands for a byte that is not UTF-8, which JSON cannot hold."""
    return os.fsdecode(paths.as_bytes(path))


def shown(path: str, here: str, kind: str = "file") -> str:
    relative = posixpath.relpath(path, here) + "/" * (kind == "directory")
    return relative if relative.isprintable() else json.dumps(relative, ensure_ascii=False)


def change(difference: Difference, here: str) -> str:
    names = [shown(path, here, difference.kind) for path in (difference.old_path, difference.path) if path]
    return f"{difference.change} {' -> '.join(names)}"


def row(*cells: object) -> str:
    return "  ".join(str(cell).replace("\r", r"\r").replace("\n", r"\n") for cell in cells if cell)
