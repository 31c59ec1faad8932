"""Hooks with an attached database that has not changed, against hooks without one; and what a snapshot costs.

The database is on loopback, with a password, 100 small tables with a sequence each, and pgbench's tables.
"""

import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

from bench.lab import Lab, Samples, expect, unique
from bench.report import HEADER, Table, duration, number, slowdown
from pgfs.api.agents import hooks
from tests.support import clusters

_QUICK_ROUNDS, _TABLES, _SCALE = 15, 100, 7
_COMMANDS = {"`psql`": "psql -f report.sql", "a risky command": "rm -rf build", "any other command": "pytest -q"}
_DUMPED = "COPY public.t0 (id, name) TO stdout"


def play_agent(rounds: int, tops: dict[str, str]) -> None:
    """In a process of its own, since whatever runs a hook counts as an agent from then on."""
    installed, samples = json.loads(Path(tops["with"], ".claude/settings.json").read_text())["hooks"], Samples()

    def fire(label: str, event: str, **fields: object) -> None:
        for where, top in tops.items():
            text = json.dumps({"hook_event_name": event, "session_id": where, "cwd": top, **fields}).encode()
            with samples.timing(label, where):
                command = installed[event][0]["hooks"][0]["command"]
                done = subprocess.run(command, shell=True, input=text, capture_output=True, cwd=top)
            expect("the hook's answer", done.stdout, b"")

    for turn in range(rounds):
        fire("at a prompt", "UserPromptSubmit", prompt="go on")
        for name, command in _COMMANDS.items():
            call = {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": f"{name} {turn}"}
            fire(f"before {name}", "PreToolUse", **call)
            for top in tops.values():
                Path(top, "f").write_text(f"{name} {turn}")
            fire("after a command", "PostToolUse", tool_response="ok", **call)
        fire("after a task", "Stop")
    print(json.dumps({label: [samples.median(label, where) for where in tops] for label in samples.taken}))


def run(lab: Lab) -> Table:
    table, samples = Table("Attached databases", ["Work; against", "That", "pgfs", *HEADER]), Samples()
    with (
        clusters.Site(lab.work) as site,
        lab.mounted(unique("without")) as (without, _),
        lab.mounted(unique("with")) as (top, _),
    ):
        server = site.primary(autovacuum="off", log_statement="all")
        url = f"postgresql://app:{quote(clusters.PASSWORD, safe='')}@127.0.0.1:{server.port}/shop"
        server.sql("set role app", *(f"create table t{n} (id serial primary key, name text)" for n in range(_TABLES)))
        lab.sh(f"{site.programs}/pgbench -iq -s {lab.sized(_SCALE)} '{url}'", lab.work)
        (top / ".env").write_text(f"DATABASE_URL={url}\n")
        lab.command(top, "db", "attach", "shop")
        for each in (without, top):
            hooks.install("claude", each, project=True)
        dumps, tops = server.log().count(_DUMPED), {"without": str(without), "with": str(top)}
        program = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); import bench.attached as a"
        play = f"{program}; a.play_agent({lab.sized(lab.rounds * _QUICK_ROUNDS, 2)}, {tops!r})"
        done = lab.machine.execute([sys.executable, "-c", play], timeout=600)
        expect("dumps of the unchanged database", server.log().count(_DUMPED), dumps)
        for label, (baseline, seconds) in json.loads(done.stdout).items():
            table.add(f"hook {label}; without a database", *slowdown(baseline, seconds, 2))
        for _ in range(lab.rounds):
            server.sql("insert into t0 (name) values ('new')")
            with samples.timing("dump", "pgfs"):
                lab.command(top, "savepoint")
            with samples.timing("dump", "disk"):
                lab.sh(f"{site.programs}/pg_dump -f {lab.path('dump')} '{url}'", lab.work)
        expect("dumps", server.log().count(_DUMPED), dumps + 2 * lab.rounds)
        size = server.sql("select pg_size_pretty(pg_database_size('shop'))")
    dump, saved = samples.median("dump", "disk"), samples.median("dump", "pgfs")
    table.add(
        f"savepoint after an insert, in {size}; `pg_dump`", duration(dump), duration(saved), f"{number(saved / dump)}x"
    )
    return table
