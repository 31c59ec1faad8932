"""The mounts' measurements in Prometheus's text format. docs/operating/monitoring.md lists them."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from pgfs.api.monitoring import mount_health
from pgfs.daemon.registry import Record
from pgfs.model.measurements import Histogram, Measurements
from pgfs.store.content import cache_files

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_FAMILIES = {
    "up": ("gauge", "1 if the mount's daemon answers, 0 if it is dead or stuck."),
    "queue_operations": ("gauge", "Operations that are acknowledged and not yet committed."),
    "queue_bytes": ("gauge", "Size of the queued operations in the spool."),
    "queue_age_seconds": ("gauge", "How long the oldest queued operation has waited."),
    "failing": ("gauge", "1 while the mount cannot reach its database, commit to it or use its branch."),
    "lease_held": ("gauge", "1 while the mount holds its branch's lease."),
    "lease_wait_seconds": ("gauge", "How long requests have now been waiting for the lease."),
    "staleness_seconds": ("gauge", "Time since the mount last knew that it had all that others had committed."),
    "rescues": ("counter", "Times that the mount rejoined after its queue went to a rescue branch."),
    "commit_lag_seconds": ("histogram", "From each operation's acknowledgement to its commit."),
    "committed_operations": ("counter", "Operations that were committed."),
    "committed_bytes": ("counter", "Size that the committed operations had in the spool."),
    "request_duration_seconds": ("histogram", "How long the daemon took over each request of the kernel."),
    "request_errors": ("counter", "Requests that failed."),
    "cache_hits": ("counter", "Requests that memory could answer, and chunks that the disk cache had."),
    "cache_misses": ("counter", "Requests that waited for a load, and chunks that the disk cache lacked."),
    "disk_cache_hit_bytes": ("counter", "Content that came from the disk cache."),
    "disk_cache_fetched_bytes": ("counter", "Content that came from the server instead."),
    "disk_cache_failures": ("counter", "Times that the disk cache was damaged, or could not be read or written."),
    "disk_cache_size_bytes": ("gauge", "The most that the disk cache of all mounts takes up now."),
    "resident_memory_bytes": ("gauge", "Resident memory of the daemon and its child processes."),
}
_ALWAYS_COUNTED = ("EIO", "ENOSPC", "EDQUOT")  # increase() misses the first error unless the series starts at 0

_Sample = tuple[str, dict[str, str], float | Histogram]


def exposition(workspace: str | None, seconds: float) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Mounts(mount_health.measurements(workspace, seconds)))
    return generate_latest(registry)


class _Mounts(Collector):
    def __init__(self, mounts: list[tuple[Record, Measurements | None]]) -> None:
        self._mounts = mounts

    def collect(self) -> Iterable[Metric]:
        families = {name: Metric(f"pgfs_{name}", text, kind) for name, (kind, text) in _FAMILIES.items()}
        for record, measured in self._mounts:
            place = {"workspace": record.branch.workspace, "branch": record.branch.name, "mount": record.spelled_path}
            _add(families["up"], place, measured is not None)
            for name, labels, value in _samples(measured) if measured else ():
                _add(families[name], place | labels, value)
        _add(families["disk_cache_size_bytes"], {}, cache_files.used_bytes() or 0)
        return [family for family in families.values() if family.samples]


def _samples(measured: Measurements) -> Iterator[_Sample]:
    backlog = measured.backlog
    yield "queue_operations", {}, backlog.operations
    yield "queue_bytes", {}, backlog.bytes
    yield "queue_age_seconds", {}, backlog.seconds
    yield "failing", {}, bool(backlog.problem)
    if share := measured.share:
        yield "lease_held", {}, share.holds_lease
        yield "lease_wait_seconds", {}, share.waiting_seconds
        yield "staleness_seconds", {}, share.stale_seconds
        yield "rescues", {}, share.rescues
    yield "commit_lag_seconds", {}, measured.commit_lag
    yield "committed_operations", {}, sum(measured.commit_lag.counts)
    yield "committed_bytes", {}, measured.committed_bytes
    yield "resident_memory_bytes", {}, measured.resident_bytes
    for operation, histogram in measured.requests.items():
        if any(histogram.counts):
            yield "request_duration_seconds", {"operation": operation}, histogram
    for errno, count in (dict.fromkeys(_ALWAYS_COUNTED, 0) | measured.errors).items():
        yield "request_errors", {"errno": errno}, count
    for cache, counts in (("memory", measured.memory_cache), ("disk", measured.disk_cache)):
        if counts:
            yield "cache_hits", {"cache": cache}, counts.hits
            yield "cache_misses", {"cache": cache}, counts.misses
    if disk := measured.disk_cache:
        yield "disk_cache_hit_bytes", {}, disk.hit_bytes
        yield "disk_cache_fetched_bytes", {}, disk.fetched_bytes
        yield "disk_cache_failures", {}, disk.failures


def _add(family: Metric, labels: dict[str, str], value: float | Histogram) -> None:
    if isinstance(value, Histogram):
        for bound, count in zip([*map(str, value.bounds), "+Inf"], accumulate(value.counts), strict=True):
            family.add_sample(f"{family.name}_bucket", labels | {"le": bound}, count)
        family.add_sample(f"{family.name}_count", labels, sum(value.counts))
        family.add_sample(f"{family.name}_sum", labels, value.seconds)
    else:
        family.add_sample(family.name + "_total" * (family.type == "counter"), labels, float(value))
