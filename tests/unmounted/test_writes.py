"""Workspace.write(), mkdir(), remove(), rename() and edit()."""

import contextlib
import errno
import io
import itertools
import os
import random
import shutil
import stat
import subprocess

import pytest

import pgfs
from pgfs.store.pg.asyncpg_internals import Connection
from tests.support.effort import LONG, SEED
from tests.support.pairs import files


def tree_of(workspace, top="/", ref="now"):
    found = {}
    for entry in workspace.ls(ref, top):
        if entry.kind == "directory":
            found |= tree_of(workspace, entry.path.lstrip("/"), ref) or {entry.path + "/": None}
        else:
            found[entry.path] = workspace.read(ref, entry.path.lstrip("/"))
    return found


def test_the_four_calls(branch):
    branch.write("src/deep/a.txt", "é\n")
    branch.write("b", b"one")
    branch.write("b", b"2")
    branch.write("c", b"gone soon")
    branch.write("c", b"")
    branch.mkdir("empty/below")
    branch.mkdir("empty")
    assert tree_of(branch, ".") == {"/src/deep/a.txt": "é\n".encode(), "/b": b"2", "/c": b"", "/empty/below/": None}

    branch.rename("src", "lib/src")
    branch.rename("b", "c")
    branch.remove("empty/below")
    branch.remove("never", missing_ok=True)
    assert tree_of(branch, ".") == {"/lib/src/deep/a.txt": "é\n".encode(), "/c": b"2", "/empty/": None}
    branch.remove("lib", recursive=True)
    assert tree_of(branch, ".") == {"/c": b"2", "/empty/": None}


def test_each_kind_of_data(bare):
    large = random.Random(1).randbytes(3 << 20 | 12345)
    given = {
        "bytes": large, "array": bytearray(large), "view": memoryview(large), "file": io.BytesIO(large),
        "pieces": (large[at : at + 70_001] for at in range(0, len(large), 70_001)),
    }  # fmt: skip
    with bare.edit() as tree:
        for name, data in given.items():
            tree.write(name, data)
        tree.copy("file", "copy")
        assert tree.read("copy") == large
    assert {name: bare.read("now", name) == large for name in [*given, "copy"]} == dict.fromkeys([*given, "copy"], True)

    async def asynchronous():
        yield b""

    for wrong in (None, 7, asynchronous(), ["text"], [1, 2], io.StringIO("text"), "\ud800"):
        with pytest.raises(pgfs.UsageError):
            bare.write("bytes", wrong)
    assert bare.read("now", "bytes") == large


def test_a_block_is_one_change_or_none(branch):
    branch.write("kept", "old")
    before = branch.version()
    with pytest.raises(ZeroDivisionError), branch.edit() as tree:  # noqa: PT012
        tree.write("kept", "new")
        tree.write("big", bytes(2 << 20))
        _ = 1 / 0
    assert branch.version() == before

    with branch.edit() as tree:
        tree.write("kept", "first")
        tree.write("kept", tree.read("kept") + b" second")
        tree.write("d/x", "x")
        tree.write("d/x", "y")
        tree.rename("d", "e")
        assert [entry.name for entry in tree.ls()] == ["e", "kept"]
        assert (tree.exists("e/x"), tree.exists("d"), tree.exists("kept/x")) == (True, False, False)
        assert branch.version() == before
    assert tree.result.version == branch.version()
    assert tree_of(branch, ".") == {"/kept": b"first second", "/e/x": b"y"}
    with pytest.raises(pgfs.UsageError):
        tree.write("late", "")
    branch.undo()
    assert tree_of(branch, ".") == {"/kept": b"old"}


