"""Opening the console's timeline in Chromium, on a thousand operations and on a million."""

import contextlib
from pathlib import Path

import pgfs
from bench.lab import Lab, Samples, expect
from bench.report import HEADER, Table, duration, slowdown
from tests.support.consoles import Console, chromium

_WORKSPACE, _SMALL = "watched", 1000
_FILES = 4


def _write(top: Path, piece: int, operations: int) -> None:
    for number in range(_FILES):
        with (top / f"file-{piece % 50}-{number}").open("ab", buffering=0) as file:
            for _ in range(operations // _FILES - 1):  # closing it is one too
                file.write(b"a line\n")


def _history(lab: Lab, operations: int, pieces: int) -> str:
    """Of each five pieces of work, four are steps of two actors, and one is a burst that ends in a savepoint."""

    def fill(name: str) -> None:
        with lab.mounted(_WORKSPACE, lab.dsn(name)) as (top, _), pgfs.open(top) as workspace:
            for piece in range(pieces):
                with workspace.step("edit", actor=f"agent-{piece % 2}") if piece % 5 else contextlib.nullcontext():
                    _write(top, piece, operations // pieces)
                if not piece % 5:
                    workspace.savepoint()
        stored = int(lab.sql("select count(*) from pgfs_data.log", name))
        expect("whether it has that many operations", operations <= stored < 1.25 * operations, True)

    return lab.kept_database(f"console_{operations}_{pieces}", fill)


def run(lab: Lab) -> Table:
    large, samples = _SMALL * lab.sized(1000, least=10), Samples()
    shapes = {
        "the same 50 pieces of work, each larger": (50, 50),
        "more pieces": (50, large // 200),
        "one burst": (1, 1),
    }
    names = {shape: (_history(lab, _SMALL, few), _history(lab, large, many)) for shape, (few, many) in shapes.items()}
    with contextlib.ExitStack() as opened:
        page = opened.enter_context(chromium()).new_page()
        consoles = {
            name: opened.enter_context(Console(lab.machine, "--dsn", lab.dsn(name), "-w", _WORKSPACE))
            for name in {name for pair in names.values() for name in pair}
        }
        for turn in range(7 * lab.rounds + 1):
            for name, console in consoles.items():
                page.goto("about:blank")
                with samples.timing("browser", name) if turn else contextlib.nullcontext():
                    page.goto(console.url)
                expect("whether it shows work", page.locator(".event.burst").count() > 0, True)
                page.goto("about:blank")
                with samples.timing("server", name):
                    console.get("/")
    table = Table(
        "The console's timeline", ["With", f"{_SMALL:,} operations", f"{large:,}", *HEADER, "The server's part"]
    )
    for shape, pair in names.items():
        served = " and ".join(duration(samples.median("server", name)) for name in pair)
        table.add(shape, *slowdown(*(samples.median("browser", name) for name in pair), 2), served)
    return table
