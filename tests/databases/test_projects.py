"""Real drivers and migration tools, unchanged, in the hands of a plain user."""

import os

import pytest

from tests.support import plain_user, programs

_START = """
    trap 'cd /; pgfs unmount --all --force >&2 || true; pgfs server stop --force >&2' EXIT
    unset PGFS_HOME XDG_DATA_HOME
    test "$(id -u)" != 0
    pgfs mount ~/work >&2
    cd ~/work
    pgfs db create shop >&2
    unix=$(pgfs db url shop) tcp=$(pgfs db url shop --tcp)
    sql() { psql -XAtq -v ON_ERROR_STOP=1 -c "$1" "${2:-${unix:?}}"; }
"""
# A project gives these the scripts `add NUMBER SQL`, `migrate` and `names URL`.
_WORK = """
    chmod +x add migrate names
    ./add 1 "create table item (name text); insert into item values ('apple')"
    pgfs run -- ./migrate >&2
    ./names "$unix"; ./names "$tcp"

    echo 'drop table item' > ~/destructive
    pgfs run --actor agent -- sh -ec './add 2 "$(cat ~/destructive)"; ./migrate' >&2
    sql "select to_regclass('item') is null"
    pgfs $UNDO >&2
    find migrations -name '2_*' -not -name '*.pyc' | wc -l
    sql 'table item' "$tcp"

    for type in date integer text; do
        pgfs fork $type >&2
        pgfs run --branch $type -- sh -ec "./add 3 'alter table item add size $type'; ./migrate" >&2 &
        runs+=($!)
    done
    for run in "${runs[@]}"; do wait $run; done
    columns="select string_agg(data_type, ',' order by column_name) from information_schema.columns
             where table_name = 'item'"
    for branch in date integer text main; do
        sql "$columns" "$(pgfs -w work/$branch db url shop)"
    done
"""
_ALEMBIC = r"""
    alembic init migrations >&2
    sed -i "s|^sqlalchemy.url = .*|sqlalchemy.url = $unix|" alembic.ini    # the forks inherit this
    printf '#!/bin/sh\nexec alembic upgrade head\n' > migrate
    cat > add <<'END'
#!/bin/sh -e
cat > migrations/versions/$1_change.py <<PYTHON
from alembic import op
revision, down_revision = "$1", None if $1 == 1 else "1"
def upgrade():
    op.execute("$2")
PYTHON
END
    cat > names <<'END'
#!/usr/bin/env python
import asyncio, sys
import asyncpg, psycopg, sqlalchemy
url, query = sys.argv[1], "select name from item"
async def fetch():
    connection = await asyncpg.connect(url)
    return await connection.fetchval(query)
with psycopg.connect(url) as direct, sqlalchemy.create_engine(url).connect() as pooled:
    (name,) = {direct.execute(query).fetchone()[0], pooled.scalar(sqlalchemy.text(query)), asyncio.run(fetch())}
print(name)
END
"""
_NODE = r"""
    ln -s "$MODULES" node_modules
    mkdir migrations
    printf '#!/bin/sh\nexec node_modules/.bin/node-pg-migrate up\n' > migrate
    printf '#!/bin/sh\necho "$2" > migrations/$1_change.sql\n' > add
    cat > names <<'END'
#!/usr/bin/env node
const pool = new (require("pg").Pool)({connectionString: process.argv[2]});
pool.query("select name from item where name = $1", ["apple"])
    .then(({rows}) => console.log(rows[0].name))
    .then(() => pool.end());
END
"""


@pytest.mark.parametrize(
    ("project", "undo"), [(_ALEMBIC, "revert --task last"), (_NODE, "rollback task:last^")], ids=["alembic", "node"]
)
def test_one_command_undoes_a_migration_and_three_forks_migrate_at_once(machines, project, undo):
    top = machines.scratch / "plain"
    top.mkdir()
    os.chown(top, plain_user.ACCOUNT.pw_uid, plain_user.ACCOUNT.pw_gid)
    variables = {"HOME": str(top), "UNDO": undo, "MODULES": str(programs.CACHE / "npm-postgresql/node_modules")}

    done = machines().execute(plain_user.command("bash", "-ec", _START + project + _WORK), env=variables, timeout=300)

    read, undone, forks = ["apple", "apple"], ["t", "0", "apple"], ["text,date", "text,integer", "text,text", "text"]
    assert done.stdout.split() == read + undone + forks
