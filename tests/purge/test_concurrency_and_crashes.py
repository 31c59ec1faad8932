"""A purge among writers, and one that dies."""

import contextlib
import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest


def test_writers_and_readers_of_other_files_notice_nothing(mount, work, secret):
    done = threading.Event()

    def append():
        with open(mount / "log", "ab", buffering=0) as log:
            count = 0
            while not done.wait(0.002):
                count += log.write(b".")
        return count

    def save():
        count = 0
        while not done.wait(0.005):
            count += 1
            (mount / "draft").write_text(str(count))
            os.rename(mount / "draft", mount / "saved")
            assert (mount / "saved").read_text() == str(count)
            assert "saved" in os.listdir(mount)
        return count

    with ThreadPoolExecutor() as pool:
        appended, saved = pool.submit(append), pool.submit(save)
        try:
            for _ in range(3):
                (mount / "key").write_bytes(secret)
                work.purge(matching=secret)
                assert (mount / "key").read_bytes() == b"*" * len(secret)
                work.purge("key")
                assert not (mount / "key").exists()
        finally:
            done.set()
    assert work.read("now", "log") == b"." * appended.result()
    assert work.read("now", "saved") == b"%d" % saved.result()


def test_a_database_that_held_it_stays_whole(mount, work, secret, is_dumped):
    with contextlib.closing(sqlite3.connect(mount / "db", isolation_level=None)) as database:
        database.execute("create table notes (text)")
        for number in range(60):
            database.execute("insert into notes values (?)", [f"{'x' * 7 * number} {secret.decode()}"])
    work.purge(matching=secret)
    with contextlib.closing(sqlite3.connect(mount / "db")) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert {text.split()[-1] for (text,) in database.execute("select * from notes")} == {"*" * len(secret)}
    assert not is_dumped(secret)


@pytest.mark.parametrize("stage", ["sealing the log", "searching the journal"])
def test_a_purge_that_is_interrupted_changes_nothing(mount, work, secret, stage):
    (mount / "key").write_bytes(secret)
    work.savepoint()

    def interrupt(doing):
        if doing.startswith(stage):
            raise RuntimeError

    with pytest.raises(RuntimeError):
        work.purge(matching=secret, progress=interrupt)
    (mount / "more").write_text("writers go on")
    assert (mount / "key").read_bytes() == work.read("now", "key") == secret
    assert work.check().purges == []
