"""The commands that install what a lock file lists."""

NODE = {
    b"pnpm-lock.yaml": "pnpm install", b"yarn.lock": "yarn install", b"bun.lock": "bun install",
    b"bun.lockb": "bun install", b"package-lock.json": "npm ci", b"npm-shrinkwrap.json": "npm ci",
}  # fmt: skip
PYTHON = {
    b"uv.lock": "uv sync",
    b"poetry.lock": "poetry install",
    b"pdm.lock": "pdm sync",
    b"Pipfile.lock": "pipenv sync",
}

BY_DIRECTORY = {
    b"node_modules": NODE | {b"package.json": "npm install"},
    **{
        name: PYTHON | {b"requirements.txt": f"{name.decode()}/bin/python -m pip install -r requirements.txt"}
        for name in (b".venv", b"venv")
    },
}
"""For each directory of installed packages, the files beside it that describe it. The first that exists decides."""