def test_a_mount_sees_an_overwrite_in_place(pair):
    pair.ours.sh("echo a long old content > f; chmod 4751 f; ln f other; ln -s f link; mkdir d; ln -s d to-d")
    os.setxattr(pair.ours / "f", "user.note", b"kept")
    before = os.stat(pair.ours / "f")
    with open(pair.ours / "f", "rb", buffering=0) as reader:
        assert reader.read() == b"a long old content\n"
        pair.main.write("link", "new")
        assert os.pread(reader.fileno(), 100, 0) == b"a long old content\n"  # it may be running the file
        assert (pair.ours / "other").read_text() == "new"
    pair.main.write("to-d/x", "x")
    after = os.stat(pair.ours / "other")
    assert (after.st_nlink, stat.S_IMODE(after.st_mode)) == (2, 0o751)
    assert after.st_mtime_ns >= before.st_mtime_ns
    assert os.getxattr(pair.ours / "f", "user.note") == b"kept"
    assert files(pair.ours) == {"f": "new", "other": "new", "link": "-> f", "to-d": "-> d", "d/x": "x"}

    pair.ours.sh("echo ' and more' >> f")
    pair.main.remove("link")
    pair.main.rename("to-d", "moved")
    assert pair.main.read("now", "other") == b"new and more\n"
    assert sorted(files(pair.ours)) == ["d/x", "f", "moved", "other"]


def test_bad_paths_change_nothing(pair):
    pair.ours.sh("mkdir -p d/sub e; touch f; mkfifo pipe")
    pair.ours.sh("ln -s loop loop; ln -s /etc/x out; ln -s ../x up; ln -s .pgfs p")
    with pgfs.open(name=pair.main.name) as named:
        before = named.version()
        for call, arguments, kind, code in [
            ("write", ("d", ""), IsADirectoryError, errno.EISDIR),
            ("write", (".", ""), IsADirectoryError, errno.EISDIR),
            ("write", ("new/", ""), IsADirectoryError, errno.EISDIR),
            ("write", ("f/x", ""), NotADirectoryError, errno.ENOTDIR),
            ("write", ("pipe", ""), OSError, errno.EINVAL),
            ("write", ("loop", ""), OSError, errno.ELOOP),
            ("write", ("out", ""), OSError, errno.EXDEV),
            ("write", ("up", ""), OSError, errno.EXDEV),
            ("write", (".pgfs/x", ""), OSError, errno.EACCES),
            ("write", ("p/x", ""), OSError, errno.EACCES),
            ("write", (".pgfs-layer/x", ""), OSError, errno.EACCES),
            ("write", ("new/" + "n" * 256, ""), OSError, errno.ENAMETOOLONG),
            ("mkdir", ("f",), FileExistsError, errno.EEXIST),
            ("remove", ("nothing",), FileNotFoundError, errno.ENOENT),
            ("remove", ("d",), OSError, errno.ENOTEMPTY),
            ("remove", ("/",), OSError, errno.EBUSY),
            ("rename", ("nothing", "x"), FileNotFoundError, errno.ENOENT),
            ("rename", ("d", "d/sub/d"), OSError, errno.EINVAL),
            ("rename", ("f", "e"), IsADirectoryError, errno.EISDIR),
            ("rename", ("e", "f"), NotADirectoryError, errno.ENOTDIR),
            ("rename", ("e", "d"), OSError, errno.ENOTEMPTY),
            ("rename", ("e", "."), OSError, errno.ENOTEMPTY),
        ]:
            with named.edit() as tree, pytest.raises(pgfs.PathError) as raised:  # the block goes on after it
                getattr(tree, call)(*arguments)
            assert (isinstance(raised.value, kind), raised.value.errno) == (True, code), (call, arguments)
            assert str(raised.value) == raised.value.cause
        for path in ("", "../x", "d/../../x", "a\0b", None, b"x", "\ud800"):
            with pytest.raises(pgfs.UsageError):
                named.write(path, "")
        assert named.version() == before


