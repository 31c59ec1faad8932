import pytest

import pgfs
from tests.support.consoles import Console, appending, chromium


@pytest.fixture
def work(mount, api):
    with pgfs.open(mount) as workspace:
        yield workspace


@pytest.fixture
def console(mount):
    with Console(mount.machine, cwd=mount.path) as console:
        yield console


@pytest.fixture
def busy(mount):
    """The tree has a log that a program appends to once a second."""
    with appending(log := mount / "dev.log"):
        yield log


@pytest.fixture(scope="module")
def browser():
    """Not for longer: while Playwright runs, this thread has an event loop."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, console, busy):
    """Always on a busy tree. Its scripts must not fail, and it must ask nobody but the console."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(30_000)
        context.on("request", lambda asked: asked.url.startswith(console.origin) or faults.append(asked.url))
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page = context.new_page()
        page.busy_log = busy
        page.goto(console.url)
        yield page
    assert not faults
