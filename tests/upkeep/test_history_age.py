"""How much of what the clock says counts, for machines that are switched off."""

import pytest

from pgfs.model.retention import DAY
from pgfs.upkeep.gc.ages import Ledger

HOUR = 3600


@pytest.mark.parametrize(("days_apart", "hours_on", "most_lag"), [(1, 8, 1), (1, 1, 1), (7, 8, 42)])
def test_a_machine_that_is_often_off_does_not_fall_ever_further_behind(days_apart, hours_on, most_lag):
    ledger = Ledger()
    for boot in range(300):
        for uptime in (60, hours_on * HOUR):
            ledger = ledger.advanced(boot * days_apart * DAY + uptime, f"boot-{boot}", uptime)
        assert ledger.gained(7 * DAY) <= most_lag * DAY
    assert ledger.elapsed >= 299 * DAY


def test_reboots_with_a_clock_that_is_far_ahead_let_no_time_pass():
    ledger = Ledger().advanced(0, "first", 60)
    for boot in range(20):
        ledger = ledger.advanced(365 * DAY, f"boot-{boot}", 30).advanced(boot * 100 + 60, f"boot-{boot}", 90)
    assert ledger.elapsed == 20 * 60


def test_machines_that_run_side_by_side_count_their_time_once():
    ledger = Ledger()
    for hour in range(100):
        ledger = ledger.advanced(hour * HOUR, f"machine-{hour % 3}", (hour + hour % 3 * 50) * HOUR)
    assert (ledger.elapsed, ledger.gained(7 * DAY)) == (99 * HOUR, 0)
