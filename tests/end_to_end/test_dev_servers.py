"""The main job on a web project whose dev server, watchers and app are running, and the same with other watchers."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import urllib.request

import pytest

from tests.support import apps, programs
from tests.support.harness import Mount, wait_until

pytestmark = pytest.mark.fresh_processes

PATIENCE = 90
PROJECT = {
    ".gitignore": "node_modules\ndev.db*\ndev.log\n",
    "package.json": '{"type": "module"}',
    "tsconfig.json": '{"compilerOptions": {"strict": true, "noEmit": true, "types": [], "lib": ["es2020", "dom"],'
    ' "skipLibCheck": true}, "include": ["src"]}',
    "index.html": '<script type="module" src="/src/main.ts"></script>',
    "src/main.ts": 'import { price } from "./shop/price";\ndocument.title = price(2).toFixed(2);\n',
    "src/shop/price.ts": "export const price = (count: number): number => count * 10;\n",
    "test/price.test.ts": 'import { expect, test } from "vitest";\nimport { price } from "../src/shop/price";\n'
    'test("price", () => expect(price(2)).toBe(20));\n',
    "app.js": """
import { createServer } from "node:http";
import { DatabaseSync } from "node:sqlite";
const db = new DatabaseSync("dev.db");
db.exec("pragma journal_mode = wal; pragma busy_timeout = 5000; create table if not exists orders (item, note)");
createServer((request, response) => {
  console.log(request.url);
  try {
    if (request.url == "/order") db.exec("insert into orders values ('tea', 'green')");
    response.end(`${db.prepare("select count(note) n from orders").get().n} orders`);
  } catch (error) {
    response.end(error.message);
  }
}).listen(process.argv[2], "127.0.0.1");
""",
}
BREAK = """sed -i 's/count \\* 10/"free"/' src/shop/price.ts"""


class Running:
    """A program in a process group of its own, and what it has printed."""

    def __init__(self, stack, machine, directory, script):
        self.output = ""
        self.process = subprocess.Popen(
            ["bash", "-c", f"exec {script}"], cwd=directory, env=machine.environment | {"NO_COLOR": "1", "CI": ""},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True,
        )  # fmt: skip
        stack.enter_context(self.process)
        stack.callback(self._kill)
        threading.Thread(target=self._read, daemon=True).start()

    def await_last(self, pattern, wanted, nudge=lambda: None):
        for _ in range(PATIENCE // 3):
            nudge()
            with contextlib.suppress(AssertionError):
                return wait_until(lambda: re.findall(pattern, self.output)[-1:] == [wanted], 3)
        pytest.fail(f"{self.process.args} never said {wanted}:\n{self.output[-3000:]}")

    def _read(self):
        with contextlib.suppress(ValueError):
            for line in self.process.stdout:
                self.output += line

    def _kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _get(port, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}{path}", timeout=PATIENCE
        ) as response:
            return response.read().decode()
    except OSError:
        return ""


def _write(top):
    for name, text in PROJECT.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


def _await_types(checker, errors):
    checker.await_last(r"Found (\d+) error", errors)


def _save(path, text, checker, errors):
    """Again if need be: on any disk, tsc misses a save that comes between its reading and its watching a new file."""
    checker.await_last(r"Found (\d+) error", errors, lambda: path.write_text(text))


@pytest.mark.timeout(900)
def test_a_running_web_project_is_right_after_each_of_five_wrecks(machine):
    _write(top := machine.scratch / f"shop-{os.urandom(4).hex()}")
    (top / "node_modules").mkdir()
    for package in ("vite", "vitest"):
        (top / "node_modules" / package).symlink_to(programs.NODE_MODULES / package)
    machine.execute(["sh", "-c", "git init -q && git add -A && git commit -qm first"], cwd=top)
    machine.run("init", top)
    mount, (page, api) = Mount(machine, top), (_free_port(), _free_port())
    machine.daemons.append(mount.json("status")["mounts"][0]["pid"])

    with contextlib.ExitStack() as stack:

        def start(script):
            return Running(stack, machine, top, script)

        def start_app():
            app = start(f"node app.js {api} >> dev.log 2>&1")
            wait_until(lambda: _get(api, "/"), PATIENCE)
            return app

        server = start(f"vite --host 127.0.0.1 --port {page} --strictPort")
        checker, tests = start("tsc --watch --preserveWatchOutput"), start("vitest --watch --clearScreen=false")
        app = start_app()

        def assert_code(served, errors, verdict):
            wait_until(lambda: served in _get(page, "/src/shop/price.ts"), PATIENCE)
            _await_types(checker, errors)
            tests.await_last(r"Test Files +1 (passed|failed)", verdict)

        def assert_right(orders):
            assert_code("count * 10", "0", "passed")
            assert "/src/main.ts" in _get(page, "/")
            assert "toFixed" in _get(page, "/src/main.ts")
            assert _get(api, "/") == f"{orders} orders"
            assert mount.sh("sqlite3 dev.db 'pragma integrity_check'; git status --short") == "ok\n"
            assert [each.process.poll() for each in (server, checker, tests, app)] == [None] * 4

        def assert_edits_are_seen():
            """By hand, and back."""
            _save(top / "src/shop/price.ts", "export const price = (count: number): number => 'by hand';", checker, "1")
            assert_code("by hand", "1", "failed")
            (top / "src/shop/price.ts").write_text(PROJECT["src/shop/price.ts"])
            assert_code("count * 10", "0", "passed")

        def stopping_the_app(*command):
            """Only what the command names is started again."""
            assert f"app.js {api} (pid {app.process.pid})" in mount.run(*command, status=3).stderr
            assert f"(pid {app.process.pid})" in mount.run(*command, "--stop-programs").stderr
            app.process.wait(PATIENCE)
            return start_app()

        def step(script):
            mount.run("run", "--actor", "agent", "--", "sh", "-c", script)

        _get(api, "/order")
        assert_right(1)

        mount.run("run", "--", "sh", "-c", BREAK)
        assert_code("free", "1", "failed")
        mount.run("undo")
        assert_right(1)
        assert_edits_are_seen()

        mount.run("savepoint", "good")
        step(BREAK)
        assert_code("free", "1", "failed")
        step("rm -rf src test")
        _get(api, "/order")
        mount.run("restore", "good", "src", "test")
        assert_right(2)
        assert_edits_are_seen()

        step(f"{BREAK} && sqlite3 dev.db 'alter table orders drop column note'")
        assert_code("free", "1", "failed")
        assert "no such column" in _get(api, "/")
        app = stopping_the_app("revert", "--step", "4")
        assert_right(2)

        mount.run("export", "now", machine.scratch / "copy")
        step("echo 'export const price: 1 = 2' > src/shop/price.ts && echo gone > src/main.ts")
        assert_code("price = 2", "2", "failed")
        mount.run("import", machine.scratch / "copy/src", "src")
        assert_right(2)
        assert_edits_are_seen()

        _get(api, "/order")
        mount.run("savepoint")
        step(BREAK)
        assert_code("free", "1", "failed")
        step("git clean -fdxq && rm -rf src test .git")
        assert _get(api, "/order") == "4 orders"  # into the deleted copy
        app = stopping_the_app("rollback")
        assert_right(3)
        assert_edits_are_seen()
        assert (top / "dev.log").read_text().endswith("/\n")
    mount.workspace = top.name
    mount.check()


# With a pause, since on any disk tsc loses a directory that is replaced at once.
_REPLACE = "mkdir -p new/shop && echo wrong > new/shop/price.ts && rm -r src && sleep 1 && mv new src"
WRECKS = ["true", "rm -r src", "mv src old", _REPLACE]
"""Each follows a break of the code, since not all watchers notice these themselves."""


@pytest.mark.parametrize("checker", ["tsc", "tsc5"])
def test_the_type_checker_follows_each_undo_and_the_edits_after_it(mount, checker):
    _write(mount.path)
    with contextlib.ExitStack() as stack:
        running = Running(stack, mount.machine, mount.path, f"{checker} --watch --preserveWatchOutput")
        _await_types(running, "0")
        mount.run("savepoint", "good")
        for wreck in WRECKS:
            for command in (["undo"], ["rollback", "good"]):
                with apps.started([*mount.machine.program, "run", "sh"], mount, env=mount.machine.environment) as step:
                    step.ask(f"{BREAK}; echo")
                    _await_types(running, "1")
                    step.ask(f"{wreck}; echo; exit")
                    assert step.process.wait(PATIENCE) == 0
                mount.run(*command)
                _await_types(running, "0")
                for ending, errors in (("export const wrong: number = '';\n", "1"), ("", "0")):
                    _save(mount / "src/shop/price.ts", PROJECT["src/shop/price.ts"] + ending, running, errors)


def _assert_is_told(mount, take_changed):
    """`take_changed` gives the paths that the watcher has reported since it was last called."""

    def await_told():
        wait_until(lambda: "src/shop/price.ts" in take_changed(), PATIENCE)

    def settle():
        (mount / "mark").write_bytes(os.urandom(4))
        wait_until(lambda: "mark" in take_changed(), PATIENCE)

    mount.run("savepoint", "good")
    for wreck in WRECKS:
        for command in (["undo"], ["rollback", "good"]):
            mount.run("run", "--", "sh", "-c", f"{BREAK} && {wreck}")
            settle()
            mount.run(*command)
            await_told()
            settle()
            (mount / "src/shop/price.ts").write_text(PROJECT["src/shop/price.ts"])
            await_told()


def test_watchfiles_is_told(mount):
    _write(mount.path)
    script = """
