"""Writes what a release stores, for all later versions to open: python -m tests.release.fixtures FORMAT

What they must find in it is noted as the kernel and SQL showed it at the time.
"""

import contextlib
import gzip
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import get_args

from pgfs.model import operations
from pgfs.store.log import spool
from pgfs.store.pg import migrations
from tests.release import homes
from tests.support import crashes
from tests.support.harness import NO_CREDENTIALS, Machine
from tests.support.seaweed import CREDENTIALS, Folder, Seaweed
from tests.support.trees import snapshot

HERE = Path(__file__).parent
VIEWS = ("operations", "file_history", "savepoints", "steps", "effects", "decisions", "seals")
MOUNT_POINTS = ("kept", "encrypted", "project", "packed", "encrypted-packs")
_FOR_GOOD = ("moments=36500d", "journal=36500d", "high=36500d", "every=off")
STAGES = {
    "thinned": """
        echo early >a; echo later >a; echo hunter2hunter2 >secret; echo private >purged; sync .pgfs
        pgfs purge purged --yes; echo hunter2hunter2 | pgfs purge --matching - --yes; pgfs gc --keep 0s
    """,
    "kinds": r"""
        mkdir -p d/e; echo one >d/text; ln d/text linked; ln -s d/text symlink; mkfifo fifo; chmod 755 d/text
        echo odd >$'odd\n\xff name'; touch -d '1969-07-20 20:17:40.123456789' old; touch empty
        python -c 'import os; os.setxattr("old", "user.note", bytes(range(256)))'
        yes 'three blocks' | head -c 2500K >large || true; printf patch | dd of=large bs=1 seek=1048574 conv=notrunc
        truncate -s 5M sparse; echo end >>sparse; seq 1500 >saved; sed -i 's/^700$/edited/' saved
        for n in $(seq 600); do echo $n; done >log; for n in $(seq 20); do echo $n >>log; sync .pgfs; done
        for n in $(seq 130); do : >d/e/$n; done; rm d/e/*
    """,
    "undone": "rm -r d; truncate -s 5 large",
    "edited": """
        pgfs rollback kinds
        pgfs fork side; pgfs run --branch side --actor agent -- sh -c 'echo two >>d/text; mv old d/moved'
        pgfs run --actor agent --inverse true -- sh -c 'echo wrong >a'; pgfs merge side; pgfs revert --step 2 --yes
        pgfs restore undone large; pgfs undo
        printf 'attached\\0' >../note; pgfs savepoint carrying -m 'With extras.' --meta key=value --attach ../note
    """,
}
_QUEUED = "echo queued >>d/text; mv large d/large; rm symlink; mkdir new; ln -s ../a new/link; chmod 640 a; chmod 644 a"
# Chunks that compress, and a last one that does not.
_PACKED = """
    for n in $(seq 20); do yes "line $n" | head -c 7K || true; done >large; sync .pgfs
    head -c 100 /dev/urandom >>large; echo small >small; pgfs gc
"""


def seen(root):
    return json.loads(json.dumps(snapshot(root), default=bytes.hex))


def rows(machine, view, workspace):
    """Content is hashed, to keep the notes small."""
    found = machine.sql(f"select * from pgfs.{view} where workspace = '{workspace}'")
    return [{name: _short(value) for name, value in row.items() if name != "workspace"} for row in found]


def migration_hashes():
    return {file.stem: hashlib.sha256(file.read_bytes()).hexdigest() for file in migrations.available()}


def spool_format():
    """All that an older pgfs must know to replay one."""
    records = (operations.Operation, operations.Caller, operations.Attributes)
    kinds = [kind for kind in get_args(operations.Kind) if kind != "edit"]  # a command commits that one, with no spool
    names = [*(record.__struct_fields__ for record in records), kinds, get_args(operations.Change)]
    return {spool.MAGIC.decode(): list(map(list, names))}


def _short(value):
    return hashlib.sha256(value.encode()).hexdigest() if isinstance(value, str) and len(value) > 200 else value


