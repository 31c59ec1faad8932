import subprocess
import sys


def test_one_fault_of_each_kind_under_writers_and_rollbacks(pytestconfig):
    command = [sys.executable, "-m", "bench.faults", "--count", "21", "--seed", "1"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_git_npm_a_build_and_sqlite_go_on_through_takeovers(pytestconfig):
    command = [sys.executable, "-m", "bench.takeovers", "--count", "5", "--seed", "1"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
