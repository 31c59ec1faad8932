"""What the benchmarks unpack, install and compile. All of it is made here, without a network."""

import io
import json
import random
import sysconfig
import tarfile
import zipfile
from pathlib import Path

MODULES = 40
"""In each package."""
_NOT_SOURCE = ("site-packages", "__pycache__", "lib-dynload", "config-3")


def pack_library(archive: Path, share: float) -> int:
    """Packs that share of Python's standard library, and returns the number of files."""
    chance = random.Random(0)

    def chosen(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        name = Path(member.name)
        is_left_out = len(name.parts) == 1 and chance.random() >= share and name.name != "json"
        return None if is_left_out or name.name.startswith(_NOT_SOURCE) else member

    with tarfile.open(archive, "w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(sysconfig.get_path("stdlib"), ".", filter=chosen)
        return sum(member.isfile() or member.islnk() for member in tar.getmembers())


def _functions(template: str, seed: str, count: int = 40) -> str:
    chance = random.Random(seed)
    return "".join(template.format(n=n, factor=chance.getrandbits(30)) + "\n" for n in range(count))


def npm_packages(directory: Path, count: int) -> None:
    directory.mkdir()
    for name in (f"package{number}" for number in range(count)):
        function = "exports.f{n} = function (x) {{ return x * {factor} + {n}; }};"
        files = {f"lib/{m % 4}/m{m}.js": _functions(function, f"{name} {m}") for m in range(MODULES)}
        files["package.json"] = json.dumps({"name": name, "version": "1.0.0"})
        with tarfile.open(directory / f"{name}.tgz", "w:gz") as tar:
            for path, text in files.items():
                member = tarfile.TarInfo(f"package/{path}")
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))


def wheels(directory: Path, count: int) -> None:
    directory.mkdir()
    for name in (f"package{number}" for number in range(count)):
        function, info = "def f{n}(x):\n    return x * {factor} + {n}\n", f"{name}-1.0.dist-info"
        files = {f"{name}/part{m % 4}/m{m}.py": _functions(function, f"{name} {m}") for m in range(MODULES)}
        files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
        files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(directory / f"{name}-1.0-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)


def c_project(directory: Path, units: int) -> None:
    """`make` builds ./program, which prints the number of units that were linked into it."""
    directory.mkdir()
    for unit in range(units):
        includes = "".join(f'#include "unit{(unit + near) % units}.h"\n' for near in range(10))
        body = _functions(f"unsigned u{unit}_{{n}}(unsigned x) {{{{ return x * {{factor}}u; }}}}", str(unit), 10)
        (directory / f"unit{unit}.h").write_text(f"int unit{unit}(void);\n")
        (directory / f"unit{unit}.c").write_text(f"{includes}{body}int unit{unit}(void) {{ return 1; }}\n")
    includes = "".join(f'#include "unit{unit}.h"\n' for unit in range(units))
    total = " + ".join(f"unit{unit}()" for unit in range(units))
    (directory / "main.c").write_text(f'#include <stdio.h>\n{includes}int main(void) {{ printf("%d", {total}); }}\n')
    rules = "CFLAGS = -O1 -MMD\nprogram: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(CC) -o $@ $^\n"
    (directory / "Makefile").write_text(rules)
