"""For bench.faults: sets the clock of the daemon and the server, and holds gc and time refs against what happened."""

import os
import re
import time

from bench.rig import Failure
from pgfs.api.admin import garbage_collection
from pgfs.errors import PgfsError
from tests.support.clocks import DAY, HOUR, YEAR, FakeClock
from tests.support.trees import commit

_OFFSETS = [0, *(sign * size for sign in (1, -1) for size in (3, HOUR, 20 * DAY, YEAR))]


class ClockFaults:
    def __init__(self, rig, random):
        """Make it before the server starts."""
        self._rig, self._random = rig, random
        self._clock = FakeClock(rig.scratch / "clock")
        os.environ.update(self._clock.environment)
        self.all = [self.set_clock, self.set_clock_and_correct_it]
        self._shown = {}
        """For each workspace, what the clock showed while the writers stood still, and the head then."""

    def set_clock(self):
        """It stays wrong through later faults."""
        self._clock.set(self._random.choice([each for each in _OFFSETS if each != self._clock.offset]))

    def set_clock_and_correct_it(self):
        self.set_clock()
        time.sleep(self._random.uniform(0.02, 0.2))
        self._clock.set(0)

    def require_harmless(self):
        """Call after one of these, with all work committed. Returns how many times were refused as ambiguous."""
        rig, head = self._rig, None
        os.utime(rig.path)  # the writers may have done nothing by this clock
        while head != (head := rig.head()):  # a close reaches the daemon late
            now = self._clock.ref()
            commit(rig.path)
        shown = self._shown.setdefault(rig.branch.workspace, [])
        shown.append((now, head))
        done = garbage_collection.on_schedule(rig.direct, rig.branch)
        if done.versions or done.savepoints:
            raise Failure(f"gc thinned what is minutes old: {done}")
        return sum(self._is_refused(ref, version) for ref, version in shown)

    def _is_refused(self, ref, version):
        try:
            meant = [self._rig.fetch("select pgfs.version($1, $2)", self._rig.branch.workspace, ref)[0][0]]
        except PgfsError as error:
            meant = (
                [int(each) for each in re.findall(r"v(\d+)", error.hint)] if "could mean" in error.cause else [error]
            )
        if version not in meant:
            raise Failure(f"at {ref} the head was v{version}, but that time gives {meant}")
        return len(meant) > 1
