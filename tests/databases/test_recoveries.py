"""The campaign of rollbacks and forks under pgbench, and that its check can fail."""

import subprocess
import sys

import pytest

from bench import recoveries
from bench.rig import Failure

_UNINDEXED_ROW = """
update pg_index set indisready = false where indexrelid = 'bulk_pkey'::regclass;
insert into bulk values (1, '');
update pg_index set indisready = true where indexrelid = 'bulk_pkey'::regclass;
"""


def test_a_database_recovers_at_each_kind_of_moment(pytestconfig):
    command = [sys.executable, "-m", "bench.recoveries", "--count", "10", "--seed", "1"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_check_notices_each_kind_of_damage(shop):
    recoveries.psql(shop.url, f"{recoveries.SCHEMA} update client set commits = 2 where id = 2")
    assert recoveries.verify(shop.url, [0, 0, 1]) == [0, 0, 2]
    for damage, noted, complaint in (
        ("", [1, 0, 2], "the files say"),
        ("", [0, 0, 0], "the files say"),
        ("update client set commits = 1 where id = 0", [1, 0, 2], "1 clients have more or fewer rows"),
        ("update account set balance = 5 where id = 7", [1, 0, 2], "1 accounts do not balance"),
        (_UNINDEXED_ROW, [1, 0, 2], "lacks matching index tuple"),
    ):
        recoveries.psql(shop.url, damage)
        with pytest.raises(Failure, match=complaint):
            recoveries.verify(shop.url, noted)
