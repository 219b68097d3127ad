"""Shares a machine's cores between the instances of a script."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..topology import Cpu, Topology, format_ids, one_per_core

_LATENCY_CORES = 4  # what ipexrun's flag means


class LaunchError(Exception):
    """The script cannot be started as asked."""


@dataclass(frozen=True)
class Request:
    instances: int | None = None
    cores_each: int | None = None
    latency_mode: bool = False
    throughput_mode: bool = False
    logical_cores: bool = False
    within_nodes: bool = False
    nodes: Sequence[int] | None = None
    cores: Sequence[int] | None = None
    scatters: bool = False


@dataclass(frozen=True)
class Place:
    cpus: tuple[int, ...]
    threads: int  # fewer than the CPUs under a cgroup quota


def _check_listed(flag: str, kind: str, listed: Sequence[int], usable: set[int]) -> None:
    if missing := set(listed) - usable:
        raise LaunchError(
            f"{flag} names {kind} {format_ids(missing)}, "
            f"but this process may use only {kind} {format_ids(usable)}"
        )


def _usable(topology: Topology, request: Request) -> list[Cpu]:
    cpus = list(topology.cpus)
    if request.nodes is not None:
        _check_listed("--nodes-list", "node", request.nodes, {cpu.node for cpu in cpus})
        cpus = [cpu for cpu in cpus if cpu.node in request.nodes]
    if request.cores is not None:
        _check_listed("--cores-list", "CPU", request.cores, {cpu.id for cpu in cpus})
        return [cpu for cpu in cpus if cpu.id in request.cores]
    return cpus if request.logical_cores else one_per_core(cpus)


def _cut(cpus: list[Cpu], size: int) -> list[list[Cpu]]:
    return [cpus[start : start + size] for start in range(0, len(cpus) - size + 1, size)]


def _shares(cpus: list[Cpu], request: Request, budget: int) -> list[list[Cpu]]:
    nodes = [list(group) for _, group in itertools.groupby(cpus, lambda cpu: cpu.node)]
    if request.throughput_mode:
        return nodes[:budget]
    count, size = request.instances, request.cores_each
    if request.latency_mode:
        size = min(_LATENCY_CORES, budget, max(map(len, nodes)))
    elif size is None:
        count = count or 1
        size = max(1, len(cpus) // count)
        while request.within_nodes and size > 1 and sum(len(n) // size for n in nodes) < count:
            size -= 1

    cuts: Any = [_cut(node, size) for node in nodes]
    in_order = itertools.zip_longest(*cuts) if request.scatters else cuts
    local = [share for some in in_order for share in some if share]
    shares = local if request.within_nodes or request.latency_mode else _cut(cpus, size)
    count = count or max(1, min(len(shares), budget // size))
    if len(shares) < count:
        where = " within NUMA nodes" if request.within_nodes else ""
        raise LaunchError(
            f"{count} instance(s) of {size} core(s) do not fit{where}: this process may use "
            f"{len(cpus)} core(s), CPU {format_ids(cpu.id for cpu in cpus)}"
        )
    # Memory on another node is slower, so an instance spans nodes only if it must.
    return (local if len(local) >= count else shares)[:count]


def place(topology: Topology, request: Request) -> list[Place]:
    """One place for each instance. No two have a CPU in common."""
    modes = request.latency_mode + request.throughput_mode
    if modes + bool(request.instances or request.cores_each) > 1:
        raise LaunchError(
            "--latency-mode and --throughput-mode each choose the instances and their cores: "
            "give one of them, or else --ninstances and --ncores-per-instance"
        )
    cpus = _usable(topology, request)
    budget = len(cpus) if topology.quota is None else max(1, int(topology.quota))
    shares = _shares(cpus, request, budget)
    if (needed := len(shares) * (request.cores_each or 1)) > budget:
        raise LaunchError(
            f"that needs {needed} cores, but the cgroup's CPU quota is {topology.quota:g}"
        )
    # Under a quota the mask stays wide, or every container on a host would crowd its first cores.
    return [
        Place(tuple(cpu.id for cpu in share), min(len(share), budget // len(shares)))
        for share in shares
    ]