def test_a_watcher_sees_each_change(pair):
    pair.ours.sh("echo old > f; touch gone from")
    command = ["inotifywait", "-m", "--format", "%e %f", "-e", "create,delete,close_write,moved_to", pair.ours]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            assert any("established" in line for line in watcher.stderr)
            with pair.main.edit() as tree:
                tree.write("f", "new")
                tree.write("made", "new")
                tree.remove("gone")
                tree.rename("from", "to")
            pair.main.mkdir("last")
            seen = set(itertools.takewhile(lambda line: "last" not in line, map(str.strip, watcher.stdout)))
        finally:
            watcher.kill()
    assert {"CLOSE_WRITE,CLOSE f", "CREATE made", "DELETE gone"} <= seen
    assert {"CREATE to", "MOVED_TO to"} & seen


def test_a_workspace_that_could_not_be_filled_is_not_left_behind(pair):
    name = f"{pair.main.name}-new"
    with pytest.raises(pgfs.PgfsError):
        pgfs.create(name, io.BytesIO(b"not a tar archive" * 100))
    pgfs.create(name).close()
    with pytest.raises(pgfs.PgfsError, match="already"):
        pgfs.create(name)


def on_disk(top, call, path, argument):
    path = top / path
    if call == "write":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(argument)
    elif call == "mkdir":
        path.mkdir(parents=True, exist_ok=True)
    elif call == "remove":
        (shutil.rmtree if path.is_dir() else os.unlink)(path)
    else:
        os.lstat(path)
        if path in (top / argument).parents:
            raise OSError(errno.EINVAL, "into itself")
        (top / argument).parent.mkdir(parents=True, exist_ok=True)
        os.replace(path, top / argument)


def test_random_calls_agree_with_a_disk(bare, tmp_path):
    """Two handles take turns, so what each remembers of the tree is often out of date."""
    chance = random.Random(SEED)

    def some_path():
        return "/".join(chance.choices("abc", k=chance.randint(1, 3)))

    with pgfs.open(name=f"{bare.name}/{bare.branch}") as other:
        for turn in range(150 * LONG):
            writer, calls = chance.choice([bare, bare, other]), chance.choice([1, 1, 6])
            with writer.edit() if calls > 1 else contextlib.nullcontext(writer) as tree:
                for call in chance.choices(["write", "mkdir", "remove", "rename"], [5, 1, 2, 3], k=calls):
                    path, argument = some_path(), some_path() if call == "rename" else b"%d" % turn * (turn % 3)
                    options = {"recursive": True} if call == "remove" else {}
                    arguments = (path, argument)[: 1 + (call in ("write", "rename"))]
                    try:
                        on_disk(tmp_path, call, path, argument)
                    except OSError:
                        with pytest.raises(pgfs.PathError):
                            getattr(tree, call)(*arguments, **options)
                    else:
                        getattr(tree, call)(*arguments, **options)
            if turn % 10 == 9:
                wanted = {
                    f"/{name}": None if name[-1] == "/" else text.encode() for name, text in files(tmp_path).items()
                }
                assert tree_of(bare, ".") == wanted


def test_a_write_and_a_read_take_one_query_each(pair, monkeypatch):
    """Also in a large directory, and after a policy has appeared a write must not go unchecked."""
    with pgfs.create(f"{pair.main.name}-counted") as main:
        with main.edit() as tree:
            for number in range(300):
                tree.write(f"many/{number}", "")
        main.fork("try")
        with pgfs.open(name=f"{main.name}/try") as fork:
            assert len(fork.ls("now", "many")) == 300
            session = fork._handle.connection.database
        queries, original = [], Connection._do_execute

        async def counted(connection, query, *arguments, **options):
            queries.append(query)
            return await original(connection, query, *arguments, **options)

        with pgfs.open(name=f"{main.name}/try") as fork:
            assert fork._handle.connection.database is session
            monkeypatch.setattr(Connection, "_do_execute", counted)
            fork.write("many/7", "first")
            assert not [query for query in queries if "entries_at" in query]
            queries.clear()
            fork.write("many/7", "second")
            assert fork.read("now", "many/7") == b"second"
            assert len(queries) == 2

            main.set_policy('protected = ["/many"]')
            monkeypatch.setenv("PGFS_ACTOR", "agent")
            with pytest.raises(pgfs.RefusedError):
                fork.write("many/7", "third")
