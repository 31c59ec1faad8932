"""What savepoints carry, and those that nobody asks for."""

import random
import time
from datetime import UTC, datetime, timedelta

from tests.support.harness import wait_until


def test_a_fork_gets_metadata_and_attachments_byte_for_byte(mount, tmp_path):
    transcript = b"\xef\xbb\xbf\r\n\0\xff" + random.Random(1).randbytes(300_000)
    (tmp_path / "chat.jsonl").write_bytes(transcript)
    options = [
        "--meta",
        "task=fix login",
        "--meta",
        "prompt=v=3",
        "--expires",
        "7d",
        "--attach",
        tmp_path / "chat.jsonl",
    ]
    mount.run("savepoint", "paused", *options, "--attach", "memory=-", "--attach", "empty=/dev/null", input="remember")
    mount.run("fork", "resumed", "--at", "paused")
    mount.run("delete", "savepoint", "paused", "--yes")

    fork = ["-w", f"{mount.workspace}/resumed"]
    (saved,) = mount.json(*fork, "savepoints")
    assert saved["metadata"] == {"task": "fix login", "prompt": "v=3"}
    assert abs(datetime.fromisoformat(saved["expires_at"]) - datetime.now(UTC) - timedelta(days=7)) < timedelta(hours=1)
    read = {
        each["name"]: mount.run(*fork, "attachment", "paused", each["name"], text=False).stdout
        for each in saved["attachments"]
    }
    assert read == {"chat.jsonl": transcript, "memory": b"remember", "empty": b""}
    query = "select md5(pgfs.attachment(:ws || '/resumed', 'paused', 'memory')) = md5('remember') as same"
    assert mount.sql(query) == [{"same": True}]
    assert "it has: chat.jsonl" in mount.refused(*fork, "attachment", "paused", "other")
    for bad in (["--meta", "task"], ["--expires", "soon"], ["--attach", "/nowhere"], ["--attach", "a=/dev/zero"]):
        mount.refused("savepoint", *bad, status=2)
    assert "not a duration" in mount.refused("savepoint", "--expires", "off", status=2)
    assert mount.json("savepoints") == []


def test_automatic_savepoints_come_after_a_quiet_spell_and_on_schedule_but_not_for_nothing(mount, workspace):
    def messages():
        return [saved.message for saved in workspace.history().savepoints()]

    mount.run("policy", "set", "-", input='[savepoints]\nquiet = "0.2s"\nevery = "off"')
    (mount / "f").write_text("1")
    assert wait_until(messages) == ["after a quiet spell"]
    mount.run("policy", "set", "-", input='[savepoints]\nquiet = "1h"\nevery = "off"')
    (mount / "f").write_text("2")
    workspace.savepoint(message="asked for")
    workspace.rollback(workspace.history().savepoints()[0].name)
    mount.run("policy", "set", "-", input='[savepoints]\nquiet = "0.2s"\nevery = "off"')
    time.sleep(0.6)
    assert messages() == ["after a quiet spell", "asked for"]

    mount.run("policy", "set", "-", input='[savepoints]\nquiet = "1h"\nevery = "0.2s"')
    wait_until(lambda: (mount / "f").write_text("busy") and "on schedule" in messages())
