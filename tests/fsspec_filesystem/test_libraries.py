"""The real pandas, pyarrow and DuckDB, on pgfs:// URLs."""

import gc

import duckdb
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import pgfs
from tests.support.buckets import MIB, noise

ORDERS = pd.DataFrame({"year": [2024, 2025, 2025], "total": [1.5, 2.0, 4.0]})


@pytest.fixture
def saved(shop, pair):
    """A tree in the past, with data.parquet."""
    ORDERS.to_parquet(pair.ours / "data.parquet")
    pair.main.savepoint(name := f"before {pair.main.version()}")
    (pair.ours / "data.parquet").unlink()
    return f"{shop}@{name}"


def test_pandas(saved, unmounted):
    orders = pd.read_parquet(f"pgfs://{saved}/data.parquet")
    assert orders.equals(ORDERS)
    orders.to_parquet(f"pgfs://{unmounted}/out/data.parquet")
    assert pd.read_parquet(f"pgfs://{unmounted}/out/data.parquet").equals(ORDERS)
    for name in ("data.csv", "data.csv.gz"):
        orders.to_csv(f"pgfs://{unmounted}/{name}", index=False)
        orders.to_csv(f"pgfs://{unmounted}/{name}", index=False, header=False, mode="a")
        assert pd.read_csv(f"pgfs://{unmounted}/{name}").equals(pd.concat([ORDERS] * 2, ignore_index=True))
    orders.to_parquet(f"pgfs://{unmounted}/years", partition_cols=["year"])
    assert list(pd.read_parquet(f"pgfs://{unmounted}/years", filters=[("year", "=", 2025)]).total) == [2, 4]
    with pytest.raises(OSError, match="only a branch can be changed"):
        orders.to_parquet(f"pgfs://{saved}/data.parquet")


def test_a_library_that_fails_leaves_the_file_as_it_was(fs, unmounted):
    fs.pipe(url := f"pgfs://{unmounted}/f", b"kept")
    for compression in (None, "gzip"):
        with pytest.raises(UnicodeEncodeError):
            pd.DataFrame({"a": ["e", "é"]}).to_csv(url, encoding="ascii", chunksize=1, compression=compression)
        with pytest.raises(TypeError), fsspec.open(url, "w", compression=compression) as file:
            file.writelines(["part", None])
        assert fs.cat(url) == b"kept"
    table = pa.Table.from_pandas(ORDERS)
    with pytest.raises(ValueError, match="schema"), pq.ParquetWriter(url, table.schema, filesystem=fs) as writer:  # noqa: PT012
        writer.write_table(table)
        writer.write_table(table.drop_columns("year"))
    with pytest.warns(RuntimeWarning, match="never closed"):  # noqa: PT031
        with pytest.raises(pa.ArrowNotImplementedError):
            pd.DataFrame({"a": [{}]}).to_parquet(url)
        gc.collect()
    assert fs.cat(url) == b"kept"


def test_what_is_written_about_a_failure_is_kept(fs, unmounted):
    log = fsspec.open(f"pgfs://{unmounted}/log", "w")
    file = log.open()
    try:
        raise KeyError
    except KeyError:
        file.write("failed")
        log.close()
        with fsspec.open(f"pgfs://{unmounted}/report", "w") as file:
            file.write("why")
    assert (fs.cat(f"{unmounted}/log"), fs.cat(f"{unmounted}/report")) == (b"failed", b"why")


def test_pyarrow(fs, saved, unmounted):
    table = pq.read_table(f"fsspec+pgfs://{saved}/data.parquet")
    assert table.equals(pq.read_table(f"pgfs://{saved}/data.parquet", filesystem=fs))
    assert table.to_pandas().equals(ORDERS)
    pq.write_table(table, f"fsspec+pgfs://{unmounted}/data.parquet")
    assert pq.read_table(f"fsspec+pgfs://{unmounted}/data.parquet").equals(table)
    layout = {"format": "parquet", "partitioning": ["year"], "partitioning_flavor": "hive", "filesystem": fs}
    ds.write_dataset(table, f"{unmounted}/years", **layout)
    with fs.transaction:
        ds.write_dataset(table.slice(2), f"{unmounted}/years", existing_data_behavior="delete_matching", **layout)
    dataset = ds.dataset(f"fsspec+pgfs://{unmounted}/years", partitioning="hive")
    assert dataset.to_table().sort_by("year").to_pydict() == {"total": [1.5, 4], "year": [2024, 2025]}


def test_the_threads_of_pyarrow_belong_to_the_step(fs, unmounted, pair):
    pair.main.set_policy('unreadable = ["/secret/"]')
    try:
        with pgfs.open(name=unmounted.replace("@", "/")) as branch, branch.step("export", actor="bot") as step:
            ds.write_dataset(pa.table(ORDERS), f"{unmounted}/secret", format="parquet", filesystem=fs)
            assert {(entry.actor, entry.step) for entry in branch.log("secret/part-0.parquet")} == {
                ("bot", step.number)
            }
            with pytest.raises(PermissionError, match="unreadable"):
                ds.dataset(f"{unmounted}/secret", pa.table(ORDERS).schema, filesystem=fs).to_table()
    finally:
        pair.main.set_policy("")


def test_duckdb(fs, saved, unmounted):
    with duckdb.connect() as database:
        database.register_filesystem(fs)
        source, out = f"'pgfs://{saved}/data.parquet'", f"pgfs://{unmounted}"
        for year, total in [(2024, 1.5), (2025, 6)]:  # the second replaces the first
            database.sql(f"copy (from {source} where year = {year}) to '{out}/one.parquet'")
            assert database.sql(f"select sum(total) from '{out}/one.parquet'").fetchall() == [(total,)]
        database.sql(f"copy (from {source}) to '{out}/years' (format parquet, partition_by year)")
        database.sql(f"copy (from '{out}/years/*/*.parquet' where year = 2025) to '{out}/sums.csv'")
        assert database.sql(f"select sum(total) from '{out}/sums.csv'").fetchall() == [(6,)]
    assert fs.ls(unmounted, detail=False) == [f"{unmounted}/{name}" for name in ("one.parquet", "sums.csv", "years")]


def test_one_column_of_a_large_file_takes_few_blocks(fs, shop, pair, fetched):
    table = pa.table({"number": range(16), "blob": [noise(MIB, seed) for seed in range(16)]})
    pq.write_table(table, pair.ours / "wide.parquet")
    url = f"pgfs://{shop}/wide.parquet"
    with duckdb.connect() as database:
        database.register_filesystem(fs)
        for total in (
            lambda: pd.read_parquet(url, columns=["number"]).number.sum(),
            lambda: database.sql(f"select sum(number) from '{url}'").fetchall()[0][0],
        ):
            fetched.clear()
            assert total() == 120
            assert set(fetched) <= {0, 15, 16}
