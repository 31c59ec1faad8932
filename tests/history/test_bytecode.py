"""Bytecode that Python has compiled again is no conflict, and Python then runs the right source."""

import sys

RUN = f"env -u PYTHONDONTWRITEBYTECODE -u PYTHONPYCACHEPREFIX {sys.executable} -Sc 'import app; print(app.word)'"


def test_undoing_a_rollback_after_python_has_run(mount):
    mount.sh(f"echo word = 1 > app.py; {RUN}; pgfs savepoint first; echo word = 2222 > app.py; {RUN}")
    assert mount.sh(f"pgfs rollback first >/dev/null 2>&1; {RUN}") == "1\n"
    mount.run("undo")
    assert mount.sh(RUN) == "2222\n"
    mount.check()


def test_undoing_a_rollback_that_brought_a_package_back(mount):
    mount.sh("mkdir app; echo word = 1 > app/__init__.py; pgfs savepoint first; rm -r app; echo word = 22 > app.py")
    assert mount.sh(f"pgfs rollback first >/dev/null 2>&1; {RUN}") == "1\n"
    mount.run("undo")
    assert mount.sh(RUN) == "22\n"
    mount.check()


def test_reverting_and_merging(mount):
    mount.sh(f"echo word = 1 > app.py; {RUN}; pgfs fork side")
    mount.run("run", "--actor", "agent", "--", "sh", "-c", f"echo word = 22 > app.py; {RUN}")
    mount.sh(f"touch -d 2001-01-01 app.py; {RUN}")
    mount.run("revert", "--actor", "agent", "--yes")
    assert mount.sh(RUN) == "1\n"
    mount.run("run", "--branch", "side", "--", "sh", "-c", f"echo word = 333 > app.py; {RUN}")
    mount.run("merge", "side")
    assert mount.sh(RUN) == "333\n"
    mount.check()
