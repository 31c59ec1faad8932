import time

from pgfs.model import clock
from pgfs.store.log.operation_clock import OperationClock


def test_a_pause_while_the_clock_is_read_does_not_change_the_size_of_a_jump(tmp_path, monkeypatch):
    monkeypatch.setenv("PGFS_HOME", str(tmp_path))
    writer, true_now, day = OperationClock(), clock.now, 86400 * clock.MICROSECONDS
    before, pauses = writer.stamp(0).at, [0.3, 0.3]

    def now():
        reading = true_now() + day
        time.sleep(pauses.pop() if pauses else 0)
        return reading

    monkeypatch.setattr(clock, "now", now)
    assert abs(writer.stamp(before).change.jump - day) <= 20_000  # twice the uptime's resolution
