"""Only the store knows how history is stored, and the functions through which others read the log stay cheap."""

import json
import re
from pathlib import Path

import pytest

import pgfs

PACKAGE = Path(pgfs.__file__).parent


def files_naming(pattern):
    return {str(file.relative_to(PACKAGE)) for file in PACKAGE.rglob("*.py") if re.search(pattern, file.read_text())}


@pytest.mark.parametrize(
    ("tables", "package"),
    [("operation|log", "store/log/"), ("batch|inode_version|entry_version|block_version", "store/")],
)
def test_only_the_store_names_the_history_tables(tables, package):
    naming = files_naming(rf"pgfs_data\.({tables})\b")
    assert naming
    assert {file for file in naming if not file.startswith(package)} == set(), "see docs/internals/storage.md"


def test_only_the_store_builds_the_name_of_a_table():
    outside = {file for file in files_naming(r"pgfs_data\.\{") if not file.startswith("store/")}
    assert outside == {"upkeep/purge/journal.py"}  # its list has no history table


def test_the_service_layer_and_the_daemon_do_not_name_the_schema():
    assert {file for file in files_naming(r"pgfs_data\.") if file.startswith(("api/", "daemon/"))} == set()


def test_each_function_of_the_log_is_inlined_and_reads_little_more_than_it_returns(own_machine):
    mount = own_machine.mount()
    mount.sh("mkdir many; for n in $(seq 300); do echo $n > many/$n; done; pgfs savepoint before")
    own_machine.psql("analyze")  # the planner has seen nothing of what follows
    moment = own_machine.psql("select now()")
    mount.sh("pgfs run -- sh -c 'mkdir old; echo text > old/file; mv old new; rm many/1'; pgfs restore before many/1")
    mount.sh("pgfs savepoint after")
    head, inode = int(own_machine.psql("select head from pgfs_data.branch")), (mount / "new/file").stat().st_ino
    calls = {
        "log_at": f"(1, {head})",
        "log_in": f"(1, '{{[{head - 3},{head}]}}')",
        "log_forwards": "(1, 0) limit 3",
        "log_backwards": f"(1, 0, {head}) limit 3",
        "log_of_step": "(1, 1)",
        "log_of_step_forwards": "(1, 1) limit 1",
        "log_of_step_backwards": "(1, 1) limit 1",
        "log_of": f"(1, {inode})",
        "log_changes_of": f"(1, {inode})",
        "log_changes_at": "(1, '/old/file')",
        "log_under": "(1, '/old')",
        "log_edits": "(1)",
        "log_directory_moves": "(1)",
        "log_since": f"(1, '{moment}')",
        "log_all": "(1)",
    }
    functions = own_machine.psql(
        "select proname from pg_proc where prorettype = 'pgfs_data.log_row'::regtype and proname ^@ 'log_'"
    )
    assert set(functions.split()) == calls.keys()
    for name, arguments in calls.items():
        query = f"set enable_seqscan = off; explain (analyze, format json) select * from pgfs_data.{name}{arguments}"
        nodes = [json.loads(own_machine.psql(query).removeprefix("SET"))[0]["Plan"]]
        for node in nodes:
            nodes += node.get("Plans", [])
        assert not [node for node in nodes if node.get("Function Name") not in (None, "unnest", "generate_series")], (
            name
        )
        read = max(node["Actual Rows"] + node.get("Rows Removed by Filter", 0) for node in nodes)
        assert 0 < read <= nodes[0]["Actual Rows"] + 5, name
