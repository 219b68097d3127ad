"""Run a script, which may be written for IPEX, on chosen cores."""

import argparse
import ctypes.util
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

from ..quantization.configs import UNCALIBRATED
from ..topology import format_ids, parse_ids, read_topology
from .arguments import DTYPES, positive
from .logs import say
from .placement import LaunchError, Place, Request, place
from .supervisor import Job, supervise

_STARTUP = Path(__file__).parent / "startup"
_ALLOCATORS = {"tcmalloc": ("tcmalloc", "tcmalloc_minimal"), "jemalloc": ("jemalloc",)}
# ipexrun's earlier spellings of --memory-allocator.
_ALLOCATOR_FLAGS = {
    "enable-tcmalloc": "tcmalloc",
    "enable-jemalloc": "jemalloc",
    "use-default-allocator": "default",
}
# These flags of ipexrun turn off something that we never use, or turn on what is always on.
_ALWAYS_SO = (
    *("disable-iomp", "disable-numactl", "disable-taskset", "disable-ipex-graph-mode"),
    *("use-e-cores", "auto-ipex-verbose"),
)
# These choose among things that we do not have. Each has whether it takes a value, and the notice.
_MEANINGLESS = {
    "omp-runtime": (True, "the script runs on torch's own OpenMP"),
    "multi-task-manager": (True, "the launcher pins each instance itself"),
    "benchmark": (False, "jemalloc keeps its own settings"),
    "ccl-worker-count": (True, "no cores are set aside for oneCCL"),
    "logical-cores-for-ccl": (False, "no cores are set aside for oneCCL"),
    "hostfile": (True, "there is no MPI, so run this on each machine, with its --node-rank"),
    "extra-mpi-params": (True, "torchrun starts the ranks, without MPI"),
    "convert-fp64-to-fp32": (False, "a CPU computes in float64 itself"),
}
_FOR_TORCHRUN = ("nnodes", "node_rank", "master_addr", "master_port")


