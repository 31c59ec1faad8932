"""Settings of glibc's allocator."""

KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
"""For processes that move bulk data. By default glibc gives each large buffer back, and faults the next one in."""
