"""A real `pgfs console`, asked over HTTP or opened in Chromium."""

import contextlib
import html
import http.client
import re
import select
import shutil
import subprocess
import sys
import tempfile
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from tests.support.harness import COMMAND_SECONDS, wait_until

# It must look nothing up, and call nobody.
_QUIET = [
    "--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update",
    "--disable-sync", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]  # fmt: skip


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        """What a person would read in it."""
        main = self.body.decode().partition("<main")[2].partition(">")[2].partition("</main>")[0]
        main = re.sub(r"<p [^>]* hidden>.*?</p>", "", main, flags=re.DOTALL)
        return " ".join(html.unescape(re.sub(r"<[^>]*>", "", main)).split())

    @property
    def expect(self):
        found = re.search(r'name="expect" value="([^"]*)"', self.body.decode())
        assert found, self.text
        return html.unescape(found[1])


class Console:
    def __init__(self, machine, *arguments, cwd="/", env=None, port=0):
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*machine.program, *map(str, arguments), "console", "--port", str(port)],
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=self._errors, text=True, cwd=cwd,
            env=machine.environment | (env or {}),
        )  # fmt: skip
        is_ready = select.select([self.process.stdout], [], [], COMMAND_SECONDS)[0]
        self.url = self.process.stdout.readline().strip() if is_ready else ""
        assert self.url, self.stop()
        self.origin, _, self.token = self.url.partition("/?token=")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        said = self.stop()
        assert (self.process.returncode, "Traceback" in said) == (0, False), said

    def stop(self):
        self.process.terminate()
        try:
            self.process.communicate(timeout=COMMAND_SECONDS)
        finally:
            self.process.kill()
        with self._errors:
            self._errors.seek(0)
            return self._errors.read().decode()

    def request(self, target, method="GET", headers=None, body=None):
        connection = http.client.HTTPConnection(urlsplit(self.origin).netloc, timeout=COMMAND_SECONDS)
        with contextlib.closing(connection):
            connection.request(method, target, body, headers or {})
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())

    def get(self, route, status=200, **parameters):
        answer = self.request(self._target(route, parameters))
        assert answer.status == status, answer.text
        return answer

    def post(self, route, status=303, **parameters):
        answer = self.request(self._target(route, parameters), "POST", {"Origin": self.origin}, "")
        assert answer.status == status, answer.text
        return self.request(f"{answer.headers['Location']}&token={self.token}") if status == 303 else answer

    def confirm(self, route, **parameters):
        return self.post(route, expect=self.get(route, **parameters).expect, **parameters)

    def _target(self, route, parameters):
        return f"{route}?{urlencode({name.rstrip('_'): v for name, v in parameters.items()} | {'token': self.token})}"


_APPENDING = """
import sys, time
path, pause, reopens, log = sys.argv[1], float(sys.argv[2]), sys.argv[3] == "True", None
for line in range(int(600 / pause)):
    log = log or open(path, "ab", buffering=0)
    log.write(b"request %d\\n" % line)
    if line == 0:
        print(flush=True)
    if reopens:
        log = log.close()
    time.sleep(pause)
"""


@contextlib.contextmanager
def appending(path, pause=1.0, reopens=False):
    """A program adds a line to the file after each pause. It keeps it open, or opens it anew as a shell's >> does."""
    command = [sys.executable, "-c", _APPENDING, str(path), str(pause), str(reopens)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            yield writer
            assert writer.poll() is None, "the writer has died"
        finally:
            writer.kill()


def await_growth(path):
    """Until the writer has added to it."""

    def size():
        return path.stat().st_size if path.exists() else 0

    before = size()
    wait_until(lambda: size() > before)


def visit(page, console, target):
    """As by a typed address, which gets its key from the browser."""
    page.goto(console.origin + target, wait_until="commit")
    page.wait_for_url(re.compile("[?&]key="))


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium is not on PATH; scripts/setup --dev installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)
