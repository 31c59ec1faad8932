"""Makes a snapshot with pg_dump, and reads one with pg_restore.

A snapshot is pg_dump's directory format, with a manifest. It has an uncompressed file for each table, so a table that
has not changed has the same chunks as before.
"""

import contextlib
import filecmp
import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from pgfs.errors import PgfsError, UnavailableError
from pgfs.model.databases import Manifest
from pgfs.model.dsn import Dsn
from pgfs.store.attached.probe import Facts
from pgfs.store.private_server import binaries

LOCK_WAIT = "5s"
_LONGEST_SECONDS = 600
_ENTRY = re.compile(r"^(\d+); \d+ \d+ (.*)$", re.MULTILINE)
_VOLATILE = re.compile(rb"^(\\(un)?restrict |-- Dumped (from|by) ).*\n", re.MULTILINE)
_HINTS = {
    "row-level security": "use a role that owns the tables or has BYPASSRLS",
    "permission denied": "use a role that may read everything, as after: grant pg_read_all_data to ROLE",
    "timeout": "end the transaction that has locked the table",
    "must be owner": "use the role that owns everything, or restore only your own tables with --table",
    "is not available": "install that extension on this machine",
}


class Entry(NamedTuple):
    """A line of the dump's table of contents."""

    number: str
    label: str
    """The object's kind, schema, name and owner."""

    @property
    def is_data(self) -> bool:
        return self.label.startswith(("TABLE DATA ", "BLOBS "))


class Dump(NamedTuple):
    directory: Path
    tools: int
    """The major version of the pg_dump that made it."""

    def entries(self) -> list[Entry]:
        listed = run([binaries.client("pg_restore", self.tools), "--list", self.directory])
        return [Entry(*found) for found in _ENTRY.findall(listed.decode(errors="replace"))]

    @contextlib.contextmanager
    def restoring(self, entries: Iterable[Entry]) -> Iterator[list[str | Path]]:
        """Yields the start of a pg_restore command for just these entries."""
        with tempfile.NamedTemporaryFile("w") as listing:
            print(*(f"{entry.number};" for entry in entries), sep="\n", file=listing, flush=True)
            yield [binaries.client("pg_restore", self.tools), "--use-list", listing.name, self.directory]

    def script(self, entries: Iterable[Entry], *options: str) -> bytes:
        with self.restoring(entries) as command:
            return _VOLATILE.sub(b"", run([*command, "--file=-", *options]))

    def data_of(self, entry: Entry) -> Path:
        return self.directory / f"{entry.number}.dat"


def make(url: Dsn, facts: Facts, directory: Path, known: Mapping[str, str]) -> tuple[Manifest, dict[str, str]]:
    """One pg_dump is one read-only transaction. It fails if it cannot read every row.

    Returns also the hash of each table's rows by the hash of its file, which spares the next call that work as `known`.
    """
    program = binaries.client("pg_dump", facts.postgresql)
    options = [
        "--format=directory",
        "--compress=0",
        "--no-sync",
        "--no-subscriptions",
        "--lock-wait-timeout",
        LOCK_WAIT,
    ]
    run([program, *options, "--file", directory, *connecting(url)], url)
    dump = Dump(directory, binaries.major_of(program))
    entries, rows = dump.entries(), {}
    parts = [hashlib.sha256(dump.script(entry for entry in entries if not entry.is_data)).hexdigest()]
    for entry in entries:
        if entry.label.startswith("TABLE DATA "):
            file = _hash(dump.data_of(entry))
            rows[file] = known.get(file) or _hash_in_any_order(dump.data_of(entry))
            parts.append(f"{entry.label} {rows[file]}")
    parts += [f"{blob.name} {_hash(blob)}" for blob in sorted(directory.glob("blob_*.dat"))]
    digest = hashlib.sha256("\n".join(parts).encode()).hexdigest()
    roles = msgspec.json.decode(facts.roles or "[]", type=list[str])
    return Manifest(digest, facts.postgresql, dump.tools, facts.cluster, roles, facts.search_path), rows


def equal_tables(one: Dump, other: Dump) -> set[str]:
    """The labels of the tables' rows that both have alike, and as a partition either in both or in neither."""
    old, new = ({each.label: each for each in dump.entries()} for dump in (one, other))
    return {
        label
        for label in old.keys() & new.keys()
        if label.startswith("TABLE DATA ")
        and ((attachment := label.replace("DATA", "ATTACH", 1)) in old) == (attachment in new)
        and filecmp.cmp(one.data_of(old[label]), other.data_of(new[label]), shallow=False)
    }


def connecting(url: Dsn) -> list[str]:
    """A client's options. The password goes by environment()."""
    return ["--no-password", f"--dbname={url}"]


def environment(url: Dsn | None) -> dict[str, str]:
    """Without PG* variables, since `url` has those of its own caller. Messages are in English, for _HINTS."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PG", "LC_", "LANG"))}
    return kept | ({"PGPASSWORD": url.settings["password"]} if url and "password" in url.settings else {})


def run(command: Sequence[str | Path], url: Dsn | None = None) -> bytes:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment(url), cwd="/",
            timeout=_LONGEST_SECONDS,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"{Path(command[0]).name} took over {_LONGEST_SECONDS} s.", "try again") from None
    if done.returncode:
        raise failure(f"{Path(command[0]).name} failed", done.stderr)
    return done.stdout


def failure(what: str, printed: bytes) -> PgfsError:
    lines = printed.decode(errors="replace").splitlines() or ["it was killed"]
    line = next((line for line in lines if "error:" in line.lower()), lines[0])
    reason = re.sub(r".*\b(error|ERROR|FATAL): +", "", line).rstrip(".")
    hint = next((hint for sign, hint in _HINTS.items() if sign in reason), "fix that, and try again")
    return PgfsError(f"{what}: {reason}.", hint)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_in_any_order(path: Path) -> str:
    """An update moves a row, even if it changes no value."""
    with path.open("rb") as file:
        return f"{sum(int.from_bytes(hashlib.sha256(line).digest()) for line in file):x}"
