"""The peak memory of a fresh process."""

import subprocess
import sys

import pytest

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")


def measure_peak_rss(code, env):
    """Return the peak RSS of `code`. `getrusage` would start from the size of the parent."""
    command = [sys.executable, "-c", f"{code}\nprint(open('/proc/self/status').read())"]
    status = subprocess.check_output(command, env=env, text=True)
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
