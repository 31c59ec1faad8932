"""purge --matching."""

import base64
import contextlib
import hashlib
import html
import json
import os
import random
import zlib
from urllib.parse import quote, urlencode

import pytest

import pgfs
from pgfs.store.content.ciphers import CLEAR
from tests.support.agent import Agent
from tests.support.trees import commit

MIB = 1 << 20


def stars(secret):
    return b"*" * len(secret)


def kinds(report):
    return {remnant.kind for remnant in report.remnants}


def test_a_secret_leaves_every_version_of_every_branch_and_the_dump(mount, work, secret, is_dumped):
    (mount / "env").write_bytes(b"KEY=" + secret + b"\n")
    (mount / "other").write_text("untouched")
    work.savepoint("first")
    work.fork("gone")
    work.fork("side", mount=(side := mount.machine.scratch / "side"))
    (side / "copy").write_bytes(secret * 2)
    work.merge("side")
    (mount / "env").write_bytes(b"OLD=" + secret)
    work.savepoint("second")
    work.rollback("first")
    work.delete_branch("gone")
    head = work.check().head
    assert is_dumped(secret)

    preview = mount.json("purge", "--matching", "-", "--dry-run", input=secret.decode())
    assert (mount / "env").read_bytes() == b"KEY=" + secret + b"\n"
    assert work.check().purges == []
    done = mount.run("purge", "--matching", "-", "--yes", "--json", input=secret.decode() + "\n")

    report = json.loads(done.stdout)
    assert secret.decode() not in done.stdout + done.stderr
    assert (report["paths"], report["rows"], report["chunks"]) == (["/copy", "/env"], 4, 3)
    assert preview == report | {"dry_run": True, "remnants": preview["remnants"]}
    assert {"wal", "backups", "machines"} <= {remnant["kind"] for remnant in report["remnants"]}
    assert not is_dumped(secret)
    assert (mount / "env").read_bytes() == b"KEY=" + stars(secret) + b"\n"
    assert (side / "copy").read_bytes() == work.read("second", "copy") == stars(secret) * 2
    assert work.read("second", "env") == b"OLD=" + stars(secret)
    assert (mount / "other").read_text() == "untouched"
    checked = work.check(head)
    assert (checked.ok, len(checked.purges)) == (True, 1)
    assert "purged something" in mount.run("check").stdout
    assert mount.sql("select seal, kind from pgfs.seals where workspace = :ws and kind = 'purge'") == [
        {"seal": checked.purges[0].id, "kind": "purge"}
    ]


def test_a_secret_across_chunks_blocks_and_writes(mount, work, secret, is_dumped):
    noise = random.Random(1).randbytes(3 * MIB)
    cut = len(next(CLEAR.pieces(bytes(200_000)))[1])
    whole = {
        "chunks": bytes(cut - 10) + secret + bytes(200_000),
        "blocks": noise[: MIB - 7] + secret + noise[MIB:],
    }
    assert not any(secret in bytes(piece) for _, piece in CLEAR.pieces(whole["chunks"]))
    for name, content in whole.items():
        (mount / name).write_bytes(content)
    (mount / "innocent").write_bytes(secret[:1])
    with open(mount / "slow", "wb", buffering=0) as slow, open(mount / "backwards", "wb", buffering=0) as backwards:
        for index in range(len(secret)):
            slow.write(secret[index : index + 1])
            last = len(secret) - 1 - index
            os.pwrite(backwards.fileno(), secret[last : last + 1], MIB - 9 + last)
            commit(slow.name)
            if index == 9:
                begun = work.version()
        os.pwrite(slow.fileno(), b"!", 3)  # so only one version has it
    (mount / "patched").write_bytes(secret[:5] + b"?" + secret[6:])
    commit(mount / "patched")
    with open(mount / "patched", "r+b") as patched:
        os.pwrite(patched.fileno(), secret[5:6], 5)

    work.purge(matching=secret)

    for name, content in whole.items():
        assert (mount / name).read_bytes() == content.replace(secret, stars(secret))
    assert (mount / "slow").read_bytes() == b"***!" + stars(secret[4:])
    assert work.read(begun, "slow") == b"*" * 10
    assert (mount / "backwards").read_bytes() == bytes(MIB - 9) + stars(secret)
    assert (mount / "patched").read_bytes() == stars(secret)
    assert (mount / "innocent").read_bytes() == secret[:1]
    assert not is_dumped(secret[10:])