def _write_packs(directory, machine, folder, key):
    trees = {}
    for name, options in (("packed", ()), ("encrypted-packs", ("--encrypt", "--key-file", key))):
        mount = machine.mount(name, *options)
        mount.run("retention", *_FOR_GOOD)
        mount.run("objects", "set", folder.url, "--endpoint", folder.relay.endpoint, "--threshold", "64K")
        mount.sh(_PACKED)
        trees[name] = seen(mount)
        mount.unmount()
    for name in folder.sizes():
        (file := directory / "objects" / name.removeprefix(f"{folder.prefix}/")).parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_bytes(folder.get(name))
    return trees


def _write_project(machine):
    (project := machine.scratch / "project").mkdir()
    (project / "adopted").write_text("adopted\n")
    machine.run("init", project)
    machine.run("-C", project, "retention", *_FOR_GOOD)
    machine.run("-C", project, "hooks", "install", "claude", "--project", env={"HOME": str(machine.scratch)})


def write(directory, machine, folder):
    machine.run("key", "create", key := machine.scratch / "key")
    shutil.copy(key, directory / "key")
    encrypted = machine.mount("encrypted", "--encrypt", "--key-file", key)
    encrypted.run("retention", *_FOR_GOOD)
    encrypted.sh("seq 3000 >numbers")
    notes = {"migrations": migration_hashes(), "encrypted": seen(encrypted), "trees": {}}
    notes |= {"spool": spool_format(), "packed": _write_packs(directory, machine, folder, key)}
    _write_project(machine)
    machine.run("unmount", "--all")

    mount = machine.mount("kept")
    mount.run("retention", *_FOR_GOOD)
    mount.run("policy", "set", "-", input='protected = ["/secret"]\n')
    for name, script in STAGES.items():
        mount.sh(script)
        mount.run("savepoint", name)
        notes["trees"][name] = seen(mount)
        if name == "kinds":
            mount.run("backup", directory / "full.backup")
    mount.run("backup", directory / "increment.backup", "--since", directory / "full.backup")
    notes |= {"rows": {view: rows(machine, view, "kept") for view in VIEWS}, "head": mount.json("check")["head"]}

    dump = machine.execute(["pg_dump", "--no-owner", machine.run("server", "dsn").stdout.strip()]).stdout
    dump = re.sub(r"^\\(un)?restrict .*\n", "", dump, flags=re.MULTILINE)  # an older psql does not know these
    dump = re.sub(rf"{re.escape(str(machine.scratch))}[^\t]*", "a mount", dump)
    dump = dump.replace(folder.relay.endpoint, "http://objects.invalid")
    (directory / "database.sql.gz").write_bytes(gzip.compress(dump.encode(), mtime=0))

    machine.run("server", "stop", "--force")
    mount.sh(_QUEUED)
    notes["queued"] = seen(mount)
    crashes.kill(*crashes.freeze(mount.pid))
    (queue,) = (label.parent for label in machine.home.glob("spool/*/*/label.json"))
    shutil.copytree(queue, directory / "spool", ignore=shutil.ignore_patterns("lock", "owner"))
    (directory / "home.json").write_text(json.dumps(homes.collect(machine, MOUNT_POINTS), indent=1) + "\n")
    (directory / "notes.json.gz").write_bytes(gzip.compress(json.dumps(notes).encode(), mtime=0))


if __name__ == "__main__":
    (target := HERE / f"format-{int(sys.argv[1])}").mkdir()
    os.environ |= NO_CREDENTIALS
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryDirectory() as store,
        contextlib.ExitStack() as held,
    ):
        os.chmod(scratch, 0o755)
        bucket = Folder(held.enter_context(contextlib.closing(Seaweed(Path(store)))))
        held.callback(bucket.relay.close)
        own = Machine(Path(scratch, "home").resolve(), Path(scratch).resolve(), **CREDENTIALS)
        write(target, held.enter_context(contextlib.closing(own)), bucket)
