"""Installs the real agents into the tests' cache, and runs the cases with them. Arguments go to pytest."""

import json
import os
import sys
from pathlib import Path

from scripts.install_programs import from_npm, install
from tests.real_agents.drivers import DIRECTORY, PACKAGES

if not os.environ.get("PGFS_TEST_AGENTS"):
    install(DIRECTORY.name, json.dumps(PACKAGES), from_npm)
os.execv(sys.executable, [sys.executable, "-m", "pytest", str(Path(__file__).with_name("cases.py")), *sys.argv[1:]])
