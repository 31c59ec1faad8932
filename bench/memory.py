"""The peak resident memory of a mount's processes. Each piece of work has a new mount, and is done once."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from bench import generated
from bench.lab import Lab, digest_of, expect, unique, write_random
from bench.report import HEADER, Table, Target, number
from tests.support.harness import children

_TARGET = Target(512, " MiB")


def peak_mebibytes(pid: int) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def run(lab: Lab) -> Table:
    table = Table("Memory", ["Peak resident size", "Committer", "Daemon", *HEADER[1:]])

    @contextlib.contextmanager
    def watching(work: str, name: str, dsn: str | None = None) -> Iterator[Path]:
        with lab.mounted(name, dsn) as (top, daemon):
            yield top
            lab.settle(top)
            (committer,) = (
                pid for pid in children(daemon) if b"committer" in Path(f"/proc/{pid}/cmdline").read_bytes()
            )
            table.add(work, f"{number(peak_mebibytes(committer))} MiB", *_TARGET.judge(peak_mebibytes(daemon)))

    files, mebibytes, entries = generated.large_count(lab), lab.sized(5 * 1024), lab.sized(200_000)
    large = lab.dsn(generated.database(lab, "large", files))
    with watching(f"walking {files:,} files", generated.WORKSPACE, large) as top:
        expect("files walked", lab.count_files(top), files)

    name = unique("large")
    with watching(f"writing {mebibytes:,} MiB", name) as top:
        digest = write_random(top / "large", mebibytes)
    with watching(f"reading {mebibytes:,} MiB", name) as top:
        expect("the large file", digest_of(top / "large"), digest)

    name = unique("wide")
    with watching(f"creating and listing {entries:,} entries of one directory", name) as top:
        for entry in range(entries):
            os.close(os.open(top / f"entry-{entry}", os.O_CREAT | os.O_WRONLY, 0o644))
        expect("entries", lab.count_files(top), entries)
    with watching("listing them in a new mount", name) as top:
        expect("entries", lab.count_files(top), entries)
    lab.new_database("pgfs")  # gives the space back
    return table
