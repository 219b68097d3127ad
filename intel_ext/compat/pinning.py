"""IPEX's `CPUPool` and `pin`: keeps a thread, and the OpenMP team that it leads, on given cores."""

import ctypes
import os
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import ContextDecorator

import torch

from ..topology import format_ids, one_per_core, read_topology

_TEAM_JOB = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def is_runtime_ext_enabled() -> bool:
    """Always True: unlike IPEX's, this runtime needs no preloaded library."""
    return True


def get_core_list_of_node_id(node_id: int) -> list[int]:
    """One CPU for each physical core of that NUMA node that this thread may use."""
    cpus = one_per_core(read_topology().cpus)
    if not (cores := [cpu.id for cpu in cpus if cpu.node == node_id]):
        raise ValueError(
            f"node_id must be one of the NUMA nodes {format_ids(cpu.node for cpu in cpus)}, "
            f"but got {node_id!r}"
        )
    return cores


class CPUPool:
    """A set of cores: those listed, those of a NUMA node, or else all that may be used."""

    def __init__(self, core_ids: Iterable[int] | None = None, node_id: int | None = None) -> None:
        if core_ids is not None and node_id is not None:
            raise ValueError("CPUPool: give core_ids or node_id, not both")
        if node_id is not None:
            core_ids = get_core_list_of_node_id(node_id)
        elif core_ids is None:
            core_ids = [cpu.id for cpu in one_per_core(read_topology().cpus)]
        self.core_ids = list(dict.fromkeys(core_ids))
        allowed = os.sched_getaffinity(0)
        if not self.core_ids or not allowed.issuperset(self.core_ids):
            raise ValueError(
                f"CPUPool: core_ids must be some of the CPUs {format_ids(allowed)} that this "
                f"thread may use, but got {self.core_ids}"
            )

    def __repr__(self) -> str:
        return f"CPUPool(core_ids={self.core_ids})"


def check_pool(caller: str, pool: object) -> None:
    if not isinstance(pool, CPUPool):
        raise TypeError(f"{caller}: cpu_pool must be a CPUPool, but got {type(pool).__name__}")


def move_team(cpus: Collection[int], threads: int) -> None:
    """Gives the calling thread a team of `threads`, all confined to `cpus`."""
    torch.get_num_threads()  # a thread's first use of torch would reset the count
    os.sched_setaffinity(0, cpus)
    torch.set_num_threads(threads)
    # Workers that exist already keep their masks, and only a parallel region reaches them. GNU's,
    # LLVM's and Intel's OpenMP all have this entry point.
    if parallel := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None):
        parallel(_TEAM_JOB(lambda _: os.sched_setaffinity(0, cpus)), None, threads, 0)


class pin(ContextDecorator):
    """A context manager or decorator: torch computes on the pool's cores, with a thread each."""

    def __init__(self, cpu_pool: CPUPool) -> None:
        check_pool("pin", cpu_pool)
        self.cpu_pool = cpu_pool
        self._before: dict[int, list[tuple[set[int], int]]] = defaultdict(list)  # by thread

    def __enter__(self) -> None:
        before = os.sched_getaffinity(0), torch.get_num_threads()
        move_team(self.cpu_pool.core_ids, len(self.cpu_pool.core_ids))
        self._before[threading.get_ident()].append(before)

    def __exit__(self, *error: object) -> None:
        move_team(*self._before[threading.get_ident()].pop())
