"""Writes a snapshot to an attached database, in one transaction of psql."""

import contextlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pgfs.model.dsn import Dsn
from pgfs.store.attached import dumps
from pgfs.store.attached.dumps import LOCK_WAIT, Dump
from pgfs.store.private_server import binaries

_BEGIN = f"""
begin; set local lock_timeout = '{LOCK_WAIT}'; set local statement_timeout = 0; set local client_min_messages = error;
set local idle_in_transaction_session_timeout = 0; set local search_path = pg_catalog;
select format('lock table only %s in exclusive mode', oid::regclass) from pg_class c
where relkind in ('r', 'p') and relpersistence <> 't' and pg_has_role(relowner, 'usage')
  and relnamespace not in ('pg_catalog'::regnamespace, 'information_schema'::regnamespace) order by oid \\gexec
"""
# A dump takes the schema `public` for granted, but people reset a database by dropping it, and may create it anew.
# From version 15 on, a dump says how the schema differs from the one that these statements make.
_PUBLIC = """
select statement from (values
    (1, 'create schema public', to_regnamespace('public') is null),
    (2, 'grant usage on schema public to public', {tools} >= 15),
    (3, $$comment on schema public is 'standard public schema'$$, true),
    (4, 'alter schema public owner to pg_database_owner', pg_has_role(to_regrole('pg_database_owner')::oid, 'usage'))
) s(n, statement, is_due) where is_due and ({is_remade} or to_regnamespace('public') is null) order by n \\gexec
"""
# The role often does not own these, so it could neither drop them nor create them.
_STAYS = re.compile(r"(COMMENT - )?(SCHEMA|EXTENSION|EVENT TRIGGER) |DEFAULT ACL ")
_UNWANTED_SETTING = re.compile(rb"SET (lock|transaction)_timeout = 0;\n")
_FIRST_OBJECT = re.compile(rb"^-- (Data for )?Name: ", re.MULTILINE)


class Transaction:
    """While it is open, others can read the tables but not change them. So a snapshot then misses nothing."""

    def __init__(self, psql: "subprocess.Popen[bytes]", errors: IO[bytes]) -> None:
        assert psql.stdin
        assert psql.stdout
        self._psql, self._input, self._output, self._errors = psql, psql.stdin, psql.stdout, errors

    def execute(self, script: bytes, has_committed: bool = False) -> None:
        """Returns when the server has done it."""
        with contextlib.suppress(BrokenPipeError):
            self._input.write(script + b"\n\\echo done\n")
            self._input.flush()
        if self._output.readline() == b"done\n":
            return
        is_in_doubt = self._psql.wait() == 2 and has_committed  # psql's status for a lost connection
        self._errors.seek(0)
        outcome = "The restore may or may not have been committed" if is_in_doubt else "Nothing was restored"
        raise dumps.failure(outcome, self._errors.read())

    def replace_all(self, present: Dump, wanted: Dump) -> None:
        """Drops what `present` has, creates what `wanted` has, and commits."""
        old, new = {each.label: each for each in present.entries()}, wanted.entries()
        staying = {each.label for each in new if each.label in old and _STAYS.match(each.label)}
        # The unchanged rows of an extension's own table.
        staying |= {label for label in dumps.equal_tables(present, wanted) if label.replace(" DATA", "", 1) not in old}
        doomed = [each for each in present.entries() if not (each.is_data or each.label in staying)]
        # With --clean, the script first drops all its objects, and then creates them.
        drops = _FIRST_OBJECT.split(present.script(doomed, "--clean", "--if-exists"))[0]
        self.execute(portable(drops))
        if any(" public " in each.label for each in new):
            is_remade = any(each.label.startswith("SCHEMA - public ") for each in doomed)
            self.execute(_PUBLIC.format(is_remade=is_remade, tools=wanted.tools).encode())
        with wanted.restoring(each for each in new if each.label not in staying) as command:
            self._run_and_commit([*command, "--file=-", "--single-transaction"])

    def _run_and_commit(self, command: list[str | Path]) -> None:
        """The program's last statement is the commit, so there is none if the program fails."""
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._errors, cwd="/") as source:
            assert source.stdout
            with contextlib.suppress(BrokenPipeError):
                copy_script(source.stdout, self._input)
        if source.returncode:
            self._psql.kill()
        self.execute(b"", has_committed=True)


def portable(script: bytes) -> bytes:
    """pg_dump's script, without the settings that an older server lacks or that would let it wait for ever."""
    start = first.start() if (first := _FIRST_OBJECT.search(script)) else len(script)
    return _UNWANTED_SETTING.sub(b"", script[:start]) + script[start:]


def copy_script(source: IO[bytes], sink: IO[bytes]) -> None:
    """As portable(), for a script of any size."""
    for line in source:
        sink.write(portable(line))
        if _FIRST_OBJECT.match(line):
            break
    shutil.copyfileobj(source, sink)


@contextlib.contextmanager
def transaction(url: Dsn, tools: int) -> Iterator[Transaction]:
    """If the block ends without a commit, nothing is changed."""
    options = ["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", "--output=/dev/null", "--file=-"]
    with tempfile.TemporaryFile() as errors:
        psql = subprocess.Popen(
            [binaries.client("psql", tools), *options, *dumps.connecting(url)],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=dumps.environment(url), cwd="/",
        )  # fmt: skip
        try:
            (begun := Transaction(psql, errors)).execute(_BEGIN.encode())
            yield begun
        finally:
            psql.kill()
            with contextlib.suppress(BrokenPipeError):
                psql.communicate()
