"""What a tree may hold, however it is written."""

MAX_NAME_BYTES = 255
MAX_PATH_BYTES, MAX_PATH_NAMES = 16 << 10, 1024
"""For a new name, from the tree's root. Each operation logs its path, and runaway nesting would stall the commits."""
MAX_ENTRIES = 1_000_000
"""In one directory, which is loaded whole."""
PAST_DIRECTORY = b".pgfs"
"""At the root, this name leads to the past, so nothing can be stored under it."""
ASIDE_PREFIX = ".pgfs-aside-"
"""Of the names that an edit uses only in passing."""
LAYER_DIRECTORY = b".pgfs-layer"
"""At the root, this holds what sandboxes wrote outside the tree. It is stored like the rest, but never listed."""
LAYER = "/" + LAYER_DIRECTORY.decode()
LAYER_FILES = LAYER + "/files"
"""What shows over the host's root. Beside it is overlayfs's own directory."""
MAX_XATTR_BYTES = 128 << 10
"""For all names and values of one inode."""
MAX_XATTR_LIST_BYTES = MAX_XATTR_VALUE_BYTES = 64 << 10  # the kernel passes no more
XATTR_NAMESPACES = (b"user.", b"trusted.", b"security.")
"""Beside these there are only the two names of model/acls.py."""
OLDEST_SERVER = 15
"""PostgreSQL's major version."""
