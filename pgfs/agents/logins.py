"""Finds the credentials that an agent needs to reach its model, such as AWS's for Bedrock, so a sandbox can show them.

An agent's own login files are never hidden.
"""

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
"""For each switch, the credential store that it makes the agent use, and the variable that makes the store needless."""


def needed_stores(environment: Mapping[str, str]) -> set[str]:
    """Goes by the environment and the user's own settings. A project's do not count, since an agent can write those."""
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
    """Copilot can log in with gh's token, which a sandbox hides.

    So it gets the token under the name that only it reads.
    """
    names = ("COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN")
    token = next(filter(None, map(environment.get, names)), None)
    return {names[0]: token} if token and os.path.basename(command[0]) == "copilot" else {}
