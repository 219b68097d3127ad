"""The arithmetic ceiling: how many operations a second this machine does on registers alone."""

import ctypes
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_STEPS = 10_000_000


class Ceiling:
    def __init__(self) -> None:
        source = Path(__file__).with_suffix(".cpp")
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "ceiling.so")
            flags = "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"
            subprocess.run(
                [os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True
            )
            self._multiply = ctypes.CDLL(str(library)).multiply
        self._multiply.restype = ctypes.c_double

    def measure(self, dtype: str, threads: int) -> float:
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            work = [_STEPS] * threads, [dtype == "bfloat16"] * threads
            return sum(pool.map(self._multiply, *work)) / (time.perf_counter() - start)
