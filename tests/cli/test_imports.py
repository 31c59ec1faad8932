"""Each command and each process can be the first that a new interpreter imports.

Most tests fork a process that has pgfs loaded, which hides a module that works only if another was imported before it.
"""

import subprocess
import sys
from pathlib import Path

import pytest

import pgfs

_PACKAGE = Path(pgfs.__file__).parent
_COMMANDS = sorted(_PACKAGE.glob("cli/commands/[!_]*.py"))
_PROCESSES = sorted(file for file in _PACKAGE.rglob("*.py") if b'if __name__ == "__main__":' in file.read_bytes())
_MODULES = [".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts) for file in (*_COMMANDS, *_PROCESSES)]
assert _COMMANDS
assert _PROCESSES


@pytest.mark.parametrize("module", [*_MODULES, "pgfs.aio"])
def test_it_imports_in_a_new_interpreter(module):
    done = subprocess.run([sys.executable, "-P", "-c", f"import {module}"], cwd="/", capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("arguments", "slow"),
    [
        (["savepoint"], {"asyncpg", "trio"}),
        (["rollback"], {"asyncpg", "trio"}),
        (["run", "--", "true"], {"asyncpg", "trio"}),
    ],
)
def test_the_frequent_commands_import_no_slow_library_on_a_mount(mount, arguments, slow):
    mount.machine.run("-C", mount.path, "savepoint")
    mount.sh("echo one >a")
    done = mount.machine.execute([sys.executable, "-P", "-X", "importtime", "-m", "pgfs", "-C", mount.path, *arguments])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "pgfs.api.handle" in imported
    assert imported & slow == set()


@pytest.mark.parametrize(
    ("module", "slow"),
    [("pgfs.daemon.early_daemon", {"msgspec", "typing"}), ("pgfs.store.log.writers", {"pgfs.store.log.batches"})],
)
def test_a_module_on_the_way_to_a_mount_stays_light(module, slow):
    script = f"import sys; before = set(sys.modules); import {module}; print(*sys.modules.keys() - before)"
    imported = set(subprocess.check_output([sys.executable, "-P", "-c", script], cwd="/", text=True).split())
    assert module in imported
    assert imported & slow == set()
