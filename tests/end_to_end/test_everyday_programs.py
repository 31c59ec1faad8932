"""Real programs do their usual work on a mount. Nothing here uses the network."""

import contextlib
import ctypes
import json
import os
import sqlite3
import struct
import sys
import sysconfig
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgfs.config import MIB
from tests.support.calls import opened
from tests.support.trees import snapshot

LIBRARY = sysconfig.get_path("stdlib")


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_git_clones_rebases_and_collects_garbage(mount):
    mount.sh(f"""
        git init -qb main origin && cd origin && cp -r {LIBRARY}/email/*.py . && ln -s parser.py link
        git add -A && git commit -qm first && cd ..
        git clone -q origin linked && git clone -q --no-local origin copied && cd copied
        git switch -qc topic
        for n in 1 2 3; do echo "# $n" >> utils.py; git commit -qam "topic $n"; done
        git switch -q main && mkdir moved && git mv utils.py moved/ && chmod +x errors.py && git commit -qam move
        git switch -q topic && git rebase -q main
        echo draft >> errors.py && git stash -q && git gc -q --prune=now && git stash pop -q
        git push -q origin topic && git -C ../linked pull -q --ff-only origin topic
    """)
    mount.remount()
    assert mount.sh("git -C copied status --short") == " M errors.py\n"
    assert mount.sh("git -C linked log --format=%s").splitlines() == ["topic 3", "topic 2", "topic 1", "move", "first"]
    assert (mount / "linked/moved/utils.py").read_text().endswith("# 1\n# 2\n# 3\n")
    assert mount.sh("for r in *; do git -C $r fsck --strict --no-dangling --no-progress 2>&1; done") == ""


def build_wheel(directory, version):
    info = f"tiny-{version}.dist-info"
    files = {
        "tiny/__init__.py": f"def main():\n    print('tiny {version}')\n",
        f"tiny/only_in_{version}.py": "",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[console_scripts]\ntiny = tiny:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(directory / f"tiny-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)


@pytest.mark.parametrize(
    ("create", "install"),
    [
        pytest.param("python -m venv --without-pip", "python -m pip --isolated --python .venv install", id="pip"),
        # With its cache on the mount, uv installs by hard links.
        pytest.param(f"uv venv --python {sys.executable}", "uv pip install --python .venv", id="uv"),
    ],
)
def test_a_python_package_is_installed_upgraded_and_rolled_back(mount, create, install):
    for version in (1, 2):
        build_wheel(mount.path, version)
    environment = {"UV_CACHE_DIR": str(mount / "cache"), "UV_OFFLINE": "1", "UV_NO_CONFIG": "1"}
    install += " --quiet --no-index --find-links ."

    def installed():
        return mount.sh(".venv/bin/tiny"), [path.name for path in mount.path.glob(".venv/lib/*/*/tiny/only_*")]

    mount.sh(f"{create} .venv && {install} tiny==1 && pgfs savepoint", env=environment)
    assert installed() == ("tiny 1\n", ["only_in_1.py"])
    mount.sh(f"{install} tiny==2", env=environment)
    assert installed() == ("tiny 2\n", ["only_in_2.py"])
    mount.run("rollback")
    assert installed() == ("tiny 1\n", ["only_in_1.py"])


def test_npm_packs_installs_and_links(mount):
    dependencies = {"packed": "file:../packed/packed-1.0.0.tgz", "linked": "file:../linked"}
    files = {
        "packed/package.json": json.dumps({"name": "packed", "version": "1.0.0", "bin": {"greet": "greet.js"}}),
        "packed/greet.js": "#!/usr/bin/env node\nconsole.log(require('linked'))\n",
        "linked/package.json": json.dumps({"name": "linked", "version": "1.0.0"}),
        "linked/index.js": "module.exports = 'hello'\n",
        "app/package.json": json.dumps({"name": "app", "dependencies": dependencies}),
    }
    write_files(mount.path, files)
    settings = {"cache": str(mount / "cache"), "offline": "true", "audit": "false", "update_notifier": "false"}
    environment = {f"npm_config_{name}": value for name, value in settings.items()}
    mount.sh("cd packed && npm pack && cd ../app && npm install && npm ci", env=environment)
    assert mount.sh("app/node_modules/.bin/greet") == "hello\n"
    assert (mount / "app/node_modules/linked").is_symlink()


def test_make_builds_a_c_program_and_then_only_what_changed(mount):
    files = {
        "Makefile": "program: main.o libanswer.a\n\tcc -o $@ $^\nlibanswer.a: answer.o\n\tar rcs $@ $^\n",
        "main.c": '#include <stdio.h>\nint answer(void);\nint main(void) { printf("%d", answer()); }\n',
        "answer.c": "int answer(void) { return 1; }\n",
    }
    write_files(mount.path, files)
    assert mount.sh("make -s -j2 && ./program && make -q") == "1"
    mount.remount()
    mount.sh("make -q")
    rebuilt = mount.sh("sed -i s/1/2/ answer.c && make")
    assert ("answer.c" in rebuilt, "main.c" in rebuilt) == (True, False)
    assert mount.sh("./program") == "2"


COUNTING = """
import sqlite3, sys
database = sqlite3.connect("counts.db", timeout=100, isolation_level=None)
database.execute("pragma mmap_size = 10000000")
for _ in range(40):
    database.execute("begin immediate")
    (last,) = database.execute("select count(*) from counts").fetchone()
    database.execute("insert into counts values (?, randomblob(10000))", [last + 1])
    database.execute("commit")
"""


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_sqlite_loses_no_transaction_of_concurrent_writers(mount, journal):
    with contextlib.closing(sqlite3.connect(mount / "counts.db")) as database:
        assert database.execute(f"pragma journal_mode = {journal}").fetchall() == [(journal,)]
        database.execute("create table counts (number integer primary key, padding blob)")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: mount.machine.execute([sys.executable, "-Ic", COUNTING], cwd=mount.path), range(3)))
    with contextlib.closing(sqlite3.connect(mount / "counts.db", isolation_level=None)) as database:
        database.executescript("delete from counts where number % 2 = 1; vacuum")
    mount.remount()
    with contextlib.closing(sqlite3.connect(mount / "counts.db")) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert database.execute("select number from counts").fetchall() == [(n,) for n in range(2, 121, 2)]


