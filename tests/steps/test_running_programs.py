"""Edits in a tree where programs go on running: their logs, and the data that they take after their step."""

import os
import shlex
import signal
import sys

import pytest

from tests.support.databases import CREATE, READ, SERVER, WAL, fill, rows_in, sql
from tests.support.harness import is_running, wait_until
from tests.support.pairs import files

LOGGER = """
import os, sys
log = os.open(sys.argv[3], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o755)
os.write(log, b"up\\n")
while line := open(sys.argv[1]).read():
    os.write(log, line.encode() + b"\\n")
    open(sys.argv[2], "w").close()
"""


class Server:
    def __init__(self, directory):
        self._pipes, self._pid = [directory / "requests", directory / "answers"], directory / "pid"
        for pipe in self._pipes:
            os.mkfifo(pipe)

    def start(self, program, *arguments, first="select 1"):
        """A shell command that returns once it has answered."""
        command = shlex.join([sys.executable, "-S", "-c", program, *map(str, self._pipes), *arguments])
        ask = f"printf %s {shlex.quote(first)} > {self._pipes[0]}; cat {self._pipes[1]} > /dev/null"
        return f"{command} > /dev/null 2>&1 & echo $! > {self._pid}; {ask}"

    def logging(self, path="output"):
        return self.start(LOGGER, path, first="ready")

    def ask(self, request):
        self._pipes[0].write_text(request)
        return self._pipes[1].read_text().strip()

    def kill(self):
        if self._pid.exists() and is_running(pid := int(self._pid.read_text())):
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: not is_running(pid))


@pytest.fixture
def server_(pair, tmp_path):
    yield (server := Server(tmp_path))
    server.kill()


def step(pair, script, actor="agent", **options):
    return pair.main.run(["bash", "-euc", script], actor=actor, environment=pair.ours.machine.environment, **options)


@pytest.mark.parametrize("how", ["revert --step {}", "undo step:{}", "revert --actor starter"])
def test_data_that_a_steps_server_took_later_stays_unless_asked_for(pair, server_, how):
    number = step(pair, f"echo 1 > app; {sql(WAL, CREATE)}; {server_.start(SERVER)}", "starter").step
    server_.ask(fill(3))
    said = pair.ours.run(*how.format(number).split()).stderr
    assert "so it stays: db. So does the work's own change to db." in said
    hint = said.partition("To take it back too: ")[2].splitlines()[0]
    assert not (pair.ours / "app").exists()
    server_.ask(fill(2))
    assert rows_in(pair.ours) == 5
    server_.kill()
    pair.main.revert(number, prefer="theirs")
    assert rows_in(pair.ours) == 5
    pair.ours.sh(hint)
    assert files(pair.ours) == {}


def test_a_server_that_only_read_is_no_reason_to_keep_a_change(pair, server_):
    pair.ours.sh(sql(WAL, CREATE, fill(5)))
    number = step(pair, server_.start(SERVER, first="delete from t")).step
    server_.ask("pragma wal_checkpoint")
    server_.kill()
    assert (pair.main.revert(number).warnings, rows_in(pair.ours)) == ([], 5)


def test_late_files_and_lines_stay_while_the_steps_own_go(pair, tmp_path):
    pair.ours.sh("seq 3 > f")
    later = f"until test -e {tmp_path}/go; do sleep 0.02; done; echo 4 >> f; echo p > up/p; touch {tmp_path}/done"
    number = step(pair, f"sed -i s/1/one/ f; mkdir up; touch up/own; ({later}) &").step
    (tmp_path / "go").touch()
    wait_until((tmp_path / "done").exists)
    (warning,) = pair.main.revert(number).warnings
    assert warning.endswith(f"stays: f, up/p. To take it back too: pgfs revert --step {number} --include-late")
    assert files(pair.ours) == {"f": "1 2 3 4", "up/p": "p"}
    pair.ours.sh(warning.rpartition(": ")[2])
    assert files(pair.ours) == {"f": "1 2 3"}


def test_a_failed_run_leaves_what_the_server_of_its_inner_step_took(pair, server_, tmp_path):
    inner = shlex.join(["pgfs", "run", "--", "sh", "-c", f"{sql(WAL, CREATE)}; {server_.start(SERVER)}"])
    order = f"printf %s '{fill(3)}' > {tmp_path}/requests; cat {tmp_path}/answers"
    ran = step(pair, f"touch app; {inner}; {order}; false", rollback_on_failure=True)
    assert ([change.path for change in ran.reverted.changes], rows_in(pair.ours)) == (["/app"], 3)


def test_a_failed_run_whose_server_holds_its_database_gives_the_command_that_helps(pair, server_):
    script = f"{sql(WAL, CREATE)}; {server_.start(SERVER, first=fill(2))}; false"
    said = pair.ours.run("run", "--rollback-on-failure", "--", "sh", "-c", script, status=125).stderr
    assert rows_in(pair.ours) == 2
    pair.ours.sh(said.rpartition("hint: ")[2])
    assert files(pair.ours) == {}


def test_a_deleted_database_comes_back_with_the_rows_that_it_took_meanwhile(pair, server_):
    pair.ours.sh(f"{sql(WAL, CREATE, fill(5))}; {server_.start(SERVER, first=fill(1))}")
    number = step(pair, "rm db*").step
    server_.ask(fill(3))
    pair.main.revert(number, stop_programs=True)
    assert rows_in(pair.ours) == 9


