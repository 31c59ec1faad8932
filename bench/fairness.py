"""How long `ls -l` takes while another process keeps the mount busy.

Each listing is of a directory that the kernel has not seen, so the daemon must answer it.
"""

import random
import shlex
import time
from concurrent.futures import ThreadPoolExecutor

from bench.lab import Lab, Samples, digest_of, expect, unique, write_random
from bench.report import Table, duration, number

_FILES, _PAUSE_SECONDS = 20, 0.03


def list_during(lab: Lab, samples: Samples, name: str, directories: int, load: str, script: str) -> None:
    with lab.mounted(name) as (top, _), ThreadPoolExecutor(1) as pool:
        work = pool.submit(lab.sh, script, top)
        for directory in random.sample(range(directories), directories):
            time.sleep(_PAUSE_SECONDS)
            if work.done():
                break
            with samples.timing("ls", load):
                listing = lab.machine.execute(["ls", "-l", top / f"listed/{directory}"]).stdout
            expect("files listed", listing.count(" file"), _FILES)
        work.result()


def run(lab: Lab) -> Table:
    mebibytes, directories = lab.sized(1024, least=128), lab.sized(500, least=50)
    source, samples, name = lab.path("large"), Samples(), unique("fairness")
    with lab.mounted(name) as (top, _):
        lab.sh(
            f"for d in {{0..{directories - 1}}}; do mkdir -p listed/$d; touch listed/$d/file{{1..{_FILES}}}; done", top
        )
    loads = {
        "idle": "sleep 1",
        f"during a write of {mebibytes:,} MiB": f"dd status=none bs=1M conv=fsync <{shlex.quote(str(source))} >large",
        f"during a cold read of {mebibytes:,} MiB": "dd status=none bs=1M <large >/dev/null",
    }
    for _ in range(lab.rounds):
        digest = write_random(source, mebibytes)
        for load, script in loads.items():
            list_during(lab, samples, name, directories, load, script)
        with lab.mounted(name) as (top, _):
            expect("the large file", digest_of(top / "large"), digest)
    source.unlink()
    lab.new_database("pgfs")  # gives the space back
    table = Table("`ls -l` beside other work", ["When", "Listings", "Median", "Worst", "Median against idle"])
    for load in loads:
        times, median = samples.taken["ls"][load], samples.median("ls", load)
        ratio = f"{number(median / samples.median('ls', 'idle'))}x"
        table.add(load, str(len(times)), duration(median), duration(max(times)), ratio)
    return table
