"""What four kinds of work add to the database, with all of their history kept.

Growth is that of pg_database_size() after a checkpoint, so it includes indexes and the unused room in pages. Each
kind has a new database, and is read back through a new mount, with one of its earlier states.
"""

import contextlib
import hashlib
import os
import random
import shutil
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pgfs
from bench.lab import Lab, digest_of, expect, write_random
from bench.report import HEADER, Table, Target
from tests.support.trees import commit

_NAME = "cost"
_PAGE, _LINE_BYTES = 4096, 80
_WORDS = ("array", "babel", "core", "es", "helper", "is", "json", "loader", "parser", "plugin", "string", "utils")
_FOLDERS = ("lib", "dist", "dist/commonjs", "dist/esm", "build/src", "lib/internal/rules")

Digests = dict[str, dict[str, str]]
"""For some versions, what files must hold."""


class Growth:
    def __init__(self, lab: Lab, top: Path) -> None:
        self._lab, self.top = lab, top
        self.bytes = self.batches = 0

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        before = self._totals()
        yield
        self.bytes, self.batches = (now - then for now, then in zip(self._totals(), before, strict=True))

    def version(self) -> str:
        with pgfs.open(self.top) as workspace:
            return workspace.version()

    def _totals(self) -> list[int]:
        commit(self.top)
        script = "checkpoint; select pg_database_size(current_database()); select count(*) from pgfs_data.batch"
        return list(map(int, self._lab.sql(script).split()))


