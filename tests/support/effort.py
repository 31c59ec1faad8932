"""What randomised tests take from the environment."""

import os

SEED = int(os.environ.get("PGFS_TEST_SEED", "20261225"))
LONG = int(os.environ.get("PGFS_TEST_LONG", "1"))
"""Multiplies the work."""
