"""Reading data through fsspec, and the same through a mount."""

import hashlib
from collections.abc import Callable
from typing import Any

import duckdb
import fsspec
import numpy as np
import pandas as pd
import pyarrow.dataset as ds

from bench.lab import Lab, Samples, expect, unique, write_random
from bench.report import HEADER, Table, duration, number, slowdown

_MEBIBYTES, _ROWS, _PARTITIONS = 256, 2_000_000, 100


def _in_pieces(top: str) -> list[bytes]:
    """The start of each piece. Hashing them would take as long as reading."""
    with fsspec.open(f"{top}/big") as file:
        return [piece[:8] for piece in iter(lambda: file.read(1 << 20), b"")]


def _at_once(top: str) -> bytes:
    with fsspec.open(f"{top}/big") as file:
        return file.read()


def _frame(top: str, columns: list[str] | None = None) -> int:
    return pd.read_parquet(f"{top}/orders.parquet", columns=columns).quantity.sum()


def _query(top: str, source: str) -> int:
    with duckdb.connect() as database:
        database.register_filesystem(fsspec.filesystem("pgfs"))
        return database.sql(f"select sum(quantity) from '{top}/{source}'").fetchall()[0][0]


def _dataset(top: str) -> int:
    source = top.replace("pgfs://", "fsspec+pgfs://")
    return ds.dataset(f"{source}/parts", partitioning="hive").to_table()["quantity"].to_numpy().sum()


def run(lab: Lab) -> Table:
    name, samples, size, rows = unique("data"), Samples(), lab.sized(_MEBIBYTES), lab.sized(_ROWS)
    chance, partitions = np.random.default_rng(0), lab.sized(_PARTITIONS, 2)
    orders = pd.DataFrame({f"price{n}": chance.random(rows) for n in range(4)})
    orders["quantity"], orders["shop"] = chance.integers(100, size=rows), np.arange(rows) * partitions // rows
    with lab.mounted(name) as (mount, _):
        digest = write_random(mount / "big", size)
        orders.to_parquet(mount / "orders.parquet", row_group_size=250_000)
        orders.to_parquet(mount / "parts", partition_cols=["shop"])
        orders[: rows // 10].to_csv(mount / "orders.csv", index=False)
        pieces = _in_pieces(str(mount))
    total, first = orders.quantity.sum(), orders.quantity[: rows // 10].sum()
    judged = f"{size} MiB, in reads of 1 MiB", f"{size} MiB, in one read"
    work: dict[str, tuple[Callable[[str], Any], object]] = {
        judged[0]: (_in_pieces, pieces),
        judged[1]: (_at_once, digest),
        f"pandas, Parquet of {rows:,} rows": (_frame, total),
        "pandas, one column of it": (lambda top: _frame(top, ["quantity"]), total),
        "DuckDB, one column of it": (lambda top: _query(top, "orders.parquet"), total),
        f"pandas, CSV of {rows // 10:,} rows": (lambda top: pd.read_csv(f"{top}/orders.csv").quantity.sum(), first),
        f"pyarrow, {partitions} partitions": (_dataset, total),
        f"DuckDB, one column of {partitions} partitions": (lambda top: _query(top, "parts/*/*.parquet"), total),
    }
    for what, (read, wanted) in work.items():
        read(f"pgfs://{name}")  # loads the libraries, and PostgreSQL's cache, for both sides
        for _ in range(lab.rounds):
            with lab.mounted(name) as (mount, _):
                for where, top in (("mount", str(mount)), ("fsspec", f"pgfs://{name}")):
                    with samples.timing(what, where):
                        found = read(top)
                    expect(what, hashlib.sha256(found).hexdigest() if isinstance(found, bytes) else found, wanted)
    table = Table("fsspec against a mount", ["Work", "Mount", "fsspec", *HEADER])
    table.note = "Each round has a new mount, so neither side has cached any content."
    for what in work:
        mounted, direct = (samples.median(what, where) for where in ("mount", "fsspec"))
        plain = [duration(mounted), duration(direct), f"{number(direct / mounted)}x"]
        table.add(what, *(slowdown(mounted, direct, 1) if what in judged else plain))
    return table
