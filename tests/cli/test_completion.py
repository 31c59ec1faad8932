import os
import pty
import re
import select
import signal
import socket
import subprocess

import pytest

from tests.support.harness import PGFS


def offered(machine, line, cwd="/"):
    words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" ")), "_PGFS_COMPLETE": "zsh_complete"}
    done = machine.execute(PGFS, cwd=cwd, env=words, timeout=30)
    assert done.stderr == ""
    lines = done.stdout.strip().splitlines()
    return [
        word.replace("\\:", ":") if kind == "plain" else kind
        for kind, word in zip(lines[::3], lines[1::3], strict=True)
    ]


@pytest.fixture
def named(mount):
    mount.run("savepoint", "it's $(touch x), *", "-m", "two\nlines\x1b[31m")
    mount.run("fork", "side")
    mount.run("-w", f"{mount.workspace}/side", "savepoint", "sideways")
    mount.run("run", "--actor", "bot", "--", "touch", "notes.txt")
    return mount


def test_in_an_interactive_bash(named):
    """Each line is completed, and then run by a function that prints its words."""
    keys = {
        "rollback it\t": "rollback|it's $(touch x), *",
        "diff step:\t-- no\t": "diff|step:1|--|notes.txt",
        "fork new --at=side@si\t": "fork|new|--at=side@sideways",
        'mer\t"si\t': "merge|side",
    }
    show = 'run() { local IFS="|"; echo "<${*:2}>"; }'
    script = f"source <(pgfs completion bash); {show}\n" + "".join(f"pgfs {typed}\x01run \n" for typed in keys)
    ours, theirs = pty.openpty()
    environment = named.machine.environment | {"TERM": "dumb", "INPUTRC": "/dev/null", "HISTFILE": "", "PS1": "$ "}
    bash = ["setsid", "--ctty", "--wait", "bash", "--norc", "-i"]
    with subprocess.Popen(bash, stdin=theirs, stdout=theirs, stderr=theirs, cwd=named.path, env=environment):
        os.close(theirs)
        with open(ours, "r+b", buffering=0) as terminal:
            screen = b""
            for number, line in enumerate(script.splitlines(keepends=True)):
                while len(re.findall(rb"(?:^|\n)\$ ", screen)) <= number:
                    assert select.select([terminal], [], [], 30)[0], screen
                    screen += terminal.read(4096)
                terminal.write(line.encode())
            while len(printed := re.findall(r"^<(.*)>\r$", screen.decode(), re.MULTILINE)) < len(keys):
                assert select.select([terminal], [], [], 30)[0], screen
                screen += terminal.read(4096)
    assert printed == list(keys.values())
    assert os.listdir(named) == ["notes.txt"]


def test_what_each_word_offers(named):
    named.run("token", "create", "ci", "--read")
    named.sh("mkdir old && touch 'old/a b' old/.hidden && rm -r old && sync .pgfs")
    saved, workspace = "it's $(touch x), *", named.workspace
    for line, expected in {
        "pgfs save": ["savepoint", "savepoints"],
        "pgfs hooks ": ["install", "uninstall", "status"],
        "pgfs hooks install c": ["claude", "codex", "cursor", "copilot"],
        "pgfs log --de": ["--deleted"],
        "pgfs rollback ": [saved, "now", "main", "side"],
        "pgfs log --since st": ["step:1"],
        "pgfs log --since=si": ["--since=side"],
        "pgfs cat side@": ["side@sideways", f"side@{saved}", "side@now"],
        "pgfs cat absent@": [],
        "pgfs cat now n": ["file"],
        "pgfs cat now x": [],
        "pgfs restore now o": ["old", "old/"],
        "pgfs log old/": ["old/a b"],
        "pgfs log ./old/.": ["./old/.hidden"],
        "pgfs log ../outside": [],
        "pgfs merge ": ["main", "side"],
        "pgfs merge side -- s": ["file"],
        "pgfs bisect now now -- s": ["file"],
        "pgfs revert --step ": ["1"],
        "pgfs revert --actor ": ["bot"],
        "pgfs token revoke ": ["ci"],
        "pgfs delete savepoint ": [saved],
        "pgfs delete branch s": ["side"],
        f"pgfs delete workspace {workspace[:-1]}": [workspace],
        "pgfs backup v": ["verify"],
        "pgfs backup x": ["file"],
        "pgfs backup --s": ["--since"],
        "pgfs unmount x": ["dir"],
        "pgfs nonsense x": [],
    }.items():
        assert offered(named.machine, line, named.path) == expected, line
    for line, expected in {
        "pgfs rollback ": [],
        f"pgfs -w {workspace}/s": [f"{workspace}/side"],
        f"pgfs -w {workspace}/side rollback sidew": ["sideways"],
        f"pgfs merge -C {named.path} s": ["side"],
        f"pgfs -w {workspace} cat now old/a": ["old/a b"],
    }.items():
        assert offered(named.machine, line) == expected, line


def test_it_neither_creates_nor_starts_a_server(new_machine, stopped_home):
    assert offered(new_machine, "pgfs -w ") == []
    assert not new_machine.home.exists()
    new_machine.execute(["cp", "-a", stopped_home, new_machine.home])
    assert offered(new_machine, "pgfs -w ") == []
    assert not new_machine.json("server", "status")["running"]


def test_it_waits_neither_for_a_stuck_mount_nor_for_a_silent_server(named):
    machine = named.machine
    os.kill(named.pid, signal.SIGSTOP)
    try:
        assert offered(machine, f"pgfs -w {named.workspace} merge s") == ["side"]
        assert offered(machine, f"pgfs -C {named.path}/never/seen merge s") == []
    finally:
        os.kill(named.pid, signal.SIGCONT)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert offered(machine, f"pgfs --dsn postgresql://127.0.0.1:{silent.getsockname()[1]}/a -w ") == []
