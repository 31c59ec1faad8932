"""Limits on what a tree may hold, which apply to mounts, imports and edits alike, and the reserved names."""

MAX_NAME_BYTES = 255
MAX_PATH_BYTES, MAX_PATH_NAMES = 16 << 10, 1024
"""For a new name, from the tree's root. Each operation logs its path, and runaway nesting would stall the commits."""
MAX_ENTRIES = 1_000_000
"""In one directory, which is loaded whole."""
PAST_DIRECTORY = b".pgfs"
"""The directory at the root that shows history, so nothing can be stored under this name."""
ASIDE_PREFIX = ".pgfs-aside-"
"""The prefix of the temporary names that an edit uses."""
LAYER_DIRECTORY = b".pgfs-layer"
"""At the root, this holds what sandboxes wrote outside the tree. It is stored like the rest, but never listed."""
LAYER = "/" + LAYER_DIRECTORY.decode()
LAYER_FILES = LAYER + "/files"
"""The files that a sandbox sees over the host's root. overlayfs's work directory is beside it."""
DATABASES = LAYER + "/db"
"""This has a directory for each development database."""
MAX_XATTR_BYTES = 128 << 10
"""For all names and values of one inode."""
MAX_XATTR_LIST_BYTES = MAX_XATTR_VALUE_BYTES = 64 << 10  # the kernel passes no more
XATTR_NAMESPACES = (b"user.", b"trusted.", b"security.")
"""The only other extended attributes allowed are the two ACLs in model/acls.py."""
OLDEST_SERVER = 15
"""PostgreSQL's major version."""
