"""Writing through fsspec: whole files or nothing, appends, and transactions."""

import errno
import gzip
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.buckets import MIB, noise
from tests.support.pairs import files


def edits_since(workspace, version):
    return len(list(workspace.log(since=f"v{version}", kinds=["edit"])))


def test_a_write_is_logged_and_a_mount_sees_it_when_the_file_is_closed(fs, shop, pair):
    with pair.main.step("export", actor="exporter") as step, fs.open(f"{shop}/out/new.txt", "w") as file:
        file.write("é\n")
        file.flush()
        assert files(pair.ours) == {}
    assert (files(pair.ours), files(pair.theirs)) == ({"out/new.txt": "é"}, {})
    entry = next(pair.main.log("out/new.txt"))
    assert (entry.actor, entry.step) == ("exporter", step.number)


def test_only_a_branch_can_be_changed(fs, shop, pair):
    fs.pipe(f"{shop}@main@now/f", b"kept")
    pair.main.savepoint("frozen")
    for ref in ("frozen", f"v{pair.main.version()}", "main@0s ago", "typo"):
        path = f"{shop}@{ref}/f"
        for attempt in (fs.touch, fs.rm, fs.makedirs, lambda path: fs.open(path, "ab"), lambda p: fs.mv(p, p + "2")):
            with pytest.raises(OSError, match=r"only a branch can be changed.*\nhint: .* fork") as raised:
                attempt(path)
            assert raised.value.errno == errno.EROFS
    assert files(pair.ours) == {"f": "kept"}


@pytest.mark.parametrize("options", [{"mode": "wb"}, {"mode": "a"}, {"mode": "w", "compression": "gzip"}])
def test_a_failed_or_discarded_write_changes_nothing(fs, shop, pair, options):
    fs.pipe(path := f"{shop}/f", b"kept")
    version, data = pair.main.version(), b"x" if "b" in options["mode"] else "x"
    with pytest.raises(KeyError), fs.open(path, **options) as file:  # noqa: PT012
        file.write(data * MIB)
        raise KeyError
    with fs.open(path, autocommit=False, **options) as file:
        file.write(data)
    file.discard()
    del file
    assert pair.main.version() == version

    with fs.open(path, autocommit=False, **options) as file:
        file.write(data)
    file.commit()
    stored = fs.cat(path)
    assert (gzip.decompress(stored) if "compression" in options else stored.removeprefix(b"kept")) == b"x"


def test_a_file_that_lost_a_piece_cannot_be_closed(fs, shop, pair):
    file = fs.open(f"{shop}/f", "wb")
    pair.main.set_quota("1M")
    try:
        with pytest.raises(OSError, match="quota") as raised:
            file.write(noise(33 * MIB, 7))
    finally:
        pair.main.set_quota(None)
    assert raised.value.errno == errno.EDQUOT
    file.write(b"rest")
    with pytest.raises(OSError, match="quota"):
        file.close()
    assert files(pair.ours) == {}


def test_a_large_write_streams(fs, unmounted):
    piece, count = noise(MIB + 7), 100
    tracemalloc.start()
    try:
        with fs.open(f"{unmounted}/big", "wb") as file:
            for _ in range(count):
                file.write(piece)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 75 * MIB
    with fs.open(f"{unmounted}/big") as file:
        assert [file.read(len(piece)) == piece for _ in range(count + 1)] == [True] * count + [False]


def test_appends_read_no_content_and_lose_none(fs, shop, pair, fetched):
    parts = [noise(size, size) for size in (MIB - 3, 10, 0, 2 * MIB, 40_000)]
    for number, part in enumerate(parts):
        with fs.open(f"{shop}/log", "ab") as file:
            assert file.tell() == sum(map(len, parts[:number]))
            file.write(part)
    with fs.open(f"{shop}/log", "ab") as first, fs.open(f"{shop}/log", "ab") as second:
        first.write(b"3")
        second.write(b"2")
        pair.ours.sh("printf 1 >> log")
    assert fetched == []
    assert (pair.ours / "log").read_bytes() == fs.cat(f"{shop}/log") == b"".join(parts) + b"123"


