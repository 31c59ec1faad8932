"""Installs the programs that the tests need and distributions lack, or have too old, into the tests' cache directory.

`scripts/setup --dev` runs it. It does nothing twice.
"""

import asyncio
import fcntl
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.programs import BIN, CACHE

CONDA_FORGE = {
    "git": "git >=2.48",
    "nodejs": "nodejs 24.*",
    "postgresql": "postgresql",
    "postgresql-15": "postgresql 15.*",
    "redis": "redis-server",
    "seaweedfs": "seaweedfs",
}
# TypeScript 7 is a rewrite in Go, and watches files in another way than 5 does.
NPM = {"vite": "8", "vitest": "5", "typescript": "7", "typescript5": "npm:typescript@5", "pnpm": "10"}
NPM_POSTGRESQL = {"pg": "8", "node-pg-migrate": "9"}
LINKS = {
    "node": "nodejs/bin/node",
    "npm": "nodejs/bin/npm",
    "npx": "nodejs/bin/npx",
    "redis-server": "redis/bin/redis-server",
    "redis-cli": "redis/bin/redis-cli",
    "weed": "seaweedfs/bin/weed",
    "vite": "npm/node_modules/.bin/vite",
    "pnpm": "npm/node_modules/.bin/pnpm",
    "vitest": "npm/node_modules/.bin/vitest",
    "tsc": "npm/node_modules/typescript/bin/tsc",
    "tsc5": "npm/node_modules/typescript5/bin/tsc",
}


def install(name: str, what: str, installer: Callable[[Path, str], None]) -> None:
    directory = CACHE / name
    receipt = directory / "installed"
    if not receipt.exists() or receipt.read_text() != what:
        print(f"pgfs: installing {what} into {directory}", file=sys.stderr)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        installer(directory, what)
        receipt.write_text(what)


def from_conda_forge(directory: Path, specification: str) -> None:
    import rattler

    async def run() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            [specification],
            gateway=rattler.Gateway(cache_dir=CACHE / "conda/index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, directory, cache_dir=CACHE / "conda/packages", show_progress=False)

    asyncio.run(run())


def from_npm(directory: Path, dependencies: str) -> None:
    (directory / "package.json").write_text(f'{{"private": true, "dependencies": {dependencies}}}\n')
    command = ["npm", "install", "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
    environment = os.environ | {"PATH": f"{CACHE}/nodejs/bin:{os.environ['PATH']}"}
    subprocess.run(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, check=True)


def from_playwright(directory: Path, browser: str) -> None:
    from playwright.sync_api import sync_playwright

    os.environ["PLAYWRIGHT_BROWSERS_PATH"] = str(directory)
    subprocess.run([sys.executable, "-m", "playwright", "install", "--with-deps", "--no-shell", browser], check=True)
    with sync_playwright() as playwright:
        link(browser, Path(playwright.chromium.executable_path))


def link(name: str, target: Path) -> None:
    path = BIN / name
    if not path.is_symlink() or path.readlink() != target:
        path.unlink(missing_ok=True)
        path.symlink_to(target)


def main() -> None:
    os.umask(0o022)  # the tests' servers run under other accounts
    BIN.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(CACHE, os.O_RDONLY), fcntl.LOCK_EX)
    for name, specification in CONDA_FORGE.items():
        install(name, specification, from_conda_forge)
    install("npm", json.dumps(NPM), from_npm)
    install("npm-postgresql", json.dumps(NPM_POSTGRESQL), from_npm)
    system = platform.freedesktop_os_release()
    if "ubuntu" in f"{system['ID']} {system.get('ID_LIKE')}":  # its Chromium is a snap, which has a /tmp of its own
        install("chromium", "chromium", from_playwright)
    for name, target in LINKS.items():
        link(name, CACHE / target)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit(f"pgfs: Installing the tests' programs failed: {error}\nhint: check the network, and run this again")