def _ids(text: str) -> list[int]:
    try:
        return parse_ids(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _instances(text: str) -> list[int] | None:
    return None if text == "-1" else _ids(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, help: str, *others: str, **settings: Any) -> None:
        """The help shows `name` alone. Each spelling may have underscores too."""
        settings = settings or {"action": "store_true"}
        settings["dest"] = parser.add_argument(f"--{name}", help=help, **settings).dest
        spellings = [*others, *(n.replace("-", "_") for n in (name, *others) if "-" in n)]
        for spelling in spellings:
            parser.add_argument(f"--{spelling}", help=argparse.SUPPRESS, **settings)

    parser.allow_abbrev = False
    parser.usage = "%(prog)s [FLAGS] SCRIPT [ARGS ...]"
    count: dict[str, Any] = {"type": positive, "metavar": "N"}
    ids: dict[str, Any] = {"type": _ids, "metavar": "LIST"}
    folder: dict[str, Any] = {"type": Path, "metavar": "DIR"}
    flag("ninstances", "copies of the script to run", **count)
    flag("ncores-per-instance", "cores for each", "ncore-per-instance", **count)
    flag("latency-mode", "an instance for each 4 cores")
    flag("throughput-mode", "an instance for each NUMA node")
    flag("instance-idx", "run only these instances, from 0", type=_instances, metavar="LIST")
    flag("nodes-list", "the NUMA nodes to use, such as 0,2-3", "node-id", **ids)
    flag("cores-list", "the CPUs to use, such as 0-7,16", "core-list", **ids)
    flag("use-logical-cores", "use every hardware thread of a core", "use-logical-core")
    flag("skip-cross-node-cores", "keep each instance within one NUMA node", "bind-numa-node")
    strategies = ("close", "scatter", "default")
    flag("strategy", "scatter spreads the instances over the NUMA nodes", choices=strategies)
    allocators = ("auto", "default", *_ALLOCATORS)
    flag("memory-allocator", "the malloc to preload", choices=allocators, default="default")
    for name, choice in _ALLOCATOR_FLAGS.items():
        flag(name, argparse.SUPPRESS, action="store_const", const=choice, dest="memory_allocator")
    flag("log-dir", "also write each instance's output to a file here", "log-path", **folder)
    flag("log-file-prefix", "how those files' names begin", default="run", metavar="TEXT")
    flag("auto-ipex", "optimize each model when it is first called")
    flag("dtype", "what --auto-ipex computes in", choices=DTYPES)
    flag("quantize", "what --auto-ipex rounds models in eval mode to", choices=UNCALIBRATED)
    leaves = "a class of model that --auto-ipex leaves alone; * matches anything"
    flag("skip-model", leaves, action="append", default=[], metavar="CLASS")
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT names a module")
    flag("no-python", "SCRIPT is a program to run as it is")
    flag("distributed", "a rank for each NUMA node; hands over to torchrun")
    flag("nnodes", "machines; hands over to torchrun", **count)
    flag("nprocs-per-node", "ranks on each; hands over to torchrun", "nproc-per-node", **count)
    flag("node-rank", "this machine's number, for torchrun", type=int, metavar="I")
    flag("master-addr", "the address of machine 0, for torchrun", metavar="HOST")
    flag("master-port", "its port, for torchrun", **count)
    for name in _ALWAYS_SO:
        flag(name, argparse.SUPPRESS)
    for name, (takes_value, _) in _MEANINGLESS.items():
        flag(name, argparse.SUPPRESS, action="store" if takes_value else "store_true")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Argparse never sees the script's arguments: it would drop a `--`, or claim a flag."""
    if words[:1] == ["cpu"] and not os.path.isfile("cpu"):  # ipexrun's choice of device
        words = words[1:]
    end = 0
    while end < len(words) and words[end].startswith("-") and words[end] != "--":
        action = parser._option_string_actions.get(words[end])
        end += 2 if action and action.nargs != 0 else 1
    options = parser.parse_args(words[:end])
    options.command = words[end + (words[end : end + 1] == ["--"]) :]
    if not options.command:
        parser.error("name the script to run")
    return options


def _find_allocator(name: str) -> str | None:
    for library in _ALLOCATORS[name]:
        for prefix in filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX"))):
            if found := sorted(Path(prefix, "lib").glob(f"lib{library}.so*")):
                return str(found[0])
        if installed := ctypes.util.find_library(library):
            return installed
    return None


def _allocator(choice: str) -> str | None:
    if choice == "default":
        return None
    if choice == "auto":
        return next(filter(None, map(_find_allocator, _ALLOCATORS)), None)
    if library := _find_allocator(choice):
        return library
    raise LaunchError(
        f"--memory-allocator {choice}: lib{choice}.so is neither in this Python environment "
        "nor among the system's libraries"
    )


def _environment(options: argparse.Namespace, ranks: list[Place]) -> dict[str, str]:
    environment = dict(os.environ)
    first = {"PYTHONPATH": str(_STARTUP), "LD_PRELOAD": _allocator(options.memory_allocator)}
    for name, entry in first.items():
        if entry:
            environment[name] = os.pathsep.join(filter(None, (entry, environment.get(name))))
    if options.log_dir:
        environment["INTEL_EXT_LOGGED"] = "1"  # for startup/sitecustomize.py
    if ranks:
        environment.pop("LOCAL_RANK", None)
    dtype = str(DTYPES[options.dtype or "float32"]).removeprefix("torch.")
    automatic = {"dtype": dtype, "config": options.quantize, "skipped": options.skip_model}
    # For startup/sitecustomize.py.
    environment["INTEL_EXT_RUN"] = json.dumps(
        {
            "automatic": automatic if options.auto_ipex else None,
            "ranks": [(rank.cpus, rank.threads) for rank in ranks],
        }
    )
    return environment


def _check(options: argparse.Namespace, distributed: bool) -> None:
    for name in ("dtype", "quantize", "skip-model"):
        if vars(options)[name.replace("-", "_")] and not options.auto_ipex:
            raise LaunchError(f"--{name} needs --auto-ipex; a script that calls us picks its own")
    if options.no_python and (options.module or distributed):
        raise LaunchError("--no-python goes with neither --module nor torchrun's flags")
    if not (options.module or options.no_python or os.path.exists(options.command[0])):
        raise LaunchError(f"there is no script '{options.command[0]}'")
    if distributed and (options.ninstances or options.instance_idx is not None):
        raise LaunchError(
            "with torchrun's flags, give --nprocs-per-node rather than --ninstances or "
            "--instance-idx"
        )
    machines = options.nnodes or 1
    if machines > 1 and (options.node_rank is None or not options.master_addr):
        raise LaunchError("several machines need --master-addr, and a --node-rank on each")
    if not 0 <= (options.node_rank or 0) < machines:
        raise LaunchError(f"--node-rank must be from 0 to {machines - 1}")


def _unbind() -> None:
    """Under OMP_PROC_BIND, importing torch has confined us to the first of OpenMP's places."""
    openmp = ctypes.CDLL(torch._C.__file__)
    cpus: set[int] = set()
    for index in range(getattr(openmp, "omp_get_num_places", int)()):
        ids = (ctypes.c_int * openmp.omp_get_place_num_procs(index))()
        openmp.omp_get_place_proc_ids(index, ids)
        cpus.update(ids)
    if cpus:
        os.sched_setaffinity(0, cpus)


def _places(options: argparse.Namespace, distributed: bool) -> list[Place]:
    instances = options.ninstances or options.nprocs_per_node
    chosen = instances or options.ncores_per_instance or options.latency_mode
    request = Request(
        instances=instances,
        cores_each=options.ncores_per_instance,
        latency_mode=options.latency_mode,
        throughput_mode=options.throughput_mode or (distributed and not chosen),
        logical_cores=options.use_logical_cores,
        within_nodes=options.skip_cross_node_cores,
        scatters=options.strategy == "scatter",
        nodes=options.nodes_list,
        cores=options.cores_list,
    )
    if os.environ.keys() & {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}:
        _unbind()
    return place(read_topology(), request)


def _torchrun(options: argparse.Namespace, ranks: int) -> list[str]:
    given = {name: vars(options)[name] for name in _FOR_TORCHRUN}
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    if options.master_addr is None and options.master_port is None:
        flags += ["--standalone", "--local-addr=127.0.0.1"]  # on any free port
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *flags]


