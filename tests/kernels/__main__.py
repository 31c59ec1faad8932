"""Runs tests under several of Debian's kernels, one after the other. Other arguments go to pytest.

Unless one starts with tests/, it runs the main job, the live-rollback races, the POSIX tests, and those of inotify,
of open files and of takeovers. It exits with 0 only if they passed under every kernel.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.kernels import archive, guest

KERNELS = "6.1,6.12,6.18,7.0,newest"
TESTS = [
    "test_main_job.py",
    "test_live_rollback.py",
    "test_watchers.py",
    "test_open_files.py::test_a_forced_rollback_under_inserts_leaves_a_sound_database",
    "test_open_files.py::test_a_running_program_survives_what_another_mount_writes_over_it",
    "test_open_files.py::test_a_log_blocks_nothing_and_goes_on_in_the_restored_file",
    "faults/test_takeover.py::test_a_request_is_applied_once_wherever_its_daemon_dies",
    "faults/test_takeover.py::test_directories_files_locks_and_mappings_stay_valid",
    "faults/test_takeover.py::test_a_rollback_that_its_daemon_did_not_finish_is_seen_whole",
    "faults/test_takeover.py::test_on_a_kernel_that_cannot_resend_only_the_call_in_flight_fails",
    "posix",
]
PLUGINS = ["-ptests.kernels", "-pno:xdist", "-pno:hypothesispytest", "-pno:anyio"]


def main():
    parser = argparse.ArgumentParser("scripts/test-kernels", description=__doc__, allow_abbrev=False)
    parser.add_argument("--kernels", default=KERNELS, help="versions such as 6.1 or 7.0.13 (default: %(default)s)")
    parser.add_argument("--minutes", type=float, default=120, help="the limit for each kernel (default: %(default)s)")
    options, arguments = parser.parse_known_args()
    if not any(argument.startswith("tests/") for argument in arguments):
        arguments += [f"tests/end_to_end/{name}" for name in TESTS]
    command = [sys.executable, "-m", "pytest", *PLUGINS, *arguments]
    # This finds a wrong argument at once, and compiles the tests here, where that is fast.
    listing = subprocess.run([*command, "--collect-only", "--quiet"], capture_output=True, text=True)
    if listing.returncode:
        print(listing.stdout, listing.stderr, sep="", end="", file=sys.stderr)
        return listing.returncode
    script = shlex.join(command)

    results, kvm = [], None
    with tempfile.NamedTemporaryFile(prefix="pgfs-guest-") as image:
        guest.pack(image.name)
        for version in options.kernels.split(","):
            try:
                kernel = archive.fetch(version)
            except archive.Unavailable as error:
                results.append((version, False, str(error)))
                continue
            kvm = guest.has_kvm(kernel) if kvm is None else kvm
            print(f"pgfs: Linux {kernel.name}, {'with KVM' if kvm else 'emulated'}", flush=True)
            started = time.monotonic()
            printed, status = guest.run(kernel, Path(image.name), script, kvm, options.minutes * 60)
            minutes = (time.monotonic() - started) / 60
            results.append((kernel.name, status == 0, f"{outcome(printed, status)} ({minutes:.0f} min)"))
    print()
    for name, has_passed, detail in results:
        print(f"{name:24}{'ok' if has_passed else 'FAILED':8}{detail}")
    return 0 if all(has_passed for _, has_passed, _ in results) else 1


def outcome(printed, status):
    if status is None:
        return "the guest crashed, or ran out of time"
    counts = re.findall(r"^[= ]*(.+) in \d+\.\d+s\b", printed, re.MULTILINE)
    return counts[-1] if counts else f"pytest exited with {status}"


if __name__ == "__main__":
    sys.exit(main())