def test_only_one_of_two_exclusive_creations_succeeds(fs, shop):
    first, second = fs.open(f"{shop}/lock", "xb"), fs.open(f"{shop}/lock", "xb")
    first.write(b"first")
    first.close()
    with pytest.raises(FileExistsError):
        second.close()
    assert fs.cat(f"{shop}/lock") == b"first"


def test_a_transaction_is_one_edit(fs, shop, pair):
    pair.ours.sh("echo old > old; echo gone > gone")
    before, version = files(pair.ours), pair.main.version()

    def change():
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda n: fs.pipe(f"{shop}/parts/{n}", b"%d" % n), range(3)))
        fs.mv(f"{shop}/old", f"{shop}@main/new")
        fs.rm(f"{shop}/gone")
        fs.open(f"{shop}/unclosed", "w").write("text")
        assert files(pair.ours) == before

    with pytest.raises(OSError, match="changes one branch"), fs.transaction:  # noqa: PT012
        change()
        fs.touch(f"{shop}@side/f")
    assert pair.main.version() == version
    with fs.transaction:
        change()
    assert files(pair.ours) == {"parts/0": "0", "parts/1": "1", "parts/2": "2", "new": "old", "unclosed": "text"}
    assert edits_since(pair.main, version) == 1
    pair.main.undo()
    assert files(pair.ours) == before

    fs.start_transaction()
    fs.pipe(f"{shop}/other", b"x")
    fs.pipe_file(f"{shop}/taken", b"ours", mode="create")
    pair.ours.sh("echo theirs > taken")
    with pytest.raises(FileExistsError):
        fs.end_transaction()
    fs.touch(f"{shop}/later")
    assert files(pair.ours) == before | {"taken": "theirs", "later": ""}


def test_a_call_on_many_files_is_one_edit_and_a_copy_reads_no_content(fs, shop, pair, tmp_path, fetched):
    for name in "abc":
        (tmp_path / name).write_text(name)
    version = pair.main.version()
    fs.put(f"{tmp_path}/", f"{shop}/up", recursive=True)
    saved = pair.main.version()
    fs.rm([f"{shop}/up/a", f"{shop}/up/b"])
    fs.copy(f"{shop}@v{saved}/up", f"{shop}/back", recursive=True)
    fs.mv(f"{shop}/back/[ab]", f"{shop}/up")
    with pytest.raises(FileNotFoundError):
        fs.rm([f"{shop}/up/c", f"{shop}/missing", f"{shop}/back/c"])
    assert files(pair.ours) == {"up/a": "a", "up/b": "b", "up/c": "c", "back/c": "c"}
    assert (edits_since(pair.main, version), fetched) == (4, [])


def test_directories_are_real(fs, shop, pair):
    fs.makedirs(f"{shop}/a/b")
    fs.touch(f"{shop}/f")
    for attempt, number in [
        (lambda: fs.mkdir(f"{shop}/a"), errno.EEXIST),
        (lambda: fs.mkdir(f"{shop}/x/y", create_parents=False), errno.ENOENT),
        (lambda: fs.rmdir(f"{shop}/a"), errno.ENOTEMPTY),
        (lambda: fs.rmdir(f"{shop}/f"), errno.ENOTDIR),
        (lambda: fs.rm(f"{shop}/a"), errno.EISDIR),
        (lambda: fs.rm(shop, recursive=True), errno.EBUSY),
        (lambda: fs.open(f"{shop}/a", "wb"), errno.EISDIR),
        (lambda: fs.mv(f"{shop}/f", f"{shop}@side/f"), errno.EXDEV),
    ]:
        with pytest.raises(OSError, match="hint: ") as raised:
            attempt()
        assert raised.value.errno == number
    fs.rmdir(f"{shop}/a/b")
    assert files(pair.ours) == {"a/": "", "f": ""}
