"""Running Python in a new process."""

import os
import subprocess
import sys


def run(*arguments, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | environment,
        check=False,
    )


def python(script, **environment):
    """What the script prints. It must succeed."""
    result = run("-c", script, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


MEASURE = """
import ctypes, gc, os, torch, intel_ext
from torch import nn
torch.set_grad_enabled(False)
def megabytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
"""