def test_names_links_and_attributes(mount, work, secret, is_dumped):
    text, masked = secret.decode(), stars(secret).decode()
    (mount / f"in-{text}").mkdir()
    (mount / f"in-{text}/file").write_text("below")
    (mount / text).write_text("named after it")
    (mount / masked).write_text("in its way")
    (mount / "link").symlink_to(f"https://{text}@example.com")
    os.setxattr(mount / f"in-{text}" / "file", f"user.{text}", secret)
    os.setxattr(mount, "user.root", secret)
    assert (mount / "link").readlink().name.startswith(text)
    assert not (mount / f"in-{masked}").exists()
    work.savepoint("named")
    inside = os.open(mount / f"in-{text}", os.O_RDONLY)

    report = work.purge(matching=text)

    assert text not in repr(report)
    assert sorted(os.listdir(mount)) == [masked, masked[:-1] + "2", f"in-{masked}", "link"]
    assert not (mount / text).exists()
    assert (mount / masked).read_text() == "in its way"
    assert (mount / (masked[:-1] + "2")).read_text() == "named after it"
    assert os.readlink(mount / "link") == f"https://{masked}@example.com"
    assert (
        os.getxattr(mount / f"in-{masked}/file", f"user.{masked}") == os.getxattr(mount, "user.root") == stars(secret)
    )
    assert os.readlink(f"/proc/self/fd/{inside}") == str(mount / f"in-{masked}")
    os.close(os.open("new", os.O_CREAT | os.O_WRONLY, dir_fd=inside))
    os.close(inside)
    assert [entry.kind for entry in work.log(masked[:-1] + "2")] == ["close", "write", "create"]
    assert [change.path for change in work.diff("named")] == [f"/in-{masked}/new"]
    assert not is_dumped(secret)


def test_the_journal_and_what_savepoints_carry(mount, work, is_dumped, secret):
    core, text = secret, f'a"é\\\n{secret.decode()}'
    secret, masked = text.encode(), "*" * len(text.encode())
    transcript = random.Random(2).randbytes(70_000) + json.dumps({"said": text}).encode()
    with work.step("edit", {"content": [text], text: 1}, command=f"echo {text}", prompt=f"use {text}") as step:
        step.result = {"echoed": text}
        step.effect(f"told {text}", f"untell {text}")
    work.savepoint("kept", f"with {text}", metadata={"key": text}, attachments={"log": transcript, "plain": secret})
    work.set_policy(f"# {json.dumps(text)}\n")
    assert is_dumped(core)

    report = work.purge(matching=secret)

    assert not is_dumped(core)
    assert (report.attachments, report.rows) == (2, 0)
    (step,) = work.steps()
    assert (step.command, step.arguments, step.arguments_hash) == (
        f"echo {masked}",
        {"content": [masked], masked: 1},
        "",
    )
    assert [(effect.description, effect.inverse) for effect in work.effects()] == [(f"told {masked}", None)]
    (kept,) = [savepoint for savepoint in work.savepoints() if savepoint.name == "kept"]
    assert (kept.message, kept.metadata) == (f"with {masked}", {"key": masked})
    log = work.attachment("kept", "log")
    assert (len(log), set(json.loads(log[70_000:])["said"])) == (len(transcript), {"*"})
    assert kept.attachments[0].sha256 == hashlib.sha256(log).hexdigest()


def test_names_of_savepoints_branches_and_actors(mount, work, secret, is_dumped):
    text, masked = secret.decode(), stars(secret).decode()
    mount.sh("echo x > f", env={"PGFS_ACTOR": text})
    work.savepoint(text)
    work.savepoint(masked)
    work.fork(f"try-{text}")
    work.set_policy('[agents]\nmay = ["erase"]\n')
    mount.run("purge", "--matching", "-", "-y", input=text, env={"PGFS_ACTOR": text})
    assert not is_dumped(secret)
    assert work.read(masked[:-1] + "2", "f") == work.read(f"try-{masked}", "f") == b"x\n"


def test_a_rule_of_the_policy_is_not_turned_into_a_glob(mount, work, secret):
    (mount / "f").write_bytes(secret)
    work.set_policy(f'protected = ["{secret.decode()}"]\n')
    with pytest.raises(pgfs.ConflictError, match="policy in force"):
        work.purge(matching=secret)
    assert (mount / "f").read_bytes() == secret


