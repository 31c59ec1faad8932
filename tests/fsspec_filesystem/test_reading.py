"""Reading through fsspec: refs, ranges, symlinks, errors, and other threads and processes."""

import errno
import multiprocessing
import os
import pickle
import random
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import datetime

import fsspec
import pytest

import pgfs
from tests.support.buckets import MIB, noise

ODD_NAMES = ["a b", "a@b", "50%25", "q?x#y", "[1]*", "line\nbreak", "é猫", "back\\xff", os.fsdecode(b"\xff"), "a::b"]


def test_every_kind_of_ref_names_its_tree(fs, shop, pair):
    pair.main.run(["sh", "-c", "echo first > f"])
    step, moment = pair.main.steps()[-1].step, datetime.now()
    version = pair.main.savepoint("before: the agent ^").version
    pair.main.run(["sh", "-c", "echo second > f"])
    pair.theirs.sh("echo side > f")
    pair.side.savepoint("on side")
    first = ["before: the agent ^", f"v{version}", f"step:{step}", f"step:{step + 1}^", "task:last^", str(moment)]
    first += [f"@{moment.timestamp():.6f}", f"main@{moment.astimezone().isoformat()}"]
    expected = dict.fromkeys(first, b"first\n") | dict.fromkeys(["main", "now", "main@0s ago"], b"second\n")
    for ref, content in (expected | dict.fromkeys(["side", "side@now", "side@on side"], b"side\n")).items():
        with fsspec.open(f"pgfs://{shop}@{ref}/f") as file:
            assert file.read() == content, ref
        assert fs.glob(f"pgfs://{shop}@{ref}/*") == [f"{shop}@{ref}/f"]
    assert fs.cat(f"{shop}/f") == b"second\n"
    assert shop in fs.ls("", detail=False)


def test_odd_names_are_the_same_as_in_a_mount(fs, shop, pair):
    for name in ODD_NAMES:
        (pair.ours / name).write_bytes(os.fsencode(name))
        fs.pipe_file(f"{shop}@side/{name}/{name}", fs.cat_file(f"{shop}/{name}"))
        assert (pair.theirs / name / name).read_bytes() == os.fsencode(name)
    assert fs.ls(shop, detail=False) == sorted(f"{shop}/{name}" for name in ODD_NAMES)
    assert fs.find(f"{shop}@side") == sorted(f"{shop}@side/{name}/{name}" for name in ODD_NAMES)


def test_a_range_fetches_only_its_blocks(fs, shop, pair, fetched):
    (pair.ours / "big").write_bytes(data := noise(24 * MIB + 5))
    assert fs.cat_file(f"{shop}/big", -3) == data[-3:]
    assert fs.cat_file(f"{shop}/big", 9 * MIB - 1, 9 * MIB + 1) == data[9 * MIB - 1 : 9 * MIB + 1]
    assert sorted(fetched) == [8, 9, 24]
    fetched.clear()
    with fs.open(f"{shop}/big") as file:
        assert b"".join(iter(lambda: file.read(100_000), b"")) == data
        assert sorted(fetched) == list(range(25))
        chance = random.Random(0)
        for _ in range(30):
            start, length = chance.randrange(25 * MIB), chance.choice([0, 1, 70_000, 3 * MIB])
            file.seek(start)
            assert file.read(length) == data[start : start + length]
    for start, end in [(5, 2), (-5, -1), (None, 3), (1 << 40, None), (-(1 << 40), 4)]:
        assert fs.cat_file(f"{shop}/big", start, end) == data[start:end]


def test_lines_and_holes(fs, shop, pair):
    lines = [b"one\n", b"\n", bytes(2 * MIB) + b"\n", b"last"]
    with open(pair.ours / "f", "wb") as file:
        file.write(b"one\n\n")
        file.seek(2 * MIB, os.SEEK_CUR)
        file.write(b"\nlast")
    with fs.open(f"{shop}/f") as file:
        assert list(file) == lines
        file.seek(0)
        assert (file.readline(2), file.readlines()) == (b"on", [b"e\n", *lines[1:]])
    with pytest.raises(ValueError, match="closed"):
        file.readline()


