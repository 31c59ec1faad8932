"""Agents that log in to their model with another program's credentials. Their own files are never hidden."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence

from pgfs.agents import vendors

_SWITCHES = {
    "CLAUDE_CODE_USE_BEDROCK": ("aws", "AWS_BEARER_TOKEN_BEDROCK"),
    "CLAUDE_CODE_USE_VERTEX": ("gcloud", ""),
    "CLAUDE_CODE_USE_FOUNDRY": ("azure", "ANTHROPIC_FOUNDRY_API_KEY"),
    "GOOGLE_GENAI_USE_VERTEXAI": ("gcloud", "GOOGLE_API_KEY"),
}
"""The store that each makes an agent use, unless it has that key of its own."""


def needed_stores(environment: Mapping[str, str]) -> set[str]:
    """By the user's own settings. A project's do not count, since an agent can write those."""
    settings = dict(environment)
    for vendor in map(vendors.named, ("claude", "gemini")):
        with contextlib.suppress(OSError):
            text = re.sub(r"(?m)^\s*//.*", "", vendor.file(None).read_text(errors="replace"))  # Gemini allows comments
            settings |= dict(re.findall(r'"(\w+)"\s*:\s*"?([\w-]+)', text))
    if settings.get("selectedType") == "vertex-ai":
        settings["GOOGLE_GENAI_USE_VERTEXAI"] = "1"
    return {
        store
        for switch, (store, key) in _SWITCHES.items()
        if settings.get(switch, "").lower() in ("1", "true", "yes", "on") and not settings.get(key)
    }


def own_variables(command: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """Copilot logs in with gh's token too. Under the name that only it reads, it keeps that."""
    names = ("COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN")
    token = next(filter(None, map(environment.get, names)), None)
    return {names[0]: token} if token and os.path.basename(command[0]) == "copilot" else {}
