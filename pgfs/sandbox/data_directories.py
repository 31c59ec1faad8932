"""Makes a service's missing data directories. The arguments are the mount point, and paths from the tree's root."""

import sys

from pgfs.sandbox.root_filesystem import open_below


def main() -> None:
    top, *wanted = sys.argv[2:]
    for path in wanted:
        try:
            open_below(top, path)  # a symlink could lead out of the tree
        except OSError as error:
            sys.exit(f"{path[1:]}: {error.strerror}")
