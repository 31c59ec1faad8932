"""Runs each real agent without a terminal, an account or any variable of this machine's, against the scripted model."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.programs import BIN, CACHE

PACKAGES = {
    "@anthropic-ai/claude-code": "2.1.358",
    "@openai/codex": "0.177.4",
    "@google/gemini-cli": "0.72.0",
    "@github/copilot": "1.0.102",
    "opencode-ai": "1.19.5",
}
DIRECTORY = Path(os.environ.get("PGFS_TEST_AGENTS") or CACHE / "agents")


class Driver:
    name: str

    def __init__(self, mount, model):
        self.mount, self.model, self.home = mount, model, mount.machine.scratch / "agent-home"
        self.home.mkdir(exist_ok=True)
        path = [DIRECTORY / "node_modules/.bin", Path(sys.executable).parent, BIN, "/usr/bin", "/bin"]
        self.environment = {"HOME": str(self.home), "PATH": os.pathsep.join(map(str, path))}
        self.environment |= {name: value for name, value in mount.machine.environment.items() if name[:5] == "PGFS_"}
        # Whatever would still leave this machine goes to the scripted model, which is no proxy.
        self.environment |= {"HTTPS_PROXY": model.url, "NO_PROXY": "127.0.0.1"} | self.prepare()

    def pgfs(self, *arguments):
        """Runs pgfs as the user of this home."""
        options = {"cwd": self.mount, "env": self.environment, "capture_output": True, "text": True, "timeout": 60}
        return subprocess.run(["pgfs", *arguments], check=True, **options).stdout

    def start(self, prompt, *calls, directory="", session=None, options=(), wrapper=(), stdin=subprocess.DEVNULL):
        self.model.script[:], self.model.requests[:] = calls, []
        return subprocess.Popen(
            [*wrapper, self.name, *self.arguments(prompt, session), *options], cwd=self.mount / directory,
            env=self.environment, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        )  # fmt: skip

    def ask(self, prompt, *calls, fails=False, **options):
        """Has the model answer the prompt with these calls. Returns the last request that the model got."""
        with self.start(prompt, *calls, **options) as process:
            try:
                printed = process.communicate(timeout=120)[0]
            finally:
                process.kill()
        assert fails or (process.returncode, self.model.script) == (0, []), printed
        assert self.model.requests, printed
        return self.model.requests[-1]


class Claude(Driver):
    name = "claude"

    def prepare(self):
        return {
            "ANTHROPIC_BASE_URL": self.model.url, "ANTHROPIC_API_KEY": "none", "DISABLE_AUTOUPDATER": "1",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }  # fmt: skip

    def arguments(self, prompt, session):
        resuming = ["--resume", session] if session else []
        return ["-p", prompt, *resuming, "--permission-mode", "acceptEdits", "--allowedTools", "Bash"]

    def shell(self, command):
        return "Bash", {"command": command}

    def write(self, path, text):
        return "Write", {"file_path": str(self.mount / path), "content": text}


class Codex(Driver):
    name = "codex"

    def prepare(self):
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex/config.toml").write_text(f"""
            model = "gpt-5.5"
            model_provider = "scripted"
            sandbox_mode = "danger-full-access"
            check_for_update_on_startup = false
            analytics.enabled = false
            features.plugins = false
            model_providers.scripted = {{ name = "scripted", base_url = "{self.model.url}/v1" }}
            projects."{self.mount.path}".trust_level = "trusted"
        """)
        return {}

    def arguments(self, prompt, session):
        resuming = ["resume", session] if session else []
        return ["exec", "--skip-git-repo-check", "--dangerously-bypass-hook-trust", *resuming, prompt]

    def shell(self, command):
        return "exec_command", {"cmd": command, "login": False}

    def write(self, path, text):
        return "apply_patch", patch(self.mount / path, text)


class Gemini(Driver):
    name = "gemini"

    def prepare(self):
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
        }
        (self.home / ".gemini").mkdir(exist_ok=True)
        (self.home / ".gemini/settings.json").write_text(json.dumps(settings))
        return {
            "GOOGLE_GEMINI_BASE_URL": self.model.url,
            "GEMINI_API_KEY": "none",
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
        }

    def arguments(self, prompt, session):
        return ["-p", prompt, "--yolo", "--model", "gemini-2.5-pro", *(["--resume", session] if session else [])]

    def shell(self, command):
        return "run_shell_command", {"command": command}

    def write(self, path, text):
        return "write_file", {"file_path": str(self.mount / path), "content": text}


class Copilot(Driver):
    """With a model of the user's own, it needs no GitHub account."""

    name = "copilot"

    def prepare(self):
        return {
            "COPILOT_OFFLINE": "true", "COPILOT_AUTO_UPDATE": "false", "COPILOT_ALLOW_ALL": "true",
            "COPILOT_PROVIDER_TYPE": "anthropic", "COPILOT_PROVIDER_BASE_URL": self.model.url,
            "COPILOT_PROVIDER_API_KEY": "none", "COPILOT_MODEL": "claude-sonnet-4.5",
        }  # fmt: skip

    def arguments(self, prompt, session):
        return ["-p", prompt, "--allow-all-paths", *(["--resume", session] if session else [])]

    def shell(self, command):
        return "bash", {"command": command, "description": "Run it"}

    def write(self, path, text):
        return "create", {"path": str(self.mount / path), "file_text": text}


class OpenCode(Driver):
    name = "opencode"

    def prepare(self):
        options = {"baseURL": f"{self.model.url}/v1", "apiKey": "none"}
        models = {"claude-sonnet-4-5": {}, "gpt-5": {}}  # the name decides which editing tools the model gets
        settings = {
            "model": "anthropic/claude-sonnet-4-5", "enabled_providers": ["anthropic"], "share": "disabled",
            "provider": {"anthropic": {"options": options, "models": models}}, "permission": "allow",
        }  # fmt: skip
        switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        variables = {f"OPENCODE_DISABLE_{switch}": "1" for switch in switches}
        return variables | {"OPENCODE_CONFIG_CONTENT": json.dumps(settings), "npm_config_offline": "true"}

    def arguments(self, prompt, session):
        return ["run", *(["--session", session] if session else []), *prompt.split()]

    def shell(self, command):
        return "bash", {"command": command}

    def write(self, path, text):
        return "write", {"filePath": str(self.mount / path), "content": text}


DRIVERS = {driver.name: driver for driver in (Claude, Codex, Gemini, Copilot, OpenCode)}


def patch(path, text):
    return f"*** Begin Patch\n*** Add File: {path}\n+{text}*** End Patch\n"