def test_the_hint_for_an_actors_late_writes_keeps_to_the_chosen_time(pair, server_):
    step(pair, "touch earlier", "my bot")
    since = pair.main.version()
    step(pair, f"{sql(WAL, CREATE)}; {server_.start(SERVER)}", "my bot")
    server_.ask(fill(3))
    server_.kill()
    until = pair.main.version()
    step(pair, "touch later", "my bot")
    said = pair.ours.run("revert", "--actor", "my bot", "--since", since, "--until", until).stderr
    pair.ours.sh(said.partition("To take it back too: ")[2].splitlines()[0])
    assert files(pair.ours) == {"earlier": "", "later": ""}


def test_the_log_of_a_steps_server_stays_with_its_directory(pair, server_):
    number = step(pair, f"mkdir d; touch app d/x; {server_.logging('d/output')}").step
    assert "d/output" in pair.main.revert(number, dry_run=True).warnings[0]
    server_.ask("late")
    pair.ours.sh("echo person >> d/output")
    pair.main.revert(number, include_late=True)
    server_.ask("more")
    assert files(pair.ours) == {"d/output": "up ready late person more"}


def test_a_log_does_not_conflict_once_its_program_is_stopped_for_the_edit(pair, server_):
    pair.ours.sh(sql(WAL, CREATE, fill(5)))
    number = step(pair, f"touch output; {sql('delete from t')}").step
    pair.ours.sh(server_.start(f"log = open('output', 'a'); print('up', file=log, flush=True){SERVER}", first=READ))
    pair.main.revert(number, stop_programs=True)
    assert (rows_in(pair.ours), files(pair.ours)["output"]) == (5, "up")


def test_a_shared_log_keeps_everyones_lines(pair, server_):
    pair.ours.sh(server_.logging())
    number = step(pair, "touch app; echo agent >> output").step
    server_.ask("later")
    assert [change.path for change in pair.main.revert(number).changes] == ["/app"]
    assert files(pair.ours) == {"output": "up ready agent later"}


@pytest.mark.parametrize("script", [": > output", "rm output"])
def test_a_log_that_a_step_wiped_gets_its_lines_back(pair, server_, script):
    pair.ours.sh(server_.logging())
    number = step(pair, script).step
    server_.ask("later")
    pair.main.revert(number)
    server_.ask("last")
    assert files(pair.ours) == {"output": "up ready later last"}


def test_a_rollback_is_undone_and_redone_under_a_log(pair, server_):
    pair.ours.sh(server_.logging())
    then = pair.main.version()
    server_.ask("one")
    pair.ours.sh("touch app")
    pair.main.rollback(then)
    server_.ask("two")
    pair.main.undo()
    server_.ask("three")
    assert files(pair.ours) == {"app": "", "output": "up ready one two three"}
    pair.main.redo()
    server_.ask("four")
    assert files(pair.ours) == {"output": "up ready two three four"}


def test_a_log_that_is_opened_for_each_line_does_not_conflict_with_an_undo(pair):
    pair.ours.sh("echo 1 > dev.log")
    then = pair.main.version()
    pair.ours.sh("echo 2 >> dev.log")
    pair.main.rollback(then)
    pair.ours.sh("echo 3 >> dev.log")
    pair.main.undo()
    number = step(pair, "echo a > new.log").step
    pair.ours.sh("echo p >> new.log")
    pair.main.revert(number)
    assert files(pair.ours) == {"dev.log": "1 2 3", "new.log": "a p"}


@pytest.mark.parametrize(
    ("theirs", "lines"), [("echo t >> d/output", "0 t up ready more"), ("rm -r d", "0 up ready more")]
)
def test_a_merge_keeps_an_open_log(pair, server_, theirs, lines):
    pair.diverge("mkdir d; echo 0 > d/output", server_.logging("d/output"), f"touch app; {theirs}")
    pair.main.merge("side")
    server_.ask("more")
    assert files(pair.ours) == {"app": "", "d/output": lines}


def test_a_merge_joins_a_closed_log_only_if_both_sides_just_appended(pair):
    names = "dev.log notes rewritten.log"
    ours, theirs = (f"echo {line} | tee -a {names}" for line in ("ours", "theirs"))
    pair.diverge(f"echo 1 | tee {names}", ours, f"{theirs}; echo 2 > rewritten.log")
    said = pair.ours.run("merge", "side", status=3)
    assert "conflicts at 2 paths" in said.stderr
    pair.main.merge("side", "dev.log")
    pair.theirs.sh("echo more >> dev.log")
    pair.main.merge("side", "dev.log")
    assert files(pair.ours)["dev.log"] == "1 theirs more ours"


def test_a_restore_changes_an_open_log_only_if_it_is_named(pair, server_):
    empty = pair.main.version()
    pair.ours.sh(f"mkdir d; {server_.logging('d/output')}")
    then = pair.main.version()
    server_.ask("later")
    for ref in (then, empty):
        pair.ours.sh("touch d/x")
        assert "d/output" in pair.main.restore(ref, "d").warnings[0]
        assert files(pair.ours) == {"d/output": "up ready later"}
    pair.main.restore(then, "d/output")
    server_.ask("last")
    assert files(pair.ours) == {"d/output": "up ready last"}