def test_a_secret_that_several_names_spell_is_reported(mount, work, secret):
    text = secret.decode()
    (mount / text[:20] / text[20:]).mkdir(parents=True)
    report = work.purge(matching=f"{text[:20]}/{text[20:]}")
    assert [r.path for r in report.remnants if r.kind == "name"] == [f"/{'*' * 20}/{'*' * len(text[20:])}"]


def test_a_secret_with_stars_is_not_spelled_anew(mount, work):
    (mount / "f").write_bytes(b"****abcdabcd")
    work.purge(matching="****abcd")
    assert (mount / "f").read_bytes() == b"########abcd"


def test_no_cache_or_file_on_this_machine_keeps_it(own_machine, secret):
    mount = own_machine.mount()
    (mount / "f").write_bytes(secret)
    (mount / secret.decode()).touch()
    mount.run("savepoint", "then")
    past = own_machine.mount("past", "-w", mount.workspace, "--at", "then")
    places = [mount.path, past.path, mount / ".pgfs/savepoints/then", mount / ".pgfs/at/now", past / ".pgfs/at/then"]
    opened = [os.open(place / "f", os.O_RDONLY) for place in places]
    assert {os.pread(file, 99, 0) for file in opened} == {secret}
    assert all(secret.decode() in os.listdir(place) and (place / secret.decode()).exists() for place in places)
    (spool,) = own_machine.home.glob("spool/*")
    (spool / "torn").mkdir()
    (spool / "torn/1").write_bytes(secret)
    with open(mount.json("status")["mounts"][0]["log"], "ab") as log:
        log.write(secret + b"\n")

    report = mount.json("purge", "--matching", "-", "--yes", input=secret.decode())

    assert {os.pread(file, 99, 0) for file in opened} == {(p / "f").read_bytes() for p in places} == {stars(secret)}
    assert {tuple(sorted(os.listdir(place))) for place in places} == {(stars(secret).decode(), "f")}
    assert not any((place / secret.decode()).exists() for place in places)
    for file in opened:
        os.close(file)
    own_machine.psql("checkpoint")
    files = [file for file in own_machine.home.rglob("*") if file.is_file() and "pg_wal" not in file.parts]
    for file in files:
        with contextlib.suppress(FileNotFoundError):  # the server makes and removes files as it goes
            assert secret not in file.read_bytes(), file
    assert "database" not in {remnant["kind"] for remnant in report["remnants"]}
    with open(mount / "f", "ab") as file:
        file.write(b" and on")
    mount.remount()
    assert (mount / "f").read_bytes() == stars(secret) + b" and on"
    assert not list(own_machine.home.glob("spool/*/torn"))
    mount.check()


def test_a_remembered_prompt_does_not_bring_it_back(mount, work, secret, is_dumped):
    mount.run("hooks", "install", "claude")
    with contextlib.closing(Agent(mount, "claude")) as agent:
        agent.event("SessionStart")
        agent.event("UserPromptSubmit", prompt=f"use {secret.decode()}")
        agent.shell("echo one")
        work.purge(matching=secret)
        agent.shell("echo two")
        agent.event("Stop")
    assert [step.prompt for step in work.steps()] == [f"use {stars(secret).decode()}", None]
    assert not is_dumped(secret)


def test_a_damaged_chunk_is_reported_and_the_rest_is_purged(mount, work, secret):
    (mount / "key").write_bytes(secret)
    (mount / "broken").write_bytes(other := secret[::-1])
    work.savepoint()
    mount.machine.psql(f"update pgfs_data.chunk set data = 'x' where hash = sha256('{other.decode()}')")
    assert "damaged" in kinds(work.purge(matching=secret))
    assert (mount / "key").read_bytes() == stars(secret)
    work.purge("broken")
    assert work.check().ok


def test_a_writer_goes_on_and_is_reported(mount, work, secret):
    with open(mount / "log", "ab", buffering=0) as log:
        log.write(secret)
        report = work.purge(matching=secret)
        for _ in range(20):  # deep enough for the block to be flattened
            log.write(b".")
            commit(log.name)
    assert [remnant.path for remnant in report.remnants if remnant.kind == "open"] == ["/log"]
    assert work.read("now", "log") == (mount / "log").read_bytes() == stars(secret) + b"." * 20


