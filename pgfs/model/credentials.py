"""The well-known places where programs keep credentials, which a sandbox hides, and the usual names of such files."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

from pgfs.errors import UsageError

SSH_AGENT = "ssh-agent"
AGENT_SOCKET = "/dev/ssh-agent"
"""Where a sandbox finds the SSH agent, if it is allowed to use it."""


class CredentialStore(NamedTuple):
    """Where one tool keeps credentials. Each field is a space-separated list. A path starts with ~, $VARIABLE or /."""

    paths: str = ""
    settings: str = ""
    """Files that also hold what a program needs without a login, such as a registry's address."""
    variables: str = ""
    """Patterns for the environment variables that hold a secret, or give access to one."""


STORES = {
    "ssh": CredentialStore(
        "~/.ssh /etc/ssh/ssh_host_rsa_key /etc/ssh/ssh_host_ecdsa_key /etc/ssh/ssh_host_ed25519_key"
    ),
    SSH_AGENT: CredentialStore(variables="SSH_AUTH_SOCK SSH_AGENT_PID"),
    "gnupg": CredentialStore("~/.gnupg $GNUPGHOME", variables="GPG_AGENT_INFO"),
    "aws": CredentialStore(
        "~/.aws ~/.boto ~/.s3cfg $AWS_SHARED_CREDENTIALS_FILE $AWS_CONFIG_FILE $BOTO_CONFIG"
        " $AWS_WEB_IDENTITY_TOKEN_FILE $AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
        variables="AWS_ACCESS_KEY* AWS_SECRET_* AWS_SESSION_TOKEN AWS_SECURITY_TOKEN AWS_CONTAINER_AUTHORIZATION_TOKEN",
    ),
    "gcloud": CredentialStore(
        "$XDG_CONFIG_HOME/gcloud ~/.gsutil $CLOUDSDK_CONFIG $GOOGLE_APPLICATION_CREDENTIALS"
        " $CLOUDSDK_AUTH_CREDENTIAL_FILE_OVERRIDE $CLOUDSDK_AUTH_ACCESS_TOKEN_FILE",
        variables="CLOUDSDK_AUTH_ACCESS_TOKEN GOOGLE_CREDENTIALS GOOGLE_OAUTH_ACCESS_TOKEN",
    ),
    "azure": CredentialStore(
        "~/.azure ~/.azd ~/.IdentityService $AZURE_CONFIG_DIR $AZURE_CLIENT_CERTIFICATE_PATH"
        " $AZURE_FEDERATED_TOKEN_FILE",
        variables="AZURE_CLIENT_SECRET AZURE_*PASSWORD AZURE_STORAGE_KEY AZURE_STORAGE_SAS_TOKEN"
        " AZURE_STORAGE_CONNECTION_STRING AZURE_DEVOPS_EXT_PAT ARM_CLIENT_SECRET ARM_ACCESS_KEY",
    ),
    "hosting": CredentialStore(
        "~/.oci ~/.fly/config.yml ~/.wrangler/config ~/.railway/config.json $XDG_CONFIG_HOME/doctl"
        " $XDG_CONFIG_HOME/hcloud $XDG_CONFIG_HOME/.wrangler/config $XDG_CONFIG_HOME/netlify $XDG_CONFIG_HOME/openstack"
        " $XDG_CONFIG_HOME/configstore/firebase-tools.json $XDG_DATA_HOME/com.vercel.cli $XDG_CONFIG_HOME/rclone"
        " ~/.rclone.conf $RCLONE_CONFIG",
        variables="DIGITALOCEAN_*TOKEN HCLOUD_TOKEN FLY_*TOKEN CLOUDFLARE_API_TOKEN CLOUDFLARE_API_KEY VERCEL_TOKEN"
        " NETLIFY_AUTH_TOKEN HEROKU_API_KEY RAILWAY_*TOKEN FIREBASE_TOKEN OS_PASSWORD",
    ),
    "terraform": CredentialStore(
        "~/.terraform.d/credentials.tfrc.json ~/.pulumi/credentials.json $PULUMI_HOME/credentials.json",
        "~/.terraformrc $TF_CLI_CONFIG_FILE",
        "TF_TOKEN_* PULUMI_ACCESS_TOKEN PULUMI_CONFIG_PASSPHRASE",
    ),
    "kube": CredentialStore(
        "~/.kube ~/.minikube/certs ~/.minikube/profiles $KUBECONFIG $XDG_CONFIG_HOME/helm/registry"
        " /etc/rancher/k3s/k3s.yaml /etc/kubernetes/admin.conf /run/secrets/kubernetes.io",
        "$XDG_CONFIG_HOME/helm/repositories.yaml",
    ),
    "docker": CredentialStore(
        "~/.docker/config.json ~/.docker/key.pem ~/.docker/contexts/tls ~/.dockercfg $DOCKER_CONFIG/config.json"
        " $DOCKER_CONFIG/contexts/tls $DOCKER_CERT_PATH/key.pem $REGISTRY_AUTH_FILE"
        " $XDG_CONFIG_HOME/containers/auth.json $XDG_RUNTIME_DIR/containers/auth.json",
        variables="DOCKER_AUTH_CONFIG",
    ),
    "netrc": CredentialStore("~/.netrc ~/.authinfo $NETRC"),
    "git": CredentialStore(
        "~/.git-credentials $XDG_CONFIG_HOME/git/credentials ~/.gcm/store",
        "~/.gitconfig $XDG_CONFIG_HOME/git/config $GIT_CONFIG_GLOBAL",
    ),
    "gh": CredentialStore(
        "$XDG_CONFIG_HOME/gh $GH_CONFIG_DIR $XDG_CONFIG_HOME/hub $XDG_CONFIG_HOME/glab-cli $GLAB_CONFIG_DIR",
        variables="GH_TOKEN GITHUB_TOKEN GH_ENTERPRISE_TOKEN GITHUB_ENTERPRISE_TOKEN GITLAB_TOKEN GITLAB_ACCESS_TOKEN",
    ),
    "npm": CredentialStore(
        "",
        "~/.npmrc $NPM_CONFIG_USERCONFIG $npm_config_userconfig ~/.yarnrc ~/.yarnrc.yml ~/.bunfig.toml"
        " $XDG_CONFIG_HOME/pnpm/rc",
        "NPM_TOKEN NODE_AUTH_TOKEN NPM_CONFIG_*_AUTH* NPM_CONFIG_*_PASSWORD YARN_NPM_AUTH_*",
    ),
    "pypi": CredentialStore(
        "~/.pypirc $XDG_CONFIG_HOME/pypoetry/auth.toml $XDG_DATA_HOME/uv/credentials",
        "~/.pip/pip.conf $XDG_CONFIG_HOME/pip/pip.conf $PIP_CONFIG_FILE $XDG_CONFIG_HOME/uv/uv.toml",
        "TWINE_PASSWORD PYPI_*TOKEN UV_PUBLISH_TOKEN UV_*_PASSWORD POETRY_PYPI_TOKEN_* POETRY_HTTP_BASIC_*",
    ),
    "cargo": CredentialStore(
        "~/.cargo/credentials ~/.cargo/credentials.toml $CARGO_HOME/credentials $CARGO_HOME/credentials.toml",
        variables="CARGO_REGISTR*_TOKEN",
    ),
    "gem": CredentialStore("~/.gem/credentials $XDG_DATA_HOME/gem/credentials", variables="GEM_HOST_API_KEY"),
    "maven": CredentialStore("~/.m2/settings-security.xml", "~/.m2/settings.xml ~/.gradle/gradle.properties"),
    "huggingface": CredentialStore(
        "$XDG_CACHE_HOME/huggingface/token $XDG_CACHE_HOME/huggingface/stored_tokens $HF_HOME/token"
        " $HF_HOME/stored_tokens $HF_TOKEN_PATH",
        variables="HF_TOKEN HUGGING_FACE_HUB_TOKEN",
    ),
    "keyring": CredentialStore(
        "$XDG_DATA_HOME/keyrings $XDG_DATA_HOME/kwalletd $XDG_DATA_HOME/python_keyring ~/.password-store"
        " $PASSWORD_STORE_DIR ~/.vault-token $XDG_CONFIG_HOME/op $XDG_CONFIG_HOME/1Password $XDG_CONFIG_HOME/Bitwarden*"
        " $XDG_CONFIG_HOME/sops/age $SOPS_AGE_KEY_FILE ~/.pki $XDG_DATA_HOME/pki",
        variables="DBUS_SESSION_BUS_ADDRESS GNOME_KEYRING_CONTROL VAULT_TOKEN OP_SESSION_* OP_*_TOKEN BW_SESSION"
        " SOPS_AGE_KEY",
    ),
    "browsers": CredentialStore(
        "~/.mozilla ~/.thunderbird ~/.librewolf $XDG_CONFIG_HOME/mozilla $XDG_CONFIG_HOME/google-chrome*"
        " $XDG_CONFIG_HOME/chromium $XDG_CONFIG_HOME/BraveSoftware $XDG_CONFIG_HOME/microsoft-edge*"
        " $XDG_CONFIG_HOME/vivaldi $XDG_CONFIG_HOME/opera $CHROME_USER_DATA_DIR ~/snap/firefox ~/snap/chromium"
        " ~/snap/brave ~/snap/thunderbird ~/.var/app/org.mozilla.* ~/.var/app/*.Chrom* ~/.var/app/com.brave.Browser"
        " ~/.var/app/com.microsoft.Edge $XDG_CACHE_HOME/mozilla $XDG_CACHE_HOME/google-chrome $XDG_CACHE_HOME/chromium"
    ),
}

