"""Who gets an answer."""

import os
import re
import socket
from urllib.parse import urlsplit

import pytest

from pgfs.console.app import ROUTES
from tests.support.consoles import Console


def test_only_the_printed_url_opens_it_and_only_its_own_pages_change_anything(mount, work, console):
    assert console.origin.startswith("http://127.0.0.1:")
    assert os.readlink(f"/proc/{console.process.pid}/cwd") == "/"
    opened = console.get("/")
    key = re.search(r'data-read-key="([^"]+)"', opened.body.decode())[1]
    assert ("Set-Cookie" in opened.headers, console.token in opened.body.decode()) == (False, False)
    assert "script-src 'self';" in opened.headers["Content-Security-Policy"]

    for route in (*ROUTES, "/nowhere", "/assets", "/assets/nowhere", "/assets/../app.py", "/assets/../files"):
        for method in ("GET", "HEAD", "POST", "OPTIONS"):
            for query in ("", f"?token={key}", "?key=%ff", "?key=", f"?key={key}&token=outdated"):
                answer = console.request(route + query, method, {"Origin": console.origin})
                assert answer.status in ((404, 405) if route.startswith("/assets/") else (401,)), route
                assert not [secret for secret in (mount.workspace, key) if secret.encode() in answer.body], route
    assert [console.request(target).status for target in (f"/?key={key}", "/assets/console.js")] == [200, 200]
    assert b"<script" not in console.request("/", headers={"Sec-Fetch-Site": "cross-site"}).body
    for strange in ({"Host": "example.com"}, {"Host": "127.0.0.1.example.com"}, {"Origin": "http://127.0.0.1"}):
        assert console.request(f"/?key={key}", headers=strange).status == 403

    form, target = f"expect={console.get('/savepoint').expect}&name=mine", f"/savepoint?key={key}"
    own, signed = {"Origin": console.origin}, f"{form}&token={console.token}"
    for headers, body, status in (
        (own, form, 401),  # somebody was shown a page's address
        ({}, signed, 403),
        ({"Origin": "null"}, signed, 403),
        (own, signed + "x" * 70_000, 413),
    ):
        assert console.request(target, "POST", headers, body).status == status
    assert console.request(f"{target}&{form}").status == 200
    assert work.savepoints() == []
    assert console.request(target, "POST", own, signed).status == 303
    assert [saved.name for saved in work.savepoints()] == ["mine"]

    port = urlsplit(console.origin).port
    assert "--port 0" in mount.refused("console", "--port", port)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port), 10)


def test_an_agents_console_has_an_agents_rights(mount, work):
    work.savepoint("start")
    (mount / "theirs").write_text("a person's")
    with Console(mount.machine, "-C", mount.path, env={"PGFS_ACTOR": "agent"}) as console:
        assert "agent may not roll back" in console.post("/rollback", 409, expect=console.get("/rollback").expect).text
        console.post("/approvals", 403, id=1)
    assert (mount / "theirs").exists()


def test_without_the_key_it_shows_the_timeline_and_no_content(own_machine):
    own_machine.run("key", "create", key := own_machine.scratch / "key")
    mount = own_machine.mount("work", "--encrypt", "--key-file", key)
    mount.sh("echo secret >a")
    mount.unmount()
    key.unlink()
    with Console(own_machine, "-w", "work") as console:
        assert "outside any step" in console.get("/").text
        assert "The encryption key is needed" in console.get("/files", 423, path="/a").text