def test_an_open_file_keeps_its_version_and_all_else_is_fresh(fs, shop, pair):
    (pair.ours / "f").write_bytes(old := noise(3 * MIB))
    assert fs.ls(shop, detail=False) == [f"{shop}/f"]
    key = fs.ukey(f"{shop}/f")
    with fs.open(f"{shop}/f") as file:
        assert file.read(10) == old[:10]
        pair.ours.sh("cp -p f copy; dd if=/dev/zero of=f bs=1M count=3 conv=notrunc; touch -r copy f")
        assert (fs.cat(f"{shop}/f"), len(fs.ls(shop))) == (bytes(3 * MIB), 2)
        assert fs.ukey(f"{shop}/f") != key
        pair.empty()
        assert (fs.exists(f"{shop}/f"), fs.ls(shop)) == (False, [])
        assert pickle.loads(pickle.dumps(file)).read() == file.read() == old[10:]


def test_symlinks_are_followed_inside_the_tree(fs, shop, pair):
    pair.ours.sh("""
        mkdir -p data/v1; echo one > data/v1/f; ln -s data/v1 latest; ln -s ../v1/f data/v1/link; ln -s .. data/up
        ln -s /etc/passwd absolute; ln -s ../x outside; ln -s loop loop; ln -s gone dangling; mkfifo pipe
    """)
    assert fs.cat(f"{shop}/latest/link") == fs.cat(f"{shop}/data/up/latest/f") == b"one\n"
    details = fs.info(f"{shop}/latest/link")
    assert [details[key] for key in ("type", "size", "islink", "destination")] == ["file", 4, True, "../v1/f"]
    assert fs.ls(f"{shop}/latest", detail=False) == [f"{shop}/latest/f", f"{shop}/latest/link"]
    assert fs.find(f"{shop}/data") == [f"{shop}/data/{name}" for name in ("up", "v1/f", "v1/link")]
    reasons = {"absolute": errno.EXDEV, "outside": errno.EXDEV, "loop": errno.ELOOP, "dangling": errno.ENOENT}
    for name, number in reasons.items():
        assert (fs.exists(f"{shop}/{name}"), fs.lexists(f"{shop}/{name}")) == (False, True)
        with pytest.raises(OSError, match="hint: ") as raised:
            fs.open(f"{shop}/{name}")
        assert raised.value.errno == number
    with pytest.raises(OSError, match="is a fifo"):
        fs.open(f"{shop}/pipe")

    fs.pipe(f"{shop}/latest/link", b"two\n")
    fs.rm(f"{shop}/latest", recursive=True)
    assert pair.ours.sh("cat data/v1/f; readlink data/v1/link; test ! -L latest") == "two\n../v1/f\n"


def test_errors_are_the_usual_ones_with_a_cause_and_a_hint(fs, shop, pair):
    pair.ours.sh("mkdir d; touch f")
    for path, kind, cause in [
        (f"{shop}/missing", FileNotFoundError, "There is nothing at /missing"),
        (f"{shop}/.pgfs", FileNotFoundError, "There is nothing at /.pgfs"),
        (f"{shop}@typo/f", FileNotFoundError, '"typo" is not a savepoint'),
        ("no-such-shop/f", FileNotFoundError, "There is no workspace named"),
        (f"{shop}/d", IsADirectoryError, "/d is a directory"),
        (f"{shop}/f/g", NotADirectoryError, "/f is not a directory"),
        (f"{shop}/a\0", OSError, "zero byte"),
        ("@main/f", OSError, "The name of a workspace"),
    ]:
        with pytest.raises(kind, match=f"{cause}.*\nhint: .") as raised:
            fs.open(path)
        assert isinstance(raised.value.__cause__, pgfs.PgfsError)
        assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_an_outage_does_not_look_like_an_empty_directory(shop, tmp_path):
    fs = fsspec.filesystem("pgfs", dsn=f"host={tmp_path} dbname=pgfs")
    for call in (fs.exists, fs.isdir, fs.isfile, fs.find, lambda path: fs.glob(f"{path}/*"), lambda p: [*fs.walk(p)]):
        with pytest.raises(OSError, match="hint: ") as raised:
            call(shop)
        assert isinstance(raised.value.__cause__, pgfs.UnavailableError)