@pytest.fixture
def source(machine):
    """A tree on the plain disk with one of everything."""
    root = machine.scratch / "source"
    write_files(root, {"d/plain": "plain", "caf\udce9": "latin", "read-only": "x", "empty": ""})
    (root / "read-only").chmod(0o444)
    (root / "link").symlink_to("d/plain")
    os.link(root / "d/plain", root / "hard")
    os.mkfifo(root / "fifo")
    os.setxattr(root / "d/plain", "user.note", b"\0\xff")
    with opened(root / "sparse") as descriptor:
        os.pwrite(descriptor, b"middle", 3 * MIB)
        os.ftruncate(descriptor, 8 * MIB)
    for number, path in enumerate([root, *root.rglob("*")]):
        os.utime(path, ns=(0, number * 10**17 + 123_456_789), follow_symlinks=False)
    return root


def as_copied(root):
    mtimes = {path.relative_to(root): path.lstat().st_mtime_ns for path in root.rglob("*")}
    return snapshot(root, exact=False), mtimes, (root / "sparse").stat().st_blocks * 512 < MIB


def test_tar_carries_a_tree_in_and_out(mount, source):
    tar, back = "tar --format=posix --xattrs --sparse", source.with_name("back")
    mount.sh(f"mkdir copy && {tar} -cC {source} . | {tar} -xpC copy")
    mount.remount()
    mount.sh(f"mkdir {back} && {tar} -cC copy . | {tar} -xpC {back}")
    assert as_copied(mount / "copy") == as_copied(back) == as_copied(source)


def test_rsync_mirrors_a_tree_and_then_finds_nothing_to_do(mount, source):
    rsync = f"rsync -aHX --sparse --delete --modify-window=-1 --itemize-changes {source}/ copy"
    mount.sh(rsync)
    assert as_copied(mount / "copy") == as_copied(source)
    (source / "empty").unlink()
    (source / "d/plain").write_text("changed")
    mount.sh(f"{rsync} --inplace --no-whole-file")
    mount.remount()
    assert as_copied(mount / "copy") == as_copied(source)
    assert mount.sh(rsync) == ""


def test_each_way_that_editors_save_is_one_version_of_the_file(mount):
    saves = {
        "in place": "echo in place > notes",
        "by a temporary file": "sed -i 's/in place/by a temporary file/' notes",
        "with a backup": "mv notes notes~ && echo with a backup > notes && sync notes && rm notes~",
    }
    mount.sh("echo first > notes")
    for text, save in saves.items():
        assert mount.sh(f"{save}; ls; cat notes") == f"notes\n{text}\n"
    history = "select text from pgfs.file_history where workspace = :ws and path = '/notes' order by version"
    assert [row["text"] for row in mount.sql(history)] == [f"{text}\n" for text in ["first", *saves]]


EVENTS = {0x2: "modify", 0x4: "attrib", 0x8: "close_write", 0x40: "moved_from", 0x80: "moved_to", 0x100: "create"}
EVENTS |= {0x200: "delete", 0x400: "delete_self", 0x800: "move_self", 0x8000: "ignored"}


@contextlib.contextmanager
def watching(*paths):
    """Yields a function that returns the inotify events since its last call."""
    libc, header, is_directory = ctypes.CDLL(None), struct.Struct("iIII"), 0x40000000
    with open(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "rb", buffering=0) as queue:
        watched = {libc.inotify_add_watch(queue.fileno(), os.fsencode(path), 0xFCE): path for path in paths}

        def events():
            found, data = [], queue.read(MIB) or b""
            while data:
                watch, mask, _, length = header.unpack_from(data)
                name, data = data[header.size :][:length].rstrip(b"\0"), data[header.size + length :]
                found.append((EVENTS[mask & ~is_directory], name.decode() or watched[watch].name))
            return found

        yield events


def test_a_watcher_sees_each_change_that_a_program_makes(mount):
    with watching(mount.path) as events:
        (mount / "a").write_text("one")
        (mount / "a").chmod(0o600)
        (mount / "a").rename(mount / "b")
        (mount / "b").unlink()
        assert events() == [
            *[(event, "a") for event in ("create", "modify", "close_write", "attrib", "moved_from")],
            *[(event, "b") for event in ("moved_to", "delete")],
        ]
