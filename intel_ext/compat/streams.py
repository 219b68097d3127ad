"""IPEX's `MultiStreamModule`: splits a batch between tasks that share one model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..topology import read_topology
from .pinning import CPUPool, check_pool
from .tasks import Task


class MultiStreamModuleHint:
    """The batch axis of each argument or result, nested as they are. None means it has none."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs


def _axes(value: Any, hint: Any) -> Iterator[int | None]:
    """One for each leaf of `value`. An axis given for a container applies to all that it holds."""
    if hint is None or isinstance(hint, int):
        for leaf in tree_flatten(value)[0]:
            yield hint if isinstance(leaf, torch.Tensor) and leaf.dim() else None
    elif isinstance(hint, Mapping) and isinstance(value, Mapping):
        for key, item in value.items():
            yield from _axes(item, hint.get(key))
    elif isinstance(hint, tuple | list) and isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _axes(item, hint[index] if index < len(hint) else None)
    else:
        raise ValueError(
            f"MultiStreamModule: the hint {hint!r} does not fit a {type(value).__name__}"
        )


class MultiStreamModule(nn.Module):
    """Runs `model` on a share of the batch in each stream, which has a share of the pool's cores.

    The default pool is the first NUMA node that this thread may use. Without hints, every tensor
    is split and joined along its first axis.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        num_streams: int | str = "AUTO",
        cpu_pool: CPUPool | None = None,
        concat_output: bool = True,
        input_split_hint: MultiStreamModuleHint | None = None,
        output_concat_hint: MultiStreamModuleHint | None = None,
    ) -> None:
        super().__init__()
        if cpu_pool is None:
            cpu_pool = CPUPool(node_id=min(cpu.node for cpu in read_topology().cpus))
        check_pool("MultiStreamModule", cpu_pool)
        cores = cpu_pool.core_ids
        streams = len(cores) if num_streams == "AUTO" else num_streams
        if not isinstance(streams, int) or streams < 1:
            raise ValueError(
                "MultiStreamModule: num_streams must be 'AUTO' or a whole number above 0, "
                f"but got {num_streams!r}"
            )
        for hint in (input_split_hint, output_concat_hint):
            if not isinstance(hint, MultiStreamModuleHint | None):
                raise TypeError(
                    f"MultiStreamModule: a hint must be a MultiStreamModuleHint, but got {hint!r}"
                )
        self.model = model
        self.concat_output = concat_output
        self._split = input_split_hint
        self._join = output_concat_hint
        shares = torch.tensor(cores, device="cpu").tensor_split(min(streams, len(cores)))
        self._tasks = [Task(model, CPUPool(share.tolist())) for share in shares]

    def get_stream_number(self) -> int:
        """As many as were asked for, but at most one for each core."""
        return len(self._tasks)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch._C._is_tracing():
            raise RuntimeError("MultiStreamModule cannot be traced: trace the model, then wrap it")
        leaves, structure = tree_flatten((args, kwargs))
        hint = 0 if self._split is None else (self._split.args, self._split.kwargs)
        inputs = list(zip(leaves, _axes((args, kwargs), hint), strict=True))
        sizes = {leaf.size(axis) for leaf, axis in inputs if axis is not None}
        if len(sizes) != 1:
            raise ValueError(
                "MultiStreamModule: expected inputs of one batch size to split, but got sizes "
                f"{sorted(sizes)}; input_split_hint says which inputs to split"
            )
        streams = max(1, min(len(self._tasks), *sizes))
        parts = [
            [leaf] * streams if axis is None else leaf.tensor_split(streams, axis)
            for leaf, axis in inputs
        ]
        pending = []
        for index, task in enumerate(self._tasks[:streams]):
            own_args, own_kwargs = tree_unflatten([part[index] for part in parts], structure)
            pending.append(task(*own_args, **own_kwargs))
        outputs = [call.get() for call in pending]
        return self._joined(outputs) if self.concat_output else outputs

    def _joined(self, outputs: list[Any]) -> Any:
        hint: Any = 0
        if self._join is not None:
            given = self._join.args
            hint = given[0] if len(given) == 1 else given or self._join.kwargs
        joined = []
        columns = zip(*(tree_flatten(output)[0] for output in outputs), strict=True)
        for parts, axis in zip(columns, _axes(outputs[0], hint), strict=True):
            if axis is None and self._join is None and isinstance(parts[0], torch.Tensor):
                raise ValueError(
                    "MultiStreamModule: a result has no axis to join along; "
                    "concat_output=False gives each stream's own"
                )
            joined.append(parts[0] if axis is None else torch.cat(parts, axis))
        return tree_unflatten(joined, tree_flatten(outputs[0])[1])