def test_an_agent_cannot_get_at_an_unreadable_file(fs, shop, pair, monkeypatch):
    pair.ours.sh("echo secret > .env; echo open > app.py; ln -s .env pointer")
    version = pair.main.version()
    pair.main.set_policy('unreadable = [".env"]')
    try:
        with monkeypatch.context() as patch:
            patch.setenv("PGFS_ACTOR", "agent")
            for attempt in (
                lambda: fs.cat(f"{shop}/.env"),
                lambda: fs.cat(f"{shop}/pointer"),
                lambda: fs.open(f"{shop}@v{version}/.env"),
                lambda: fs.copy(f"{shop}/.env", f"{shop}@side/copy"),
                lambda: fs.mv(f"{shop}/.env", f"{shop}/moved"),
            ):
                with pytest.raises(PermissionError, match="unreadable"):
                    attempt()
            assert fs.cat(f"{shop}/app.py") == b"open\n"
        assert fs.cat(f"{shop}/.env") == b"secret\n"
    finally:
        pair.main.set_policy("")


def test_an_encrypted_workspace_needs_its_key(machine, api, tmp_path):
    pgfs.create_key(key := tmp_path / "key")
    pgfs.create_key(other := tmp_path / "other")
    mount = machine.mount("secret", "-w", f"secret-{os.urandom(4).hex()}", "--encrypt", "--key-file", key)
    mount.unmount()
    key, path, data = key.rename(tmp_path / "moved"), f"{mount.workspace}/f", b"confidential" + noise(MIB)
    fsspec.filesystem("pgfs", key_file=key).pipe(path, data)
    assert fsspec.filesystem("pgfs", key_file=key).cat(path) == data
    for fs in (fsspec.filesystem("pgfs"), fsspec.filesystem("pgfs", key_file=other)):
        assert fs.size(path) == len(data)
        for attempt in (fs.cat, fs.touch):
            with pytest.raises(PermissionError, match="key"):
                attempt(path)
    assert machine.psql("select count(*) from pgfs_data.chunk where position('confidential' in data) > 0") == "0"


def _copy_range(fs, source, number):
    fs.pipe(f"{source}-{number}", fs.cat_file(source, number * 1000, number * 1000 + 1000))


def test_threads_and_new_processes_share_a_filesystem(fs, unmounted):
    fs.pipe(source := f"{unmounted}/f", data := noise(10_000))
    with ThreadPoolExecutor(8) as threads, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for job in [threads.submit(_copy_range, fs, source, number) for number in range(1, 10)]:
            job.result()
        assert process.submit(fs.cat_file, source).result() == data
    assert b"".join(fs.cat(f"{source}-*").values()) == data[1000:]


_FORKING = """
import gc, os, sys, fsspec
fs, top = fsspec.filesystem("pgfs"), sys.argv[1]
fs.pipe(f"{top}/f", data := os.urandom(3 << 20))
reading, writing = fs.open(f"{top}/f"), fs.open(f"{top}/parent", "wb")
assert reading.read(5) == data[:5]
writing.write(data * 6)
fs.pipe(f"{top}/f", b"newer")
if not os.fork():
    del writing
    gc.collect()
    fs.pipe(f"{top}/child", reading.read())
    sys.exit()
assert os.wait()[1] == 0
assert fs.cat(f"{top}/child") == reading.read() == data[5:]
assert not fs.exists(f"{top}/parent")
writing.close()
assert fs.cat(f"{top}/parent") == data * 6
with fs.transaction:
    if not os.fork():
        try:
            fs.touch(f"{top}/lost")
        except OSError:
            os._exit(7)
        os._exit(0)
    assert os.wait()[1] >> 8 == 7
forgotten = fs.open(f"{top}/forgotten", "wb")
assert "pyfuse3" not in sys.modules
"""


def test_a_forked_child_goes_on_reading_and_leaves_its_parent_alone(fs, unmounted, pair):
    done = pair.ours.machine.execute([sys.executable, "-W", "ignore::DeprecationWarning", "-c", _FORKING, unmounted])
    assert "forgotten was never closed, so it was not written" in done.stderr
    assert "Traceback" not in done.stderr
    assert not fs.exists(f"{unmounted}/forgotten")
