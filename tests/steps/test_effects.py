"""Effects outside the tree, and their inverses."""

import shlex
import uuid

import pytest

from pgfs import EditConflictError, InverseError
from tests.support.pairs import files


def test_real_migrations_are_undone_by_their_down_steps(mount):
    schema, machine = f"app_{uuid.uuid4().hex}", mount.machine
    machine.psql(f"create schema {schema}")
    environment = {"DATABASE_URL": machine.dsn or machine.run("server", "dsn").stdout.strip(), "PGFS_ACTOR": "agent"}
    psql = 'psql -Xq -v ON_ERROR_STOP=1 "$DATABASE_URL" -f'
    migrations = {
        "1": (f"create table {schema}.users (id int)", f"drop table {schema}.users"),
        "2": (f"alter table {schema}.users add email text", f"alter table {schema}.users drop email"),
    }
    for name, (up, down) in migrations.items():
        script = (
            f"mkdir -p db; cd db; echo '{up}' > {name}.up; echo '{down}' > {name}.down; {psql} {name}.up;"
            f" pgfs effect 'migration {name}' --inverse {shlex.quote(f'{psql} {name}.down')}"
        )
        mount.run("run", "--", "sh", "-ec", script, env=environment)

    def columns():
        return machine.psql(
            f"select column_name from information_schema.columns where table_schema = '{schema}' order by 1"
        ).split()

    environment.pop("PGFS_ACTOR")
    assert "would first run 2 inverses" in mount.run("revert", "--actor", "agent", "--dry-run").stderr
    assert columns() == ["email", "id"]
    shown = mount.run("revert", "--actor", "agent", env=environment).stderr
    assert shown.index("2.down") < shown.index("1.down")
    assert (columns(), files(mount)) == ([], {})
    assert [effect["state"] for effect in mount.json("effects")] == ["undone", "undone"]
    assert mount.run("revert", "--step", "1-2").stderr == ""  # a second run of either would fail


@pytest.fixture
def outside(pair, tmp_path):
    """Makes a step with inverses that note their names in a file, and gives that file's words."""

    def make(*names, script="touch f"):
        with pair.main.step("work") as step:
            pair.ours.sh(script)
            for name in names:
                step.effect(
                    name, f"echo {name} >> {tmp_path}/ran; test ! -e {tmp_path}/{name} || {{ echo broken; exit 5; }}"
                )
        return step.number

    (tmp_path / "ran").touch()
    make.ran = lambda: (tmp_path / "ran").read_text().split()
    return make


def test_a_failed_inverse_is_reported_and_not_run_again_unasked(pair, outside, tmp_path):
    number = outside("first", "second", "third")
    (tmp_path / "second").touch()
    with pytest.raises(InverseError, match=r"exited with 5 \(broken\)") as raised:
        pair.main.revert(number)
    assert [effect.state for effect in raised.value.edit.effects] == ["standing", "failed", "undone"]
    assert "has failed before" in pair.ours.run("revert", "--step", number, status=1).stderr
    assert (outside.ran(), files(pair.ours)) == (["third", "second"], {"f": ""})
    (tmp_path / "second").unlink()
    pair.main.revert(number, inverses="retry")
    assert (outside.ran(), files(pair.ours)) == (["third", "second", "second", "first"], {})


def test_no_inverse_runs_if_the_files_conflict_or_on_a_fork_or_when_skipped(pair, outside):
    number = outside("one")
    pair.side.rollback("main")
    pair.ours.sh("echo p > f")
    with pytest.raises(EditConflictError):
        pair.main.revert(number)
    assert [effect.state for effect in pair.side.revert(number).effects] == ["standing"]
    assert "does not undo" in pair.ours.run("revert", "--step", number, "--theirs", "--inverses", "skip").stderr
    assert (outside.ran(), files(pair.ours), files(pair.theirs)) == ([], {}, {})


def test_undo_and_a_failed_run_run_inverses(pair, outside, tmp_path):
    outside("undone")
    shown = []
    pair.main.undo(show=lambda effects: shown.append(([effect.description for effect in effects], outside.ran())))
    assert shown == [(["undone"], [])]
    pair.ours.run(
        "run", "--rollback-on-failure", "--inverse", f"echo failed >> {tmp_path}/ran", "--", "false", status=1
    )
    assert outside.ran() == ["undone", "failed"]


def test_a_rollback_lists_what_it_cannot_undo(mount, tmp_path):
    rules = (
        f'[[rule]]\ncommand = "touch {tmp_path}/*"\nname = "stamp"\nrisk = "medium"\ninverse = "rm {tmp_path}/stamp"'
    )
    mount.run("policy", "set", "-", input=rules)
    mount.sh(f"""
        pgfs run -- sh -c 'echo 1 > f; pgfs effect earlier'
        pgfs savepoint
        pgfs run -- pgfs effect 'sent a mail'
        pgfs run -- touch {tmp_path}/stamp g
    """)
    assert [effect["step"] for effect in mount.json("rollback", "--dry-run")["effects"]] == [2, 3]
    listed = mount.run("rollback").stderr.splitlines()
    assert listed[1] == "  step 2: sent a mail (no inverse)"
    assert listed[2].endswith("revert --step 3)")
    assert (tmp_path / "stamp").exists()
    mount.run("revert", "--step", "3")
    assert not (tmp_path / "stamp").exists()
    mount.unmount()
    assert [effect["step"] for effect in mount.json("rollback")["effects"]] == [2]
    assert "not a part of a step" in mount.refused("effect", "x", status=2)
