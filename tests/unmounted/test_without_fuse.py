"""A machine that has neither pyfuse3 nor /dev/fuse."""

import os
import sys
import uuid

PROGRAM = """
import asyncio, os, resource, sys, hashlib, threading
import pgfs, pgfs.aio

assert not os.path.exists("/dev/fuse")
name, source = sys.argv[1:]
with pgfs.create(name, source) as main:
    main.fork("try")
    with pgfs.open(name=f"{name}/try") as fork, fork.step("write", actor="agent"):
        fork.write("a", fork.read("now", "a") + b"second\\n")
    main.merge("try")
    assert [line.actor == "agent" for line in main.blame("a")] == [False, True]

    before, digest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, hashlib.sha256()
    def pieces():
        for number in range(256):
            digest.update(piece := number.to_bytes(4) * (1 << 18))
            yield piece
    main.write("large", pieces())
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100 << 10
    read = hashlib.sha256()
    for piece in main.cat("now", "large"):
        read.update(piece)
    assert read.digest() == digest.digest()

async def asynchronous():
    async with pgfs.aio.create(f"{name}-empty") as empty, empty.step("write", actor="agent") as step:
        async def download(number):
            for piece in (b"part ", b"%d" % number):
                yield piece
        await asyncio.gather(*(empty.write(f"d/{n}", download(n)) for n in range(3)))
        assert await empty.read("now", "d/2") == b"part 2"
        async with empty.edit() as tree:
            await asyncio.gather(tree.rename("d/0", "zero"), tree.remove("d/1"), tree.mkdir("e"))
        try:
            async with asyncio.timeout(None) as limit, empty.edit() as tree:
                await tree.remove("zero")
                limit.reschedule(0)
                await asyncio.Event().wait()
        except TimeoutError:
            pass
        assert [(each.change, each.path) for each in await empty.diff("init")] == [
            ("added", "/d/2"), ("added", "/e"), ("added", "/zero")
        ]
        assert {entry.step async for entry in empty.log(since="init")} == {step.number}
asyncio.run(asynchronous())
assert "database" not in [thread.name for thread in threading.enumerate()]
"""


def test_all_but_mounting_works(machine):
    (hidden := machine.scratch / "hidden").mkdir()
    (hidden / "sitecustomize.py").write_text("import sys; sys.modules['pyfuse3'] = None")
    (source := machine.scratch / "source").mkdir()
    (source / "a").write_text("first\n")
    name = f"test-{uuid.uuid4().hex[:12]}"

    def there(*command, **options):
        setup = 'mount -t tmpfs none /dev && touch /dev/null && exec "$@"'
        unshare = ["unshare", "--mount", *["--map-current-user", "--keep-caps"] * (os.geteuid() != 0)]
        words = [*unshare, "sh", "-c", setup, "sh", *command]
        return machine.execute(words, env={"PYTHONPATH": str(hidden)}, **options)

    there(sys.executable, "-c", PROGRAM, name, source)
    script = f"pgfs init --no-mount -w {name}-2 {source} >&2; pgfs -w {name}-2 cat init a; pgfs -w {name} check >&2"
    assert there("sh", "-ec", script).stdout == "first\n"
    assert [each.name for each in source.iterdir()] == ["a"]
    for command in (["init", source], ["mount", machine.scratch / "work"], ["-w", name, "run", "true"]):
        error = there("pgfs", *command, status=125 if "run" in command else 1).stderr
        assert error.startswith("pgfs: This machine has no /dev/fuse.\nhint: ")
        assert "still work: pgfs init --no-mount" in error
