"""Installs a package from conda-forge, with no conda: conda_forge.py DIRECTORY SPECIFICATION"""

import asyncio
import os
import shutil
import sys
import tempfile
from pathlib import Path


def install(directory: Path, specification: str, cache: Path) -> None:
    import rattler

    async def run() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            [specification],
            gateway=rattler.Gateway(cache_dir=cache / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, directory, cache_dir=cache / "packages", show_progress=False)

    asyncio.run(run())


def main(directory: Path, specification: str) -> None:
    os.umask(0o022)  # root's server runs under another account
    directory.mkdir(parents=True)
    try:
        with tempfile.TemporaryDirectory(dir=directory.parent) as cache:
            install(directory, specification, Path(cache))
    except BaseException:
        shutil.rmtree(directory)
        raise


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2])
    except Exception as error:
        remedy = "move it away" if isinstance(error, FileExistsError) else "check the network"
        sys.exit(f"pgfs: Installing {sys.argv[2]} failed: {error}\nhint: {remedy}, and run this again")
