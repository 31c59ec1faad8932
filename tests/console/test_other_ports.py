"""A dev server on another loopback port, opened in the same browser as the console."""

import http.server
import re
import threading
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.consoles import Console, visit
from tests.support.story import png

# What a page of the dev server can learn of the console, as one text.
_LOOK = """async (origin) => {
    const seen = [document.cookie, document.referrer, JSON.stringify(localStorage), name];
    const note = async (attempt) => seen.push(await attempt().catch(() => "refused"));
    await note(async () => (await fetch(`${origin}/raw?path=/a`, { credentials: "include" })).text());
    await note(async () => {
        const image = Object.assign(new Image(), { src: `${origin}/raw?path=/a.png` });
        return image.decode().then(() => "an image");
    });
    await note(async () => navigation.entries().map((entry) => entry.url).join());
    window.popup = open(`${origin}/files?path=/a`);
    return seen.join(" ");
}"""


@pytest.fixture
def dev_server():
    """It notes each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append((self.path, dict(self.headers)))
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<h1>My app</h1>")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.origin = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_it_gets_nothing_to_read_the_console_with(mount, browser, console, dev_server):
    (mount / "a").write_text("private words\n")
    (mount / "a.png").write_bytes(png(0, 0, 0, side=9))
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(console.url)
        visit(page, console, "/files?path=/a.png")
        assert page.locator(".images img").evaluate("image => image.naturalWidth") == 9
        address = page.url
        page.evaluate("there => location.assign(there)", f"{dev_server.origin}/files")  # as a link would
        expect(page.get_by_role("heading")).to_have_text("My app")
        with context.expect_page() as opened:
            seen = page.evaluate(_LOOK, console.origin)
        expect(opened.value.locator(".code")).to_contain_text("private words")
        seen += page.evaluate("() => { try { return popup.location.href } catch { return '' } }")

    for _, headers in dev_server.requests:
        assert console.request("/raw?path=/a", headers=headers).status == 401
    seen += str(dev_server.requests)
    secrets = ("private words", "an image", console.token, *parse_qs(urlsplit(address).query)["key"])
    assert not [secret for secret in secrets if secret in seen]


def test_reloads_new_tabs_and_bookmarks_work_also_after_a_restart(mount, browser):
    (mount / "a").write_text("one\ntwo\n")
    with browser.new_context() as context:
        page, tab = context.new_page(), context.new_page()
        with Console(mount.machine, cwd=mount.path) as console:
            page.goto(f"{console.origin}/files")
            expect(page.get_by_text("Open the URL")).to_be_visible()
            page.goto(console.url)
            assert page.reload().status == 200
            visit(page, console, "/files?path=/a#L2")
            expect(page.locator("tr:target")).to_contain_text("two")
            bookmark, outdated = page.url, console.url
            assert tab.goto(bookmark).status == 200
            with tab.expect_download() as download:
                tab.get_by_role("link", name="Download").click()
            assert download.value.path().read_text() == "one\ntwo\n"
            visit(tab, console, "/diff")
            with tab.expect_response(re.compile(r"/diff\?.*from=")) as compared:
                tab.get_by_label("From").fill("now")
                tab.get_by_role("button", name="Compare").click()
            assert compared.value.status == 200

        with Console(mount.machine, cwd=mount.path, port=urlsplit(console.origin).port) as console:
            expect(page.locator("#connection")).to_have_text("Open the new URL of the console", timeout=30_000)
            tab.goto(console.url)
            expect(page.locator("#connection")).to_have_text("Live", timeout=30_000)
            tab.goto(bookmark)
            expect(tab.locator("tr:target")).to_contain_text("two")
            tab.goto(outdated)
            expect(tab.locator("#main")).to_be_visible()
            assert tab.evaluate("localStorage.getItem('token')") == console.token
