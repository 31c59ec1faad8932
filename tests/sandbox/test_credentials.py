"""Made-up credentials in a scratch home. Each holds the word SECRET, and the name of its store."""

import os
import subprocess

import pytest

from tests.support.harness import wait_until

FILES = {
    ".ssh/id_ed25519": "ssh", "keys/named-in-config": "ssh", "dotfiles/linked-key": "ssh",
    "dotfiles/gnupg/key": "gnupg",
    ".aws/credentials": "aws", ".config/gcloud/credentials.db": "gcloud", "service-account.json": "gcloud",
    ".azure/msal_token_cache.json": "azure", ".kube/config": "kube", "clusters/a": "kube", "clusters/b": "kube",
    ".docker/config.json": "docker", ".netrc": "netrc", ".git-credentials": "git", ".config/gh/hosts.yml": "gh",
    "xdg/gh/hosts.yml": "gh", ".pypirc": "pypi", "rust/credentials.toml": "cargo",
    ".local/share/keyrings/login.keyring": "keyring", ".mozilla/firefox/x.default/logins.json": "browsers",
    ".config/google-chrome-beta/Default/Cookies": "browsers",
}  # fmt: skip
OTHERS = {
    "dotfiles/npmrc": "registry=https://npm.example.com/\n//npm.example.com/:_authToken=SECRET-npm\n",
    ".gitconfig": '[user]\n\tname = Ann\n[url "https://ann:SECRET-git@example.com/"]\n\tinsteadOf = work:\n',
    ".ssh/config": "Host work\n  IdentityFile ~/keys/named-in-config\n",
    ".ssh/known_hosts": "known\n",
    ".claude/.credentials.json": "LOGIN-claude\n",
    ".codex/auth.json": "LOGIN-codex\n",
    ".gemini/oauth_creds.json": "LOGIN-gemini\n",
    "rust/config.toml": "[build]\n",
}
LINKS = {".gnupg": "dotfiles/gnupg", ".npmrc": "dotfiles/npmrc", ".ssh/id_rsa": "../dotfiles/linked-key"}
LOOK = r"(env; grep -Rhs . ~) | grep -oE '(SECRET|LOGIN)-\w+' | sort -u"
LOGINS = {"LOGIN-claude", "LOGIN-codex", "LOGIN-gemini", "LOGIN-key"}


@pytest.fixture
def home(machine):
    top = machine.scratch / "home-of-user"
    for name, text in ({name: f"SECRET-{store}\n" for name, store in FILES.items()} | OTHERS).items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    for name, target in LINKS.items():
        (top / name).symlink_to(target)
    return top


@pytest.fixture
def user(home):
    return {
        "HOME": str(home), "XDG_CONFIG_HOME": f"{home}/xdg", "CARGO_HOME": f"{home}/rust",
        "KUBECONFIG": f"{home}/clusters/a:../{home.name}/clusters/b", "CLAUDE_CONFIG_DIR": f"{home}/.claude",
        "GOOGLE_APPLICATION_CREDENTIALS": f"{home}/service-account.json", "GIT_CONFIG_GLOBAL": f"{home}/.gitconfig",
        "AWS_SECRET_ACCESS_KEY": "SECRET-aws", "GH_TOKEN": "SECRET-gh", "ANTHROPIC_API_KEY": "LOGIN-key",
        "GH_CONFIG_DIR": str(home),  # hiding that would hide everything
    }  # fmt: skip


def test_stores_are_hidden_unless_let_in_and_the_agents_login_stays(mount, box, home, user):
    def secrets(*options, **variables):
        seen = set(box.sh(LOOK, *options, env=user | variables).split())
        assert seen >= LOGINS
        return {each.removeprefix("SECRET-") for each in seen - LOGINS}

    assert {f"SECRET-{store}" for store in (*FILES.values(), "npm")} < set(mount.sh(LOOK, env=user).split())
    assert secrets() == set()
    assert secrets("--credentials", "ssh", "--credentials", "npm") == {"ssh", "npm"}
    assert secrets(CLAUDE_CODE_USE_VERTEX="1") == {"gcloud"}
    (home / ".claude/settings.json").write_text('{"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}')
    assert secrets() == {"aws"}

    said = box.sh("cat ~/.npmrc ~/rust/config.toml; git config user.name; mkdir ~/.ssh ~/.gnupg", env=user)
    assert said.split() == ["registry=https://npm.example.com/", "[build]", "Ann"]
    (copilot := home / "copilot").write_text('#!/bin/sh\necho "$COPILOT_GITHUB_TOKEN,$GH_TOKEN"\n')
    copilot.chmod(0o755)
    assert mount.run("run", "--sandbox", "--", copilot, env=user).stdout == "SECRET-gh,\n"
    assert "ssh-agent" in mount.refused("run", "--sandbox", "--credentials", "shh", "--", "true", status=125)


def test_a_running_sandbox_gets_no_more_than_it_started_with(mount, box, home, user):
    box.sh("sleep 300", "--service", env=user)
    (home / ".gem").mkdir()
    (home / ".gem/credentials").write_text("SECRET-gem\n")
    assert set(box.sh(LOOK, env=user).split()) == LOGINS

    def refusal(*options, **variables):
        return mount.refused("run", "--sandbox", *options, "--", "true", env=user | variables, status=125)

    assert "no --credentials" in refusal("--credentials", "aws")
    (home / "another-cluster").write_text("SECRET-kube\n")
    assert "another-cluster" in refusal(KUBECONFIG=f"{home}/another-cluster")
    mount.run("stop", "--all")
    box.sh("sleep 300", "--service", "--credentials", "aws", env=user)
    assert "--credentials aws" in refusal()


def test_an_ssh_agent_can_be_let_in_without_the_keys(machine, mount, box, home, user):
    socket, key = machine.scratch / "agent", home / ".ssh/made-up"
    user["SSH_AUTH_SOCK"] = str(socket)
    let_in = ("--credentials", "ssh-agent")
    assert "no running agent" in mount.refused("run", "--sandbox", *let_in, "--", "true", env=user, status=125)
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_until(lambda: os.path.exists(socket))
            mount.sh(f"ssh-keygen -q -t ed25519 -N '' -C made-up -f {key}; ssh-add -q {key}", env=user)
            box.sh(f'test -z "$SSH_AUTH_SOCK"; ! SSH_AUTH_SOCK={socket} ssh-add -l', env=user)
            box.sh("sleep 300", "--service", *let_in, env=user)
            mount.run("savepoint")
            box.sh("touch /tmp/in-the-layer", *let_in, env=user)
            mount.run("rollback")
            listed, *files = box.sh("ssh-add -l; ls ~/.ssh", *let_in, env=user).splitlines()
            assert ("made-up" in listed, files) == (True, ["config", "known_hosts"])
        finally:
            agent.terminate()