def test_a_git_object_that_holds_it_is_named_and_can_be_purged(mount, work, secret):
    (mount / ".env").write_bytes(b"# the key\n" * 20 + secret)
    blob = mount.sh("git init -q; echo a > a; git add a; git commit -qm a; git add .env; git hash-object .env").strip()
    mount.sh("git reset -q; rm .env")
    loose = f"/.git/objects/{blob[:2]}/{blob[2:]}"

    report = work.purge(matching=secret)
    assert [(r.kind, r.path) for r in report.remnants if r.path] == [("git-object", loose)]
    assert secret in zlib.decompress((mount / loose[1:]).read_bytes())

    mount.sh("git gc -q --prune=now")
    report = work.purge(matching=secret)
    assert loose in {remnant.path for remnant in report.remnants}  # history still has it
    assert "git-pack" in kinds(report)

    work.purge(loose[1:])
    assert "git-object" not in kinds(work.purge(matching=secret, dry_run=True))
    assert mount.sh("git fsck; git log --format=%s") == "a\n"


def test_an_encrypted_workspace_needs_its_key(machine, api, secret):
    key = machine.scratch / "key"
    pgfs.create_key(key)
    mount = machine.mount("work", "-w", f"w{secret[3:15].decode()}", "--encrypt", "--key-file", key)
    with open(mount / "f", "wb", buffering=0) as file:
        for piece in (secret + secret[:9], secret[9:]):
            file.write(piece)
            commit(file.name)
    mount.unmount()
    away = key.rename(key.with_name("away"))
    assert "key" in machine.refused("-w", mount.workspace, "purge", "--matching", "-", "-y", input=secret.decode())
    away.rename(key)
    with pgfs.open(name=mount.workspace) as work:
        assert work.purge(matching=secret).chunks == 2
        assert work.read("now", "f") == stars(secret) * 2
        checked = work.check()
        assert (checked.ok, checked.chunks, checked.unverified) == (True, 2, None)


def test_backups_after_a_purge(mount, work, secret, is_dumped):
    (mount / "f").write_bytes(secret)
    before, after, later = (mount.machine.scratch / name for name in ("before", "after", "later"))
    work.backup(before)
    work.purge(matching=secret)
    with pytest.raises(pgfs.PgfsError, match="purged since"):
        work.backup(later, since=before)
    work.backup(after)
    (mount / "g").write_text("more")
    work.backup(later, since=after)
    pgfs.restore_backup(after, later, name=(name := f"{mount.workspace}-2"))
    with pgfs.open(name=name) as restored:
        assert (restored.read("now", "f"), restored.read("now", "g")) == (stars(secret), b"more")
        assert len(restored.check().purges) == 1
    assert not is_dumped(secret)


def test_a_secret_in_another_encoding(mount, work, secret):
    text = f"{secret.decode()}/?>&'~ é"
    raw = text.encode()
    stored = {
        "url": f"postgresql://me:{quote(text, '')}@host".encode(),
        "form": urlencode({"password": text}).encode(),
        "xml": f"<password>{html.escape(text)}</password>".encode(),
        "hex": raw.hex().encode(),
        "wrapped": base64.encodebytes(bytes(40) + raw + bytes(40)),
        "crlf": base64.encodebytes(bytes(56) + raw).replace(b"\n", b"\r\n"),
        "urlsafe": base64.urlsafe_b64encode(raw),
        **{f"base64-{len(user)}": base64.b64encode(user + raw + b"\n") for user in (b"a:", b"ab:", b"abc:")},
        **{order: f"KEY={text}\n".encode(order) for order in ("utf-16-le", "utf-16-be")},
    }
    for name, content in stored.items():
        (mount / name).write_bytes(content)
    with open(mount / "appended", "wb", buffering=0) as file:  # a chunk ends with each line
        for line in stored["wrapped"].splitlines(keepends=True):
            file.write(line)
            commit(mount)
    stored["appended"] = stored["wrapped"]
    (mount / "other").write_bytes(other := base64.b64encode(raw[:20] + b"!" + raw[21:]))
    assert work.purge(matching=raw).paths == sorted(f"/{name}" for name in stored)
    for name, content in stored.items():
        left = (mount / name).read_bytes()
        assert (len(left), b"*" * len(raw) in left) == (len(content), True), name
    assert (mount / "url").read_text().replace("*", "") == "postgresql://me:@host"
    assert (mount / "other").read_bytes() == other
