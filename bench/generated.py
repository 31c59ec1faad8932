"""A workspace of any size with ten operations for each file, generated in SQL: a mount would take an hour.

Its rows are those of a program that writes every file three times while the clock stands still, in batches of 300 or
400 operations. The batches' digests and chain are fake, so `pgfs check` objects to them. All files share three chunks,
and the secondary indexes are built afterwards.
"""

import os
from pathlib import Path

from bench.lab import Lab, expect

WORKSPACE = "generated"
EDITIONS = [f"edition {number}\n" for number in range(3)]
"""What each file has held."""
_FAN_OUT = 100


def large_count(lab: Lab) -> int:
    return _FAN_OUT * lab.sized(10_000, least=10)


def database(lab: Lab, prefix: str, files: int) -> str:
    def fill(name: str) -> None:
        with lab.mounted(WORKSPACE, lab.dsn(name)) as (top, _):
            for leaf in range(files // _FAN_OUT):
                (top / f"{leaf // _FAN_OUT}/{leaf % _FAN_OUT}").mkdir(parents=True)
        script = Path(__file__).with_suffix(".sql").read_text()
        lab.sql(script, name, files=files, uid=os.getuid(), gid=os.getgid())
        operations = lab.sql("select count(*) from pgfs_data.operation where process = 'generator'", name)
        expect("operations", int(operations), 10 * files)

    return lab.kept_database(prefix, fill)
