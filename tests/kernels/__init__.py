"""scripts/test-kernels. In the guest, this module is a plugin of pytest's."""


def pytest_runtest_logreport(report):
    """An emulated run is long, and one that is cut short would never say why a test failed."""
    if report.failed:
        print(f"\n{report.longreprtext}\n", flush=True)
