"""Purging the record of what steps read."""

from pgfs.history.journal import reads


def read_paths(work, step):
    return [read.path for read in work.reads(step)]


def test_a_purged_name_leaves_the_reads(mount, work, secret, is_dumped):
    name = secret.decode()
    mount.sh(f"mkdir one other; touch kept other/key one/key one/{name}")
    work.savepoint("start")
    with work.step("look") as step:
        mount.sh(f"mv one two; cat kept other/key two/key two/{name} .pgfs/savepoints/start/one/key; mv two three")
        step.result = "the key's content"
    before = read_paths(work, step.number)
    assert len(before) == 5
    work.purge("three/key", dry_run=True)
    assert read_paths(work, step.number) == before

    work.purge("three/key")
    assert read_paths(work, step.number) == ["/kept", "/other/key", f"/two/{name}"]
    assert work.steps(step.number)[0].result is None

    work.purge(matching=secret)
    assert read_paths(work, step.number) == ["/kept", "/other/key", "/two/" + "*" * len(name)]
    assert not is_dumped(secret)

    # As from a mount on another machine, which has not learnt of the purge yet.
    handle = work._handle
    late = reads.add(handle.connection.database, handle.branch, 0, [(step.number, b"/" + secret)])
    assert (handle.connection.call(late), is_dumped(secret)) == (False, False)


def test_a_name_that_is_read_during_its_purge_does_not_come_back(mount, work, secret, is_dumped):
    mount.sh(f"touch kept {secret.decode()}")
    script = [f"cat kept {secret.decode()}"]

    def read_meanwhile(doing):
        if doing.startswith("searching the log") and script:
            mount.sh(script.pop())

    with work.step("look") as step:
        work.purge(matching=secret, progress=read_meanwhile)
    assert (script, read_paths(work, step.number), is_dumped(secret)) == ([], ["/kept"], False)
