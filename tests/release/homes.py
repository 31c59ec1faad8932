"""Carries the files of PGFS_HOME from one machine to another. In between, their paths are placeholders."""

import base64
import hashlib
import json
import os
import sys
from pathlib import Path

import pgfs

_KEPT = ("mounts/*/*.json", "moves/*.json", "keys/*", "hook")
_IN_BASE64 = ("raw_path", "raw_aside", "made")


def collect(machine, directories):
    """Names and contents. `directories` are the mount points."""
    places = _places(machine, directories)
    files = sorted(file for pattern in _KEPT for file in machine.home.glob(pattern))
    return dict(_moved(str(file.relative_to(machine.home)), file.read_text(), places) for file in files)


def spread(machine, directories, files):
    places = {placeholder: place for place, placeholder in _places(machine, directories).items()}
    for name, content in (_moved(*file, places) for file in files.items()):
        (machine.home / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (machine.home / name).write_text(content)


def key_of(path):
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _places(machine, directories):
    return {key_of(machine.scratch / name): f"KEY-{name}-END" for name in directories} | {
        str(machine.home): "/HOME",
        str(machine.scratch): "/SCRATCH",
        sys.executable: "/PYTHON",
        str(Path(pgfs.__file__).parent): "/PACKAGE",
    }


def _moved(name, content, places):
    def text(value):
        for old, new in places.items():
            value = value.replace(old, new)
        return value

    def encoded(value):
        if isinstance(value, list):
            return list(map(encoded, value))
        return base64.b64encode(text(base64.b64decode(value).decode()).encode()).decode()

    if not name.endswith(".json"):
        return text(name), text(content)
    fields = json.loads(text(content))
    return text(name), json.dumps(fields | {key: encoded(fields[key]) for key in _IN_BASE64 if key in fields})
