"""IPEX's `MultiStreamModule`: splits a batch between tasks that share one model."""

import copy
import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..topology import read_topology
from .batches import UNSAID, InDoubt, Joining, Place, batch_sizes, split
from .pinning import CPUPool, check_pool
from .tasks import Task, wait_for_all


class MultiStreamModuleHint:
    """The batch axis of each argument or result, nested as they are. None means it has none."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs


def _uses_batch_statistics(module: Any) -> bool:
    scripted_as = module.original_name if isinstance(module, torch.jit.ScriptModule) else ""
    is_norm = isinstance(module, _BatchNorm) or scripted_as.startswith("BatchNorm")
    return is_norm and (
        getattr(module, "training", False) or getattr(module, "running_mean", None) is None
    )


def _shares(batch: int, streams: int, unequal: bool) -> list[int]:
    streams = max(1, min(streams, batch))
    shares = [batch // streams + (index < batch % streams) for index in range(streams)]
    if unequal and streams > 1 and batch % streams == 0:
        shares[0] += 1
        shares[-1] -= 1
    return shares if shares[-1] or streams == 1 else shares[:-1]


class MultiStreamModule(nn.Module):
    """Runs `model` on a share of the batch in each stream, which has a share of the pool's cores.

    The default pool is the first NUMA node that this thread may use. Without hints, every tensor
    is split and joined along its first axis. A call that cannot safely be split runs whole.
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

    @functools.cached_property
    def _whole(self) -> Task:
        """It has the cores of all the streams."""
        if len(self._tasks) == 1:
            return self._tasks[0]
        pool = copy.copy(self._tasks[0].cpu_pool)
        pool.core_ids = [core for task in self._tasks for core in task.cpu_pool.core_ids]
        return Task(self.model, pool)

    @functools.cached_property
    def _per_sample(self) -> dict[Any, set[Place]]:
        """What `Joining` has learned, for each kind of call."""
        return {}

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch._C._is_tracing():
            raise RuntimeError("MultiStreamModule cannot be traced: trace the model, then wrap it")
        inputs = dict(enumerate(args)) | kwargs
        hint = dict(enumerate(self._split.args)) | self._split.kwargs if self._split else 0
        sizes = set(batch_sizes(inputs, hint))
        if len(sizes) != 1:
            raise ValueError(
                "MultiStreamModule: expected inputs of one batch size to split, but got sizes "
                f"{sorted(sizes)}; input_split_hint says which inputs to split"
            )
        # Such switches as `output_hidden_states` change the form of the result.
        switches = (value if isinstance(value, bool) else type(value) for value in inputs.values())
        kind = getattr(self.model, "training", None), *zip(inputs, switches, strict=True)
        is_new = self.concat_output and kind not in self._per_sample
        shares = _shares(sizes.pop(), len(self._tasks), unequal=is_new)

        parts = [list(inputs.values())]
        if len(shares) > 1 and not self._mixes_samples():
            with suppress(InDoubt):
                parts = split(inputs, hint, shares)
        pending = []
        for task, own in zip(self._tasks if parts[1:] else [self._whole], parts, strict=False):
            task.module = self.model
            named = dict(zip(kwargs, own[len(args) :], strict=True))
            pending.append(task(*own[: len(args)], **named))
        outputs = wait_for_all(pending)
        if not self.concat_output:
            return outputs
        if len(outputs) == 1:
            return outputs[0]
        joining = Joining(shares, set(self._per_sample.get(kind, ())))
        result = joining.join(outputs, self._result_hint())
        self._per_sample[kind] = joining.per_sample
        return result

    def _mixes_samples(self) -> bool:
        """Whether a row of the input is known to affect the others' results."""
        if not isinstance(self.model, nn.Module):
            return False
        modules = list(self.model.modules())
        # By default, torch's recurrent and attention layers take time as their first axis.
        if self._split is None and not all(vars(m).get("batch_first", True) for m in modules):
            return True
        return any(map(_uses_batch_statistics, modules))

    def _result_hint(self) -> Any:
        if self._join is None:
            return UNSAID
        given = self._join.args
        return given[0] if len(given) == 1 else given or self._join.kwargs
