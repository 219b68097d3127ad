"""What each block was made into: its groups, and the layers that are in none."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _C
from ..capture import program, runner
from ..capture.plan import Plan
from ..fusion import Group
from ..inspection.report import FusedGroup, Left, Report
from ..nn.fused import _ACTIVATIONS, FusedConv, FusedLayer, FusedLinear
from ..nn.quantized import QuantizedEmbedding, QuantizedLayer, QuantizedStack
from ..optimize import torchscript

_LAYERS: tuple[type, ...] = (*FusedConv._LAYERS, *FusedLinear._LAYERS, QuantizedLayer)
_TAILS: tuple[type, ...] = (
    nn.modules.batchnorm._BatchNorm,
    *(t for t in _ACTIVATIONS if issubclass(t, nn.Module)),
)
_OVERRIDDEN = (
    nn.LayerNorm,
    nn.RMSNorm,
    nn.MaxPool2d,
    nn.AdaptiveAvgPool2d,
    nn.MultiheadAttention,
    nn.LSTM,
    nn.GRU,
    nn.LSTMCell,
    nn.GRUCell,
    nn.AvgPool2d,
    nn.GroupNorm,
    nn.Softmax,
)
_DO_NOTHING_IN_EVAL = (nn.Identity, nn.modules.dropout._DropoutNd)


def _uses_batch(module: nn.Module) -> bool:
    is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return is_norm and (module.training or module.running_mean is None)


class Survey:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.names = {id(module): name for name, module in model.named_modules()}
        self.plans: dict[int, Plan] = {}
        self.refusals: dict[int, str] = {}  # by module
        self.seconds: dict[int, float] = defaultdict(float)  # by group, as are the next three
        self.routes: dict[int, str] = {}
        self.methods: dict[int, str | None] = {}
        self.in_steps: set[int] = set()

    def _note(self, module: nn.Module, plan: Plan | None) -> None:
        if plan is None:
            self.refusals[id(module)] = (
                "it takes arguments other than plain tensors and constants, its ops are being "
                "watched, or its attributes keep changing"
            )
        elif plan.refusal:
            self.refusals[id(module)] = f"it {plan.refusal}"
        else:
            self.plans[id(plan)] = plan

    def walk(self, module: nn.Module) -> None:
        plan = None
        if found := runner.runner_of(module):
            plan = found.likely_plan(module)
            self._note(module, plan)
        elif forward := program.program_of(module):
            return self._note(module, forward.plan(module))
        # These read their children's weights without calling them.
        if isinstance(module, nn.MultiheadAttention | FusedLayer):
            return
        for child in plan.called if plan and not plan.refusal else module.children():
            self.walk(child)

    def observe(self, module: nn.Module, plan: Plan | None) -> Callable[..., Any] | None:
        self._note(module, plan)
        return plan.with_wrapped_groups(self._timed) if plan and plan.function else None

    def _timed(self, group: Group, run: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*tensors: Any) -> Any:
            assert group.call is not None
            group.call.ran_in_steps = False
            _C.take_last_method()  # of some other layer
            start = time.perf_counter()
            result = run(*tensors)
            self.seconds[id(group)] += time.perf_counter() - start
            self.routes[id(group)] = group.call.route(tensors[1])
            self.methods[id(group)] = _C.take_last_method()
            if group.call.ran_in_steps:
                self.in_steps.add(id(group))
            return result

        return timed

    def _describe(self, group: Group) -> FusedGroup:
        assert group.call is not None
        taken = 1 if id(group) in self.in_steps else len(group.names)
        names = [self.names.get(id(ref and ref()), "?") for ref in group.modules[:taken]]
        for ref in group.modules[taken:]:
            self.refusals.setdefault(
                id(ref and ref()), "the op does not fit its input's shape, dtype or device"
            )
        weight = group.weight and group.weight()
        return FusedGroup(
            name=names[0],
            steps=tuple(group.names[:taken]),
            layers=tuple(dict.fromkeys(names)),
            module=group.fused,
            kernel=self.routes.get(
                id(group),
                group.call.route(weight) if group.is_norm or weight is not None else "not known",
            ),
            bytes_added=0 if weight is None else _C.kept_bytes(weight),
            seconds=self.seconds.get(id(group)),
            method=self.methods.get(id(group)),
        )

    def _by_hand(self, name: str, module: FusedLayer) -> FusedGroup | None:
        if not (described := module._describe()):
            return None
        call, (weight, _, mean, *_) = described
        steps = ["convolution" if call.geometry else "linear"]
        steps += ["batch_norm"] * (mean is not None) + [call.tail.activation]
        return FusedGroup(
            name=name,
            steps=tuple(step for step in steps if step != "none"),
            layers=tuple(self.names[id(child)] for child in module.children()),
            module=module,
            kernel=call.route(weight),
            bytes_added=_C.kept_bytes(weight),
        )

    def _why_left(self, module: nn.Module) -> str:
        if id(module) in self.refusals and not isinstance(module, nn.RNNBase):
            return self.refusals[id(module)]
        if isinstance(module, _LAYERS):
            if runner.runner_of(module) is None:
                return "it was added after optimize(), under a block that is not traced"
            return "it is not called: its parent skips it, or reads its weights directly"
        if _uses_batch(module):
            return "it uses batch statistics, and is in no traced block"
        if isinstance(module, _TAILS):
            return "it does not directly follow a convolution or linear layer in a traced block"
        if isinstance(module, _OVERRIDDEN):
            return "it joins no group; with aten_overrides, its usual inputs run on our kernels"
        return "it joins no group"

    def report(self, on_our_kernels: set[int], **measured: Any) -> Report:
        """The first has the ids of the modules that were seen to run a kernel of ours."""
        groups = [self._describe(group) for plan in self.plans.values() for group in plan.groups]
        for name, module in self.model.named_modules():
            if isinstance(module, FusedLayer) and (group := self._by_hand(name, module)):
                groups.append(group)
        scripts = [torchscript.describe(s, n) for n, s in torchscript.named_outermost(self.model)]
        scripted = [group for found, _, _ in scripts for group in found]
        groups += scripted
        fused = {name for group in groups for name in group.layers}
        reasons: dict[int, str | None] = {}
        for plan in self.plans.values():
            for reference, reason in plan.left:
                reasons[id(reference())] = reason or reasons.get(id(reference()))

        left, untraced = [entry for _, found, _ in scripts for entry in found], []
        for name, module in self.model.named_modules():
            kind = type(module).__name__
            if isinstance(module, torch.jit.ScriptModule | QuantizedEmbedding | QuantizedStack):
                continue
            if module._modules and not isinstance(module, _LAYERS + _TAILS):
                if id(module) in self.refusals:
                    untraced.append(Left(name, kind, self.refusals[id(module)]))
            elif (
                name in fused
                and (
                    id(module) not in reasons or isinstance(module, _LAYERS) or _uses_batch(module)
                )
            ) or (id(module) in on_our_kernels and not isinstance(module, _LAYERS)):
                continue
            elif not isinstance(module, _DO_NOTHING_IN_EVAL) or module.training:
                left.append(Left(name, kind, reasons.get(id(module)) or self._why_left(module)))

        runners = [
            found
            for module in self.model.modules()
            if (found := runner.runner_of(module) or program.program_of(module))
        ]
        dtypes = [found.options.dtype for found in runners] + [found for _, _, found in scripts]
        dtype = dtypes[0] if dtypes else None
        tensors = filter(_C.is_plain_tensor, (*self.model.parameters(), *self.model.buffers()))
        storages = {tensor.untyped_storage()._cdata: tensor for tensor in tensors}
        return Report(
            model=type(self.model).__name__,
            optimized=bool(runners or scripted),
            isa=_C.active_target(),
            dtype=str(dtype).removeprefix("torch.") if dtype else None,
            fused=tuple(groups),
            left=tuple(left),
            untraced=tuple(untraced),
            bytes_added=sum(map(_C.kept_bytes, storages.values())),
            **measured,
        )