import os, watchfiles
for changes in watchfiles.watch(".", yield_on_timeout=True, rust_timeout=200):
    print(*{os.path.relpath(path) for _, path in changes}, "ready", flush=True)
"""
    with contextlib.ExitStack() as stack:
        running, seen = Running(stack, mount.machine, mount.path, f"{sys.executable} -c '{script}'"), 0
        running.await_last("ready", "ready")

        def take_changed():
            nonlocal seen
            new = running.output[seen:]
            seen += len(new)
            return new.split()

        _assert_is_told(mount, take_changed)


def test_watchman_is_told(mount, tmp_path):
    _write(mount.path)
    options = f"--sockname={tmp_path}/socket --pidfile={tmp_path}/pid --logfile={tmp_path}/log --no-save-state"

    def ask(*request):
        command = ["watchman", *options.split(), "--no-spawn", "--no-local", "--json-command"]
        return json.loads(mount.machine.execute(command, status=None, input=json.dumps(request)).stdout or "{}")

    with contextlib.ExitStack() as stack:
        Running(stack, mount.machine, "/", f"watchman --foreground {options}")
        wait_until(lambda: "watch" in ask("watch", str(mount.path)), PATIENCE)
        _assert_is_told(mount, lambda: ask("query", str(mount.path), {"since": "n:test", "fields": ["name"]})["files"])
