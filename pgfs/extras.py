"""Optional features, whose libraries come with an extra such as pgfs[s3], and the hint for a missing one."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pgfs.errors import PgfsError

if TYPE_CHECKING:
    from importlib.metadata import Distribution

FEATURES = {
    "console": "The console",
    "mcp": "The MCP server",
    "s3": "Object storage",
    "encryption": "Encryption",
    "fsspec": "The fsspec filesystem",
}
_REQUIREMENT = re.compile(r"(([\w.-]+)[^;]*); extra == .(\w+).")


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Wrap the imports of an extra's libraries in this, to turn an ImportError into a message with a hint."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] == "pgfs":
            raise
        state = "is not installed" if isinstance(error, ModuleNotFoundError) else f"cannot be loaded ({error})"
        raise PgfsError(f"{FEATURES[extra]} needs the extra pgfs[{extra}], which {state}.", remedy(extra)) from None


def is_installed(extra: str) -> bool:
    """Checks for the extra's libraries without importing them."""
    libraries = _libraries(extra)
    return bool(libraries) and all(map(_distribution, libraries))


def remedy(extra: str) -> str:
    """The command that installs the extra. It never asks an index for "pgfs", since that name is not ours there."""
    own, libraries = _distribution("pgfs"), _libraries(extra).values()
    if not (own and libraries):
        return f"in pgfs's checkout, run: {shlex.quote(sys.executable)} -m pip install '.[{extra}]'"
    if (own.read_text("INSTALLER") or "").strip() != "uv":
        return shlex.join([sys.executable, "-m", "pip", "install", *libraries])
    # An upgrade of a uv tool removes the libraries that it was not installed with.
    if os.path.exists(os.path.join(sys.prefix, "uv-receipt.toml")) and (source := _source(own)):
        wanted = ",".join(name for name in FEATURES if name == extra or is_installed(name))
        python = os.path.realpath(sys.executable)
        return shlex.join(["uv", "tool", "install", "--python", python, f"pgfs[{wanted}] @ {source}"])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *libraries])


def _libraries(extra: str) -> dict[str, str]:
    """Maps the name of each of the extra's libraries to its requirement."""
    declared = (own.requires or []) if (own := _distribution("pgfs")) else []
    return {found[2]: found[1] for found in map(_REQUIREMENT.fullmatch, declared) if found and found[3] == extra}


def _source(own: "Distribution") -> str | None:
    """The wheel, directory or repository that pgfs was installed from, if that still exists."""
    import json
    from urllib.parse import unquote

    origin = json.loads(own.read_text("direct_url.json") or "{}")
    url: str = origin.get("url", "")
    is_gone = url.startswith("file://") and not os.path.exists(unquote(url.removeprefix("file://")))
    if not url or is_gone or origin.get("dir_info", {}).get("editable"):
        return None
    if repository := origin.get("vcs_info"):
        revision = repository.get("requested_revision")
        return f"{repository['vcs']}+{url}" + (f"@{revision}" if revision else "")
    return url


def _distribution(name: str) -> "Distribution | None":
    from importlib import metadata  # slow to import

    return next(iter(metadata.distributions(name=name)), None)
