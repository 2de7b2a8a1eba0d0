"""What scripts/setup installs, and how."""

import os
import subprocess
import sys

import pytest
from programs import run

from server_process import ROOT

# Runs conda_install.py with nothing to fetch. The thread that delivers rattler's result is held up
# just after it wakes the main thread, as the scheduler of a busy machine may hold it up.
LATE_THREAD = """
import asyncio.selector_events, runpy, sys, time, rattler

delay, solve = float(sys.argv.pop()), rattler.solve
loop = asyncio.selector_events.BaseSelectorEventLoop
wake = loop._write_to_self
loop._write_to_self = lambda self: (wake(self), time.sleep(delay))
rattler.solve = lambda channels, packages, **options: solve([], packages, **options)
runpy.run_path("scripts/conda_install.py", run_name="__main__")
"""


@pytest.mark.parametrize("delay", [0.002, 0.005, 0.01, 0.02, 0.04])
def test_a_conda_install_ends_cleanly_however_late_its_thread_is(tmp_path, delay):
    run(sys.executable, "-c", LATE_THREAD, tmp_path, delay)
    assert (tmp_path / "conda-meta").is_dir()


def test_a_conda_install_that_fails_says_so(tmp_path):
    command = [sys.executable, "-c", LATE_THREAD, tmp_path, "no-such-package", "0"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 1
    assert "no-such-package" in done.stderr


def test_no_package_with_a_service_is_installed(tmp_path):
    """With a dpkg-query that records what set-up wants, and says that all of it is installed."""
    stub = tmp_path / "dpkg-query"
    stub.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/wanted\necho ii\n')
    stub.chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    run("scripts/setup", "e2e", "deploy", env=os.environ | {"PATH": path})
    wanted = set((tmp_path / "wanted").read_text().split())
    assert "patchelf" in wanted
    assert not wanted & {"haproxy", "prometheus"}
    assert "HAProxy" in run(ROOT / ".tools/bin/haproxy", "-v")
