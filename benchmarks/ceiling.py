"""The ceilings: operations a second on registers alone, and bytes a second from memory."""

import ctypes
import mmap
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_STEPS = 10_000_000
_BYTES = 1 << 30


class Ceiling:
    def __init__(self) -> None:
        source = Path(__file__).with_suffix(".cpp")
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "ceiling.so")
            flags = "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"
            subprocess.run(
                [os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True
            )
            loaded = ctypes.CDLL(str(library))
        self._multiply, self._read = loaded.multiply, loaded.read_memory
        self._multiply.restype = self._read.restype = ctypes.c_double
        self._read.argtypes = ctypes.c_void_p, ctypes.c_long
        self._memory: mmap.mmap | None = None

    def measure(self, dtype: str, threads: int) -> float:
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            work = [_STEPS] * threads, [dtype == "bfloat16"] * threads
            return sum(pool.map(self._multiply, *work)) / (time.perf_counter() - start)

    def bandwidth(self, threads: int) -> float:
        if self._memory is None:
            self._memory = mmap.mmap(-1, _BYTES, mmap.MAP_PRIVATE)
            self._memory.madvise(mmap.MADV_HUGEPAGE)
            self._memory[:: mmap.PAGESIZE] = bytes(_BYTES // mmap.PAGESIZE)
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        share = _BYTES // threads // mmap.PAGESIZE * mmap.PAGESIZE
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            work = range(first, first + threads * share, share), [share] * threads
            return sum(pool.map(self._read, *work)) / (time.perf_counter() - start)
