"""Puts pgfs's hooks into the text of a settings file, and takes them out again."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from pgfs.agents import jsonc, user_files
from pgfs.agents.jsonc import JsonError, JsonNode
from pgfs.agents.vendors import is_ours
from pgfs.errors import PgfsError


class OriginalLayout(msgspec.Struct):
    """What an uninstall needs to give back the original text byte for byte."""

    root: str = ""
    """The text that was appended to a file that held no value."""
    paddings: dict[str, str] = {}
    """The blanks in each container that was empty, by its path."""
    keys: list[str] = []
    """The required keys that the file lacked."""


def load(path: Path, events: Iterable[str] | None = None) -> str | None:
    """The file's text, or None if there is no file. With `events`, it also checks that hooks for them can be added."""
    try:
        if (content := user_files.read_settings(path)) is None:
            return None
        text = _decoded(content)
        if not jsonc.is_blank(text):
            _check(text, events)
        return text
    except JsonError as fault:
        hint = f"correct line {fault.line}, then run the command again"
        raise PgfsError(f"{path}, line {fault.line}: {fault.cause}.", hint) from None


def value(text: str | None) -> object:
    return {} if text is None or jsonc.is_blank(text) else jsonc.parse(text).value


def ours(text: str | None) -> dict[str, list[object]]:
    """For each event, the entries that hold a hook of pgfs's, without the user's own hooks in them."""
    found: dict[str, list[object]] = {}
    for event, group, _, handler in _handlers(text or ""):
        if is_ours(handler.value):
            found.setdefault(event.key or "", []).append(_alone(group, handler))
    return found


def foreign_line(text: str, wanted: str) -> int | None:
    """The line of the first hook for the event that is not pgfs's."""
    starts = (each.start for event, _, _, each in _handlers(text) if event.key == wanted and not is_ours(each.value))
    return next((jsonc.line_of(text, start) for start in starts), None)


def with_hooks(
    text: str, entries: dict[str, object], traces: OriginalLayout, required: dict[str, object] | None = None
) -> str:
    """Makes these entries pgfs's only ones in the text. It records in `traces` what an uninstall will need."""
    if jsonc.is_blank(text):
        newline = jsonc.newline_of(text)
        traces.root = newline * (text.removeprefix(jsonc.BOM)[-1:] not in "\r\n") + "{}" + newline
        text += traces.root
    for key, wanted in required.items() if required and not any(_handlers(text)) else ():
        if not (root := jsonc.parse(text)).get(key):
            text = _appended(text, "/", root, key, wanted, traces)
            traces.keys.append(key)
    present = ours(text)
    # Adding comes first, so that a container that held only an older entry stays where it is.
    for event, group in entries.items():
        if group not in present.get(event, []):
            text = _added(text, event, group, traces)
    return _without_others(text, entries, traces)


def without_hooks(text: str, traces: OriginalLayout, kept: dict[str, object] | None = None) -> str:
    stripped = _without_others(text, kept or {}, traces)
    for key in traces.keys if stripped != text and not any(_handlers(stripped)) else ():
        if member := (root := jsonc.parse(stripped)).get(key):
            stripped = _pruned(jsonc.remove(stripped, root, member), [], traces)
    return stripped.removesuffix(traces.root) if stripped != text else text


def _decoded(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        readable = content[: error.start].decode()
        raise JsonError(readable, len(readable), "the text is not saved as UTF-8") from None


def _check(text: str, events: Iterable[str] | None) -> None:
    root = jsonc.parse(text)
    if not isinstance(root.value, dict):
        raise JsonError(text, root.start, "the settings must be an object, in { }")
    if events is not None and (hooks := _checked_member(text, root, "hooks", dict)):
        for event in events:
            for group in found.children if (found := _checked_member(text, hooks, event, list)) else []:
                if not isinstance(group.value, dict):
                    raise JsonError(text, group.start, f'each entry of "{event}" must be an object, in {{ }}')
                _checked_member(text, group, "hooks", list)


def _checked_member(text: str, parent: JsonNode, key: str, kind: type) -> JsonNode | None:
    for child in parent.children:
        if child.key != key and (child.key or "").strip().lower() == key.lower():
            raise JsonError(text, child.lead, f'the agent ignores "{child.key}", which must be spelled "{key}"')
    if (member := parent.get(key)) and not isinstance(member.value, kind):
        raise JsonError(
            text, member.start, f'"{key}" must be {"an object, in { }" if kind is dict else "a list, in [ ]"}'
        )
    return member


def _handlers(text: str) -> Iterator[tuple[JsonNode, JsonNode, JsonNode, JsonNode]]:
    """Yields each hook as (event, group, the group's list of hooks, hook). A hook in no group stands for all three."""
    hooks = None if jsonc.is_blank(text) else jsonc.parse(text).get("hooks")
    for event in hooks.children if hooks else []:
        for group in event.children:
            if handlers := group.get("hooks"):
                yield from ((event, group, handlers, handler) for handler in handlers.children)
            elif isinstance(group.value, dict):
                yield event, group, group, group


def _alone(group: JsonNode, handler: JsonNode) -> object:
    if handler is group:
        return handler.value
    return {member.key: member.value for member in group.children} | {"hooks": [handler.value]}


def _added(text: str, event: str, group: object, traces: OriginalLayout) -> str:
    root = jsonc.parse(text)
    if not (hooks := root.get("hooks")):
        return _appended(text, "/", root, "hooks", {event: [group]}, traces)
    if not (groups := hooks.get(event)):
        return _appended(text, "/hooks", hooks, event, [group], traces)
    return _appended(text, f"/hooks/{event}", groups, None, group, traces)


def _appended(
    text: str, where: str, container: JsonNode, key: str | None, added: object, traces: OriginalLayout
) -> str:
    if not container.children:
        traces.paddings[where] = jsonc.padding(text, container)
    return jsonc.append(text, container, key, added)


def _without_others(text: str, kept: dict[str, object], traces: OriginalLayout) -> str:
    unseen = dict(kept)
    for event, group, handlers, handler in _handlers(text):
        name = event.key or ""
        if not is_ours(handler.value):
            continue
        if unseen.get(name) == _alone(group, handler):
            del unseen[name]
        elif handler is not group and len(handlers.children) > 1:
            return _without_others(jsonc.remove(text, handlers, handler), kept, traces)
        else:
            return _without_others(_pruned(jsonc.remove(text, event, group), ["hooks", name], traces), kept, traces)
    return text


def _pruned(text: str, keys: list[str], traces: OriginalLayout) -> str:
    """Removes a container that has become empty, unless it was empty in the user's file or holds a comment."""
    chain = [jsonc.parse(text)]
    for key in keys:
        chain += filter(None, [chain[-1].get(key)])
    container = chain[-1]
    if container.children:
        return text
    blanks = traces.paddings.pop("/" + "/".join(keys), None)
    if text[container.start + 1 : container.end - 1].strip():
        ends_in_block = text[: container.end - 1].rstrip().endswith("*/")  # a line comment needs its line's end
        return jsonc.pad(text, container, blanks) if blanks is not None and ends_in_block else text
    if blanks is not None or not keys:
        return jsonc.pad(text, container, blanks or "")
    return _pruned(jsonc.remove(text, chain[-2], container), keys[:-1], traces)
