"""The CPUs that this process may use: their cores, sockets and NUMA nodes, and the cgroup quota."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from . import _C


@dataclass(frozen=True)
class Cpu:
    id: int
    core: int  # the lowest id among the hardware threads of its core
    socket: int
    node: int


@dataclass(frozen=True)
class Topology:
    cpus: tuple[Cpu, ...]  # in order of socket, node and core, so that neighbours share the most
    quota: float | None  # CPU seconds a second


def one_per_core(cpus: Iterable[Cpu]) -> list[Cpu]:
    firsts: dict[int, Cpu] = {}
    for cpu in cpus:
        firsts.setdefault(cpu.core, cpu)
    return list(firsts.values())


def parse_ids(text: str) -> list[int]:
    """Reads Linux's list format, such as "0-3,8"."""
    ids: list[int] = []
    for part in text.split(","):
        ends = [end.strip() for end in part.split("-")]
        if len(ends) > 2 or not all(map(str.isdecimal, ends)) or int(ends[0]) > int(ends[-1]):
            raise ValueError(f"expected a list such as 0-3,8 but got '{text}'")
        if int(ends[-1]) >= 1 << 16:
            raise ValueError(f"no machine has a CPU or node {ends[-1]}")
        ids += range(int(ends[0]), int(ends[-1]) + 1)
    return list(dict.fromkeys(ids))


def format_ids(ids: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for value in sorted(set(ids)):
        if runs and runs[-1][1] == value - 1:
            runs[-1][1] = value
        else:
            runs.append([value, value])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _text(path: Path) -> str:
    """Empty for a file that is missing: sandboxes hide any part of /sys and /proc."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def read_topology(root: Path = Path("/"), allowed: Iterable[int] | None = None) -> Topology:
    """`allowed` defaults to the calling thread's affinity mask, which reflects its cpuset too."""
    system = root / "sys/devices/system"
    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        if (listed := _text(folder / "cpulist"))
        for cpu in parse_ids(listed)
    }
    cpus = []
    for cpu in os.sched_getaffinity(0) if allowed is None else allowed:
        folder = system / f"cpu/cpu{cpu}/topology"
        siblings = parse_ids(_text(folder / "thread_siblings_list") or str(cpu))
        socket = int(_text(folder / "physical_package_id") or 0)
        cpus.append(Cpu(cpu, min(siblings), socket, nodes.get(cpu, 0)))
    cpus.sort(key=lambda cpu: (cpu.socket, cpu.node, cpu.core, cpu.id))
    return Topology(tuple(cpus), _C.cpu_quota(str(root)))
