import subprocess

from pgfs.model.changes import Difference
from pgfs.model.git.patches import Patch, Side


def test_a_large_lock_file_gets_the_hunks_that_git_prints(tmp_path):
    entry = '"package-{}": {{\n  "version": "1.{}",\n  "dev": true\n}},\n'
    old = "".join(entry.format(n, n % 300) for n in range(15_000)).encode()
    new = "".join(entry.format(n, n % 300 if n % 7 else "x") for n in range(15_000)).encode()
    (tmp_path / "old").write_bytes(old)
    (tmp_path / "new").write_bytes(new)
    git = subprocess.run(["git", "diff", "--no-index", "--no-color", "old", "new"], cwd=tmp_path, capture_output=True)

    patch = Patch(Difference("/lock", "modified", "file"), Side(0o100644, len(old), old), Side(0o100644, len(new), new))
    assert list(patch.lines())[4:] == git.stdout.splitlines(keepends=True)[4:]
    assert list(patch.lines())[1] == git.stdout.splitlines(keepends=True)[1]
    assert patch.counts() == (2143, 2143)
