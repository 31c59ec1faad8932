"""Kills the daemon under git, npm install, a C build and a SQLite writer.

No program may get an error. Each must leave what it leaves on the plain disk, and a new mount must show the same tree.
"""

import io
import json
import os
import sqlite3
import statistics
import subprocess
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from bench.rig import Failure, main
from pgfs.api import discovery
from pgfs.api.history import History
from tests.support import programs
from tests.support.harness import GIT_IDENTITY
from tests.support.trees import snapshot

_DATED = {"GIT_AUTHOR_DATE": "2020-01-01T00:00Z", "GIT_COMMITTER_DATE": "2020-01-01T00:00Z"}
# Each starts from nothing, and prints what it has made.
_SCRIPTS = {
    "git": """
        git init -q .
        for round in 1 2 3; do
            for n in $(seq 30); do mkdir -p d$((n % 5)); seq $((n * round)) > d$((n % 5))/$n; done
            git add -A; git commit -qm $round
        done
        git checkout -qb side HEAD~2; git rm -qr d1; git commit -qm side; git merge -qX ours -m merged - >&2 ||
            { git rm -qr d1; git commit -qm merged; }
        git gc -q; git fsck --strict; git status --porcelain; git rev-parse HEAD""",
    "npm install": """
        echo '{"name": "app"}' > package.json
        npm install --offline --no-audit --no-fund --loglevel=error --cache .cache ../../packages/*.tgz >&2
        find node_modules/*/ -type f | sort | xargs sha256sum""",
    "C build": """
        for n in $(seq 12); do echo "int f$n(void) { return $n; }" > f$n.c; echo "int f$n(void);" >> all.h; done
        printf '#include <stdio.h>\\n#include "all.h"\\nint main(void) { printf("%%d", %s); }\\n' \\
            "$(seq -f 'f%g()' -s + 12)" > main.c
        echo 'main: $(patsubst %.c,%.o,$(wildcard *.c))' > Makefile
        make -sj2; ./main; sha256sum *.o""",
}


def _pack(directory):
    directory.mkdir(parents=True)
    for number in range(8):
        files = {f"lib/{n % 4}/{n}.js": f"module.exports = {number * n};\n" * n for n in range(40)}
        files["package.json"] = json.dumps({"name": f"package-{number}", "version": "1.0.0"})
        with tarfile.open(directory / f"{number}.tgz", "w:gz") as archive:
            for name, text in files.items():
                member = tarfile.TarInfo(f"package/{name}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))


def _run(top, name):
    script = f'rm -rf "$1"; mkdir "$1"; cd "$1"; {_SCRIPTS[name]}'
    command, environment = ["bash", "-euo", "pipefail", "-c", script, "-", name], os.environ | GIT_IDENTITY | _DATED
    done = subprocess.run(command, cwd=top, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"{name} exited with {done.returncode}: {done.stderr}")
    return done.stdout


def _repeat(top, name, expected, stopping, totals):
    while not (stopping.is_set() and totals[name]):
        if _run(top, name) != expected:
            raise Failure(f"{name} has left something else than on the plain disk")
        totals[name] += 1


def _insert(path, mode, stopping, totals):
    name = f"SQLite commits in {mode} mode"
    database = sqlite3.connect(path, isolation_level=None)
    database.executescript(f"pragma journal_mode = {mode}; create table rows (n integer primary key, filler blob)")
    while not stopping.wait(0.005):
        database.execute("insert into rows values (?, randomblob(500))", [totals[name] + 1])
        totals[name] += 1
    database.close()
    database = sqlite3.connect(path)
    found = database.execute("select count(*), (select * from pragma_integrity_check) from rows").fetchone()
    database.close()
    if found != (totals[name], "ok"):
        raise Failure(f"after {totals[name]} {name}, the database has {found}")


def campaign(rig, count, random):
    programs.put_on_path()
    _pack(rig.scratch / "packages")
    (plain := rig.scratch / "plain").mkdir()
    expected = {name: _run(plain, name) for name in _SCRIPTS}
    rig.mount("takeovers")
    totals = dict.fromkeys([*_SCRIPTS, "SQLite commits in wal mode", "SQLite commits in delete mode"], 0)
    stopping, pauses = threading.Event(), []
    with ThreadPoolExecutor(5) as threads:
        working = [threads.submit(_repeat, rig.path, *each, stopping, totals) for each in expected.items()]
        working += [threads.submit(_insert, rig.path / f"{m}.db", m, stopping, totals) for m in ("wal", "delete")]
        try:
            for number in range(count):
                with rig.watched():
                    time.sleep(random.uniform(0.05, 1))
                    began = time.monotonic()
                    rig.kill_daemon()
                    (rig.path / f"taken over {number}").mkdir()
                    pauses.append(time.monotonic() - began)
                    rig.find_daemon()
                for failed in (each for each in working if each.done()):
                    failed.result()
                if number < count - 1:
                    yield totals
        finally:
            stopping.set()
    for each in working:
        each.result()
    shown = snapshot(rig.path)
    rig.unmount()
    rig.mount("takeovers")
    if wrong := [path for path, stored in snapshot(rig.path).items() if shown.pop(path, None) != stored] + list(shown):
        raise Failure(f"a new mount shows something else at {wrong[:10]}")
    if problems := History(rig.direct, rig.branch, discovery.tree_path).check().problems:
        raise Failure(f"pgfs check: {problems}")
    yield totals | {"median pause in s": round(statistics.median(pauses), 2), "longest in s": round(max(pauses), 2)}


if __name__ == "__main__":
    main(campaign, __doc__, 200)
