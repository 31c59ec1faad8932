"""A query ends on the server when the process that sent it is killed."""

import contextlib
import json
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.support.consoles import Console
from tests.support.harness import PGFS, wait_until

_WAITING = "select count(*) from pg_locks where not granted"
_MCP = [
    {"id": 1, "method": "initialize",
     "params": {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}},
    {"method": "notifications/initialized"},
    {"id": 2, "method": "tools/call", "params": {"name": "savepoints", "arguments": {}}},
]  # fmt: skip


@pytest.mark.parametrize("kind", ["private", "own", "pooled"])
def test_a_query_ends_with_its_client(request, machines, installed, kind):
    if kind == "private":
        machine = request.getfixturevalue("own_machine")
        direct = machine.run("server", "dsn").stdout.strip()
    else:
        server = installed.primary()
        direct = server.dsn()
        machine = machines(dsn=direct if kind == "own" else installed.pooler(server, size=20).dsn())
    mount = machine.mount()
    mount.run("savepoint")
    mount.unmount()  # or its daemon might wait for the lock too

    def waiting():
        return int(machine.execute(["psql", "-XAt", direct, "-c", _WAITING]).stdout)

    with contextlib.ExitStack() as stack:

        def start(*command):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            process = stack.enter_context(subprocess.Popen(command, cwd=mount, env=machine.environment, **pipes))
            stack.callback(process.kill)
            return process

        def mcp():
            process = start(*PGFS, "mcp")
            for message in _MCP:
                print(json.dumps({"jsonrpc": "2.0"} | message), file=process.stdin)
            return process

        console = Console(machine, "-w", mount.workspace)
        stack.callback(console.stop)
        locker = start("psql", "-XAtq", direct)
        print("begin; lock table pgfs_data.savepoint; select 'locked';", file=locker.stdin)
        assert locker.stdout.readline() == "locked\n"

        browser = stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(console.origin).port)))
        page = f"/?token={console.token}"
        browser.sendall(f"GET {page} HTTP/1.1\r\nHost: {urlsplit(console.origin).netloc}\r\n\r\n".encode())
        clients = [
            console.process,
            start(*PGFS, "savepoints"),
            start(*PGFS, "sql", "select * from pgfs.savepoints"),
            start(sys.executable, "-c", "import pgfs; pgfs.open().savepoints()"),
            mcp(),
        ]
        orphaned = mcp()
        wait_until(lambda: waiting() >= len(clients) + 1, 100)
        for client in clients:
            client.kill()
        orphaned.stdin.close()  # as when its agent dies
        wait_until(lambda: waiting() == 0)
        assert (orphaned.wait(30), locker.poll()) == (0, None)
