"""Real SQLite, in processes of its own."""

import shlex
import sys

_PROGRAM = """
import os, sqlite3, sys
connection = sqlite3.connect(sys.argv[1], isolation_level=None)
for statement in sys.argv[2:]:
    if statement == "die":
        os._exit(0)
    for row in connection.execute(statement):
        print(*row)
connection.close()
"""
SERVER = """
import sqlite3, sys
connection = sqlite3.connect("db", isolation_level=None)
while statement := open(sys.argv[1]).read():
    rows = connection.execute(statement).fetchall()
    with open(sys.argv[2], "w") as answers:
        print(*(value for row in rows for value in row), file=answers)
"""
"""Takes each statement from one named pipe, and answers on another."""
WAL = "pragma journal_mode = wal"
READ = "select count(*) from t"
CREATE = "create table t (i, v)"


def sql(*statements, path="db"):
    """A shell command. After the statement "die" it ends as if killed, which leaves its side files behind."""
    return shlex.join([sys.executable, "-S", "-c", _PROGRAM, path, *statements])


def fill(rows):
    numbers = f"with recursive n(i) as (select 1 union all select i + 1 from n where i < {rows})"
    return f"{numbers} insert into t select i, hex(randomblob(99)) from n"


def rows_in(mount, path="db"):
    """Of a database that must be sound."""
    count, verdict = mount.sh(sql(READ, "pragma integrity_check", path=path)).split(maxsplit=1)
    assert verdict == "ok\n"
    return int(count)