def jobs(options: argparse.Namespace) -> list[Job]:
    """The processes to start."""
    names = (*_FOR_TORCHRUN, "nprocs_per_node")
    distributed = options.distributed or any(vars(options)[name] is not None for name in names)
    _check(options, distributed)
    places = _places(options, distributed)
    environment = _environment(options, places if distributed else [])
    python = [] if options.no_python else [sys.executable]
    command = [*python, *["-m"] * options.module, *options.command]
    if distributed:
        # After `--`, torchrun reads none of the script's arguments as its own.
        command = [*_torchrun(options, len(places)), "--no-python", "--", *command]
        places = [Place(tuple(cpu for rank in places for cpu in rank.cpus), places[0].threads)]
    if max(options.instance_idx or [0]) >= len(places):
        raise LaunchError(f"--instance-idx must be from 0 to {len(places) - 1}")

    stem = f"{options.log_file_prefix}_{time.strftime('%Y%m%d%H%M%S')}"
    result = []
    for index, own in enumerate(places):
        if options.instance_idx is None or index in options.instance_idx:
            variables = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(own.threads))
            variables["INTEL_EXT_INSTANCE"] = str(index)
            name = f"{stem}_instance_{index}_cores_{min(own.cpus)}-{max(own.cpus)}.log"
            log = options.log_dir and options.log_dir / name
            result.append(Job(command, environment | variables, own.cpus, log))
    return result


def run(options: argparse.Namespace) -> int:
    planned = jobs(options)
    if options.log_dir:
        try:
            options.log_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LaunchError(f"--log-dir '{options.log_dir}': {error.strerror}") from None
    for name, (_, notice) in _MEANINGLESS.items():
        if vars(options)[name.replace("-", "_")]:
            say(f"--{name} is ignored: {notice}")
    for job in planned:
        index, threads = job.environment["INTEL_EXT_INSTANCE"], job.environment["OMP_NUM_THREADS"]
        say(f"instance {index}, {threads} thread(s) on CPU {format_ids(job.cpus)}")
    return supervise(planned)