def library_text() -> bytes:
    return b"".join(file.read_bytes() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def saves(lab: Lab, growth: Growth, count: int, buffer: int = 1 << 30, in_place: bool = False) -> Digests:
    chance, lines, wanted = random.Random(0), library_text()[: 10**6].splitlines(keepends=True), {}
    file, temporary = growth.top / "module.py", growth.top / ("module.py" if in_place else ".module.py.tmp")
    file.write_bytes(b"".join(lines))
    with growth.measuring():
        for number in range(count):
            lines[chance.randrange(len(lines))] = b"        limit = compute(%d)\n" % chance.getrandbits(40)
            text = b"".join(lines)
            with temporary.open("wb", buffering=0) as output:
                for start in range(0, len(text), buffer):
                    output.write(text[start : start + buffer])
            if not in_place:
                temporary.rename(file)
            if number in (count // 2, count - 1):
                wanted[growth.version()] = {file.name: sha256(text)}
    return wanted


def overwrites(lab: Lab, growth: Growth, count: int) -> Digests:
    chance, mebibytes, wanted = random.Random(0), lab.sized(1024), {}
    file, model = growth.top / "disk.img", lab.path("model")
    write_random(model, mebibytes)
    lab.sh(f"cp {model} {file.name}", growth.top)
    with file.open("r+b", buffering=0) as output, model.open("r+b", buffering=0) as copy, growth.measuring():
        for number in range(count):
            offset, page = _PAGE * chance.randrange((mebibytes << 20) // _PAGE), os.urandom(_PAGE)
            os.pwrite(copy.fileno(), page, offset)
            os.pwrite(output.fileno(), page, offset)
            commit(output.name)
            if number in (count // 2, count - 1):
                wanted[growth.version()] = {file.name: digest_of(model)}
    model.unlink()
    return wanted


def appends(lab: Lab, growth: Growth, count: int) -> Digests:
    chance, digest, wanted = random.Random(0), hashlib.sha256(), {}
    with growth.measuring(), (growth.top / "server.log").open("ab", buffering=0) as output:
        for number in range(count):
            line = b"%09d INFO request %032x took %d ms" % (number, chance.getrandbits(128), chance.randrange(5000))
            output.write(line := line.ljust(_LINE_BYTES - 1) + b"\n")
            digest.update(line)
            if number in (count // 2, count - 1):
                wanted[growth.version()] = {"server.log": digest.hexdigest()}
    return wanted


def node_modules(top: Path, count: int) -> None:
    """Shaped like npm's own: a directory for about four files, whose sizes have a median of 1.6 kB and a long tail."""
    chance, text, made = random.Random(0), library_text(), 0

    def name(words: int) -> str:
        return "-".join(chance.sample(_WORDS, words))

    while made < count:
        package = top / chance.choice(("", "", f"@{name(1)}", f"{name(2)}/node_modules")) / f"{name(2)}{made}"
        folders = chance.sample(_FOLDERS, 2)
        sources = [f"{chance.choice(folders)}/{name(2)}{n}.js" for n in range(int(chance.lognormvariate(1.5, 1.2)))]
        for path in ["package.json", "LICENSE", "README.md", *sources][: count - made]:
            size = min(int(chance.lognormvariate(7.4, 1.6)), len(text) // 2)
            start = chance.randrange(len(text) - size)
            (package / path).parent.mkdir(parents=True, exist_ok=True)
            (package / path).write_bytes(text[start : start + size])
            made += 1


def second_copy(lab: Lab, growth: Growth, count: int, option: str = "-r", source: Path | None = None) -> Digests:
    if not source:
        node_modules(source := lab.path("modules"), count)
    files = {str(file.relative_to(source)): digest_of(file) for file in source.rglob("*") if file.is_file()}
    expect("files in node_modules", len(files), count)
    lab.sh(f"mkdir web admin && cp {option} {source} web/node_modules", growth.top)
    with growth.measuring():
        lab.sh(f"cp {option} {source} admin/node_modules", growth.top)
    copies = {f"{app}/node_modules/{path}": digest for app in ("web", "admin") for path, digest in files.items()}
    return {growth.version(): copies}


def run(lab: Lab) -> Table:
    table = Table("Cost of history", ["Work", "Batches", *HEADER])
    real = Path(shutil.which("npm") or "npm").resolve().parent.parent / "node_modules"
    real_count = sum(file.is_file() for file in real.rglob("*"))
    expect(f"whether {real} has files", real_count > 0, True)
    for work, title, full, megabytes in (
        (saves, "{:,} one-line saves of a 1 MB text file, by temporary file and rename", 1000, 10),
        (partial(saves, buffer=8192), "the same {:,}, each written in pieces of 8 KiB", 1000, 10),
        (partial(saves, in_place=True), "the same {:,}, by truncating the file and writing it at once", 1000, 10),
        (partial(saves, buffer=8192, in_place=True), "the same {:,}, truncating and in pieces of 8 KiB", 1000, 10),
        (overwrites, f"{{:,}} fsynced 4 KiB overwrites in a file of {lab.sized(1024):,} MiB", 1000, 12),
        (appends, "{:,} appends of 80 bytes through one descriptor", 100_000, 50),
        (second_copy, "a second copy of a `node_modules` of {:,} files, by `cp -r`", 20_000, None),
        (partial(second_copy, option="-a"), "the same {:,}, by `cp -a`", 20_000, None),
        (partial(second_copy, option="-a", source=real), "npm's own `node_modules` of {:,}, by `cp -a`", None, None),
    ):
        lab.new_database("pgfs")
        count = lab.sized(full) if full else real_count
        with lab.mounted(_NAME) as (top, _):
            wanted = work(lab, growth := Growth(lab, top), count)
        for version, digests in wanted.items():
            with lab.mounted(_NAME, at=version) as (top, _):
                for path, digest in digests.items():
                    expect(f"{path} at v{version}", digest_of(top / path), digest)
        target, unit = (Target(megabytes, " MB"), 10**6) if megabytes else (Target(1.2, " kB a file"), 1000 * count)
        table.add(title.format(count), f"{growth.batches:,}", *target.judge(growth.bytes / unit))
    table.note = "Batches are cut by time, so a slower or busier machine makes more of them, and stores a little more."
    return table
