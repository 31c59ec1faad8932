"""The real `pgfs mcp`, behind the SDK's own client."""

import contextlib
import json
import re
import tempfile

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters, stdio_client

from tests.support.harness import PGFS


class Session:
    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def _call(self, tool, arguments, is_error):
        result = self.portal.call(self.client.call_tool, tool, arguments)
        (text,) = (content.text for content in result.content)
        assert result.is_error == is_error, text
        assert len(text.encode()) <= 20_000
        return text

    def __call__(self, tool, /, **arguments):
        return self._call(tool, arguments, False)

    def refused(self, tool, /, **arguments):
        text = self._call(tool, arguments, True)
        assert text.splitlines()[-1].startswith("hint: ")
        assert "has a bug" not in text
        return text

    def pages(self, tool, /, **arguments):
        """Does as each result says, until nothing is left out."""
        while True:
            yield (text := self(tool, **arguments))
            if not (way_on := re.search(r"repeat the call with (\{.*\})\]", text)):
                return
            arguments |= json.loads(way_on[1])

    def lines(self, tool, /, **arguments):
        pages = self.pages(tool, **arguments)
        return [line for page in pages for line in page.splitlines() if not line.startswith("[Left out: ")]


@contextlib.contextmanager
def connected(machine, *arguments, cwd="/", mode="auto", **variables):
    server = StdioServerParameters(
        command=PGFS[0], args=[*PGFS[1:], "mcp", *map(str, arguments)], env=machine.environment | variables, cwd=cwd
    )
    with tempfile.TemporaryFile("w+") as errors:
        client = Client(stdio_client(server, errors), mode=mode, read_timeout_seconds=60)
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
            yield Session(portal, client)
        errors.seek(0)
        assert "Traceback" not in errors.read()