SECRET_FILE = (
    r"(?:^|/)(?:[^/]*\.env|\.env(?:rc|[.-][^/]*)|\.dev\.vars|\.netrc|\.pgpass|\.pypirc|\.git-credentials|\.htpasswd"
    r"|credentials(?:\.(?:json|toml))?|secrets?\.(?:json|toml|ya?ml)|service-?account[^/]*\.json|kubeconfig|id_\w+"
    r"|[^/]*\.(?:pem|key|p12|pfx|jks|tfvars|tfstate))$"
)
"""Matches the path of a file that may hold secrets. Python and PostgreSQL read this expression alike."""
_SECRET_FILE = re.compile(SECRET_FILE)
_HARMLESS_FILE = re.compile(
    r"[./-](?:example|sample|template|dist|defaults)(?:\.env)?$|/(?:cacert|cert|ca|chain|fullchain)\.pem$"
    r"|/(?:node_modules|site-packages|\.git/(?:refs|logs))/"
)
_SECRET_LINE = re.compile(
    rb"""^.*(?:(?:_auth|authident|token|pass(?:word|wd|phrase)?|secret|extraheader|api_?key)["']?[ \t]*[=:]"""
    rb"""|(?:_authtoken|_password)"[ \t]|<pass(?:word|phrase)>).*\n?""",
    re.IGNORECASE | re.MULTILINE,
)
_LOGIN_IN_URL = re.compile(rb"(https?://)[^/\s]+@")


def require_known(names: Collection[str]) -> None:
    for name in names:
        if name not in STORES:
            raise UsageError(f'A sandbox hides no credentials called "{name}".', f"choose from {', '.join(STORES)}")


def is_hidden_variable(name: str, allowed: Collection[str]) -> bool:
    patterns = (each for store, known in STORES.items() if store not in allowed for each in known.variables.split())
    name = name.upper()
    return any(fnmatchcase(name, pattern) if "*" in pattern else name == pattern for pattern in patterns)


def is_secret_file(path: str) -> bool:
    """Whether the name is well known for secrets. Examples, certificates and the files of packages do not count."""
    return bool(_SECRET_FILE.search(path)) and not _HARMLESS_FILE.search(path)


def without_secrets(settings: bytes) -> bytes:
    return _LOGIN_IN_URL.sub(rb"\1", _SECRET_LINE.sub(b"", settings))
