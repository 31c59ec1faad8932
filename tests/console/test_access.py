"""Who gets an answer."""

import os
import socket
from urllib.parse import urlsplit

import pytest

from pgfs.console.app import ROUTES
from tests.support.consoles import Console


def test_only_the_printed_url_opens_it_and_only_its_own_pages_change_anything(mount, work, console):
    assert console.origin.startswith("http://127.0.0.1:")
    assert os.readlink(f"/proc/{console.process.pid}/cwd") == "/"
    opened = console.get("/")
    cookie, _, attributes = opened.headers["Set-Cookie"].partition(";")
    assert ("HttpOnly" in attributes, "SameSite=Strict" in attributes) == (True, True)
    assert console.token not in cookie + opened.body.decode()
    assert "script-src 'self';" in opened.headers["Content-Security-Policy"]

    name, _, value = cookie.partition("=")
    for route in (*ROUTES, "/assets/console.js", "/nowhere"):
        for method in ("GET", "HEAD", "POST", "OPTIONS"):
            for query, headers in (("", {}), (f"?token={value}", {}), ("?token=%ff", {"Cookie": f"{name}=x"})):
                answer = console.request(route + query, method, headers | {"Origin": console.origin})
                assert (answer.status, mount.workspace.encode() in answer.body) == (401, False), route
    known = {"Cookie": cookie}
    assert [console.request(route, headers=known).status for route in ("/", "/assets/console.js")] == [200, 200]
    assert console.request("/?token=outdated", headers=known).status == 401
    assert console.request("/assets/../app.py", headers=known).status == 404
    for strange in ({"Host": "example.com"}, {"Host": "127.0.0.1.example.com"}, {"Origin": "http://127.0.0.1"}):
        assert console.request("/", headers=known | strange).status == 403

    form = f"expect={console.get('/savepoint').expect}&name=mine"
    own, signed = known | {"Origin": console.origin}, f"{form}&token={console.token}"
    for headers, body, status in (
        (own, form, 401),  # a server on another port has seen the cookie
        (known, signed, 403),
        (known | {"Origin": "null"}, signed, 403),
        (own, signed + "x" * 70_000, 413),
    ):
        assert console.request("/savepoint", "POST", headers, body).status == status
    assert console.request(f"/savepoint?{form}", headers=known).status == 200
    assert work.savepoints() == []
    assert console.request("/savepoint", "POST", own, signed).status == 303
    assert [saved.name for saved in work.savepoints()] == ["mine"]

    port = urlsplit(console.origin).port
    assert "--port 0" in mount.refused("console", "--port", port)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port), 10)


@pytest.mark.long
def test_an_agents_console_has_an_agents_rights(mount, work):
    work.savepoint("start")
    (mount / "theirs").write_text("a person's")
    with Console(mount.machine, "-C", mount.path, env={"PGFS_ACTOR": "agent"}) as console:
        assert "agent may not roll back" in console.post("/rollback", 409, expect=console.get("/rollback").expect).text
        console.post("/approvals", 403, id=1)
    assert (mount / "theirs").exists()


@pytest.mark.long
def test_without_the_key_it_shows_the_timeline_and_no_content(own_machine):
    own_machine.run("key", "create", key := own_machine.scratch / "key")
    mount = own_machine.mount("work", "--encrypt", "--key-file", key)
    mount.sh("echo secret >a")
    mount.unmount()
    key.unlink()
    with Console(own_machine, "-w", "work") as console:
        assert "outside any step" in console.get("/").text
        assert "That needs the key" in console.get("/files", 423, path="/a").text
