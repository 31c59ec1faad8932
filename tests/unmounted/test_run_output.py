"""Workspace.run() as subprocess.run()."""

import os
import subprocess

import pytest

import pgfs


@pytest.fixture(params=[False, True], ids=["plain", "sandbox"])
def run(request, pair):
    return lambda script, **options: pair.main.run(["sh", "-c", script], sandbox=request.param, **options)


def test_output_and_input_are_those_of_subprocess(run):
    large = os.urandom(1 << 20)
    for script, options in [
        ("tee /dev/stderr", {"input": large, "capture_output": True}),
        ("cat; printf 'a\\r\\n' >&2; exit 3", {"input": "é\n", "capture_output": True, "text": True}),
        ("echo 1; echo 2 >&2", {"input": b"", "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}),
        ("printf '\\351'; kill $$", {"input": "x" * (1 << 20), "stdout": subprocess.PIPE, "encoding": "latin-1"}),
    ]:
        ours, theirs = run(script, **options), subprocess.run(["sh", "-c", script], timeout=60, **options)
        fields = ("args", "returncode", "stdout", "stderr")
        assert [getattr(ours, name) for name in fields] == [getattr(theirs, name) for name in fields]


def test_check_and_timeout_raise_after_the_revert(run, pair):
    options = {"capture_output": True, "text": True, "rollback_on_failure": True, "stdin": subprocess.DEVNULL}
    with pytest.raises(subprocess.CalledProcessError) as failed:
        run("touch f; echo why >&2; exit 2", check=True, **options)
    assert (failed.value.returncode, failed.value.stderr, failed.value.run.exit_status) == (2, "why\n", 2)
    assert isinstance(failed.value, pgfs.PgfsError)
    assert os.listdir(pair.ours) == []

    with pytest.raises(subprocess.TimeoutExpired) as late:
        run("sleep 1000; true", timeout=0.2, **options)
    assert (late.value.timeout, late.value.run.exit_status) == (0.2, 137)
    assert pair.main.steps(late.value.run.step)[0].status == "interrupted"
    assert run("echo quick", timeout=1000, check=True, **options).stdout == "quick\n"


def test_a_branch_that_is_not_mounted_can_run_a_command(bare):
    bare.write("d/f", "content")
    assert bare.run(["sh", "-c", "cat f; echo > g"], cwd="d", capture_output=True).stdout == b"content"
    assert bare.read("now", "d/g") == b"\n"


@pytest.mark.parametrize(
    "options",
    [
        {"input": "text"},
        {"input": b"bytes", "text": True},
        {"input": b"", "stdin": subprocess.DEVNULL},
        {"capture_output": True, "stderr": subprocess.STDOUT},
        {"capture_output": True, "service": True},
    ],
)
def test_options_that_contradict_each_other(pair, options):
    with pytest.raises(pgfs.UsageError):
        pair.main.run(["true"], **options)
