"""Programs that keep a file open while a test changes the tree."""

import contextlib
import subprocess
import sys

# Each opens its store and defines add() and count().
STORES = {
    "sqlite-wal": """
import sqlite3
db = sqlite3.connect("data/store", isolation_level=None)
db.executescript("pragma journal_mode = wal; create table if not exists orders (note)")
add = lambda: db.execute("insert into orders values (randomblob(3000))")
count = lambda: db.execute("select count(*) from orders").fetchone()[0]
""",
    "duckdb": """
import duckdb
db = duckdb.connect("data/store")
db.execute("create table if not exists orders (note int)")
add = lambda: db.execute("insert into orders values (1)")
count = lambda: db.execute("select count(*) from orders").fetchone()[0]
""",
    "lmdb": """
import lmdb, os
db = lmdb.open("data")
def add():
    with db.begin(write=True) as transaction:
        transaction.put(os.urandom(8), os.urandom(3000))
def count():
    with db.begin() as transaction:
        return transaction.stat()["entries"]
""",
    "flock": """
import fcntl, os
file = os.open("data/store", os.O_RDWR | os.O_CREAT)
fcntl.flock(file, fcntl.LOCK_EX)
count = lambda: os.fstat(file).st_size
add = lambda: os.pwrite(file, b"x", count())
""",
}
STORES["sqlite-delete"] = STORES["sqlite-wal"].replace("= wal", "= delete")

_ANSWERING = """
import sys
print("ready", flush=True)
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except Exception as error:
        print("failed:", type(error).__name__, flush=True)
"""


class App:
    def __init__(self, process):
        self.process, self.pid = process, process.pid

    def ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def add(self):
        """Whether that was acknowledged."""
        return not self.ask("add()").startswith("failed")

    def count(self):
        return int(self.ask("count()"))


@contextlib.contextmanager
def started(command, cwd, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([str(word) for word in command], cwd=cwd, **pipes, **options) as process:
        try:
            yield App(process)
        finally:
            process.kill()


@contextlib.contextmanager
def running(setup, cwd, **options):
    """Python that runs `setup`, and then evaluates each line that it is asked."""
    with started([sys.executable, "-c", setup + _ANSWERING], cwd, **options) as app:
        assert app.process.stdout.readline() == "ready\n"
        yield app
