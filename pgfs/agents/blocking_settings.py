"""Finds settings that keep an agent from running pgfs's hooks, although they are installed."""

import tomllib
from pathlib import Path
from typing import NamedTuple

from pgfs.agents import jsonc, settings_file, user_files
from pgfs.agents.hook_sites import HookSite
from pgfs.agents.vendors import HOOK_NAME, Vendor, repository_path
from pgfs.errors import PgfsError


class Obstacle(NamedTuple):
    cause: str
    hint: str


def find(site: HookSite, text: str, directory: Path | None) -> Obstacle | None:
    """Checks the settings of an agent that starts in `directory`. `text` is the content of the file with the hooks."""
    layers = [(path, _read(path)) for path in _layers(site.vendor, directory) if site.vendor.switches]
    for keys, off in site.vendor.switches.items():
        chosen = [(path, value) for path, settings in layers if (value := _dig(settings, keys)) is not None]
        if chosen and chosen[-1][1] is off:
            return Obstacle(f"Hooks are turned off in {chosen[-1][0]}.", f"remove {keys} from it")
    for path, settings in layers:
        if isinstance(names := _dig(settings, "hooksConfig.disabled"), list) and HOOK_NAME in names:
            return Obstacle(f"pgfs's hooks are turned off in {path}.", f"run /hooks enable {HOOK_NAME} in Gemini CLI")
    return _rejection(site, text)


def _rejection(site: HookSite, text: str) -> Obstacle | None:
    """Finds what makes the agent ignore the whole file. The agents' parsers are stricter than pgfs's."""

    def at(position: int, what: str, hint: str) -> Obstacle:
        line = jsonc.line_of(text, position)
        return Obstacle(f"{site.file}, line {line}: {site.vendor.title} rejects a file with {what}.", hint)

    rejects = site.vendor.rejects
    if "bom" in rejects and text.startswith(jsonc.BOM):
        return at(0, "a byte order mark", "save it as UTF-8 without one")
    if "comments" in rejects and (comment := next(jsonc.comments(text), None)) is not None:
        return at(comment, "comments", "remove the comments")
    for member in jsonc.parse(text).children if "other keys" in rejects else []:
        if member.key not in ("description", "hooks"):
            return at(member.lead, f'the key "{member.key}"', "remove that key")
    return None


def _layers(vendor: Vendor, directory: Path | None) -> list[Path]:
    """The settings files that the agent reads. A later one overrides an earlier one."""
    name = vendor.switches_file or vendor.file_name
    layers = [vendor.directory(None) / name]
    if directory:
        layers += [vendor.directory(project) / name for project in vendor.projects(directory)]
        if vendor.name == "claude":  # it reads this one at the repository's root too
            projects = directory, repository_path(directory)[0]
            layers += [vendor.directory(project) / "settings.local.json" for project in projects]
        elif vendor.name == "copilot":
            shared = vendor.directory(repository_path(directory)[0]) / "copilot"
            layers[1:] = shared / "settings.json", shared / "settings.local.json"
    return layers


def _read(path: Path) -> object:
    """A file that cannot be understood turns nothing off."""
    try:
        if path.suffix == ".toml":
            return tomllib.loads((user_files.read(path) or b"").decode("utf-8-sig"))
        return settings_file.value(settings_file.load(path))
    except (OSError, ValueError, RecursionError, PgfsError):
        return None


def _dig(settings: object, keys: str) -> object:
    for key in keys.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings
