"""The documents are enough to read each format."""

import gzip
import json
import os
import re
from datetime import datetime

import pytest

from tests.release import reader
from tests.release.fixtures import HERE, STAGES


@pytest.fixture(scope="module", params=sorted(HERE.glob("format-*")), ids=lambda path: path.name)
def stored(request):
    return request.param


@pytest.fixture(scope="module")
def notes(stored):
    return json.loads(gzip.decompress((stored / "notes.json.gz").read_bytes()))


@pytest.fixture(scope="module")
def tables(stored):
    return reader.tables_of(*((stored / f"{name}.backup").read_bytes() for name in ("full", "increment")))


def dumped(stored, table):
    dump = gzip.decompress((stored / "database.sql.gz").read_bytes()).decode()
    columns, lines = re.search(
        rf"^COPY pgfs_data\.{table} \((.*?)\) FROM stdin;\n(.*?)^\\\.$", dump, re.M | re.S
    ).groups()
    return [dict(zip(columns.split(", "), line.split("\t"), strict=True)) for line in lines.splitlines()]


@pytest.mark.parametrize("name", STAGES)
def test_trees_are_as_the_kernel_showed_them(tables, notes, name):
    (version,) = (row["version"] for row in tables["savepoint"] if row["name"] == name)
    noted, found = notes["trees"][name], list(reader.Tree(tables, version).walk())
    assert sorted(path for path, *_ in found) == sorted(noted)
    for path, inode, state, content in found:
        xattrs = state["xattrs"] or []
        read = {
            "inode": inode,
            "mode": oct(state["mode"]),
            "links": state["nlink"],
            "target": state["target"] and os.fsdecode(state["target"]),
            "content": None if content is None else reader.sha256(content).hex(),
            "xattrs": {key.decode(): value.hex() for key, value in zip(xattrs[::2], xattrs[1::2], strict=True)} or None,
        } | {time: state[time] * 10**9 + state[f"{time}_ns"] for time in ("atime", "mtime", "ctime")}
        assert read == {key: noted[path].get(key) for key in read}, path


def test_a_tree_inside_a_batch_is_as_sql_showed_it(tables, notes):
    """Such a version has earlier states, and slices that do not count yet."""
    rows = notes["rows"]["operations"]
    writes = [row for row in rows if (row["kind"], row["path"]) == ("write", "/log") and row["in_effect"]]
    whole = "".join(f"{n}\n" for n in (*range(1, 601), *range(1, 21))).encode()
    assert len(writes) == 620
    for write in writes[5::41]:
        contents = {path: content for path, _, _, content in reader.Tree(tables, int(write["version"])).walk()}
        assert contents["/log"] == whole[: write["size"]]


def test_the_log_is_as_sql_showed_it(tables, notes):
    names = ("kind", "path", "old_path", "size", "actor", "process", "pid", "step")
    read = {row["version"]: (row["at"], *map(row.get, names)) for row in reader.operations(tables)}
    shown = notes["rows"]["operations"]
    assert read == {int(row["version"]): (datetime.fromisoformat(row["at"]), *map(row.get, names)) for row in shown}


def test_digests_chains_and_seals_hold(tables):
    assert min(reader.verify(tables)) > 0


def test_a_pack_holds_its_chunks(stored):
    (workspace,) = (row["id"] for row in dumped(stored, "workspace") if row["name"] == "packed")
    bucket, chunks, packs = (
        [r for r in dumped(stored, t) if r["workspace"] == workspace] for t in ("bucket", "chunk", "pack")
    )
    origins, are_compressed = {pack["id"]: pack["origin"] for pack in packs}, set()
    for chunk in (chunk for chunk in chunks if chunk["pack"] in origins):
        name = "/".join((bucket[0]["folder"], origins[chunk["pack"]], chunk["pack"])).replace("-", "")
        start, size, length = (int(chunk[column]) for column in ("start", "size", "length"))
        content = reader.chunk_in((stored / "objects" / name).read_bytes(), start, size, length)
        assert chunk["hash"].endswith(reader.sha256(content).hex())
        are_compressed.add(size < length)
    assert are_compressed == {True, False}


def test_a_spool_holds_what_was_queued(stored, notes):
    files = sorted(stored.glob("spool/0*"))
    records = [record for file in files for record in reader.spooled(file.read_bytes())]
    assert [next(reader.spooled(file.read_bytes()))[0][13] for file in files] == [int(file.name) for file in files]
    assert {len(operation) for operation, _ in records} == {19}
    (write,) = (operation for operation, data in records if data == b"queued\n")
    inode, size = (notes["queued"]["/d/text"][key] for key in ("inode", "size"))
    assert (write[0], write[2], write[4][4], write[10], write[11]) == ("write", inode, size, size - 7, size - 7)
