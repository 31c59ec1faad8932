"""How long the kernel's requests took, and how they failed. A process has only one mount."""

from collections import Counter

from pgfs.model.measurements import REQUEST_BOUNDS, Histogram

requests: dict[str, Histogram] = {}
errors: Counter[str] = Counter()


def histogram_of(handler: str) -> Histogram:
    return requests.setdefault(handler.replace("_", ""), Histogram.up_to(REQUEST_BOUNDS))
