"""The step of SGD that embedding tables take at the end of a backward pass.

It is right only where an optimizer's step would follow that pass, on the gradients as they are.
Whatever else is seen to happen to them is refused.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward, get_gradient_edge, increment_version
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_ops = torch.ops.intel_ext

# By the engine's number for the pass. The engine owns them, and drops those of a pass that fails.
_steps: "weakref.WeakValueDictionary[int, _Step]" = weakref.WeakValueDictionary()
# The other gradients of each pass that took a step, and their versions when it ended.
_versions = WeakIdKeyDictionary()
_SPOILED = -1


def refuse(cause: str, error: type[Exception] = RuntimeError) -> NoReturn:
    raise error(
        f"MergedEmbeddingBag: with lr, the tables take their step in the backward pass, so {cause}."
        " Use intel_ext.nn.MergedEmbeddingBag without lr, and give the tables to an optimizer"
    )


def check_tables(bags: Sequence[nn.EmbeddingBag]) -> None:
    ddp = DistributedDataParallel._get_active_ddp_module()
    averaged = set(map(id, ddp._module_parameters)) if ddp else set()
    for bag in bags:
        weight = bag.weight
        if not weight.requires_grad:
            continue
        if id(weight) in averaged or getattr(bag, "_is_fsdp_managed_module", False):
            refuse("DistributedDataParallel and FSDP cannot average their gradients")
        if not weight.is_leaf or weight._backward_hooks or weight._post_accumulate_grad_hooks:
            refuse("no weight may have hooks or be computed")


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    """Those that come from a pass in which tables took a step."""
    if torch.compiler.is_compiling() or not _versions:
        return []
    gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
    return [gradient for gradient in gradients if gradient is not None and gradient in _versions]


def _before_optimizer(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if any(gradient._version != _versions[gradient] for gradient in _gradients(optimizer)):
        refuse("gradients cannot be accumulated, clipped or scaled before the optimizer's step")


def _after_optimizer(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    gradients = _gradients(optimizer)
    for gradient in gradients:
        _versions.pop(gradient, None)
    if gradients and isinstance(optimizer, LBFGS):
        refuse("LBFGS cannot try out its steps")


def _note_scaling(gradient: Tensor) -> None:
    _Step.of_this_pass().is_scaled = True


@functools.cache
def watch_training() -> None:
    """Lets us see optimizers and scalers at work. It changes nothing that they compute."""
    register_optimizer_step_pre_hook(_before_optimizer)
    register_optimizer_step_post_hook(_after_optimizer)
    # A scaler has no hooks, and by its `step` the tables would be ruined.
    stock_scale = torch.amp.GradScaler.scale

    @functools.wraps(stock_scale)
    def scale(self: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = stock_scale(self, outputs)
        if self.is_enabled() and not torch.compiler.is_compiling():
            for loss in tree_leaves(scaled):
                if isinstance(loss, Tensor) and loss.requires_grad:
                    loss.register_hook(_note_scaling)
        return scaled

    torch.amp.GradScaler.scale = scale  # type: ignore[method-assign]


def _roots() -> Sequence[Any]:
    """The nodes at which the running pass began. Torch keeps them only in its caller's frame."""
    # A GPU's part of a pass runs on a thread of the engine's.
    for thread in (threading.current_thread(), threading.main_thread()):
        frame: FrameType | None = sys._current_frames().get(thread.ident or 0)
        while frame and frame.f_code is not _engine_run_backward.__code__:
            frame = frame.f_back
        if frame:
            outputs = frame.f_locals[frame.f_code.co_varnames[0]]
            return [o.grad_fn if isinstance(o, Tensor) else o.node for o in outputs]
    return []


def _other_leaves() -> Iterator[Tensor]:
    """What the running pass reaches by any other way than a lookup of ours."""
    waiting = list(_roots())
    seen = {None, *waiting}
    while waiting:
        node = waiting.pop()
        if node is None or getattr(node, "_forward_cls", None) is SteppingLookup:
            continue
        if isinstance(node, torch._C._functions.AccumulateGrad):
            yield node.variable
        following = {each for each, _ in node.next_functions} - seen
        seen |= following
        waiting += following


class _Step:
    """It waits for the end of the pass, so that all of that sees the same tables."""

    def __init__(self) -> None:
        self.updates: list[tuple[Any, ...]] = []  # the arguments of each call of the op
        self.others: dict[int, Tensor] = {}
        self.passes_read: set[int] = set()
        self.is_scaled = False
        self.saw_last_step = False  # whether a lookup came after it
        # Queued twice over, to come after DDP's callback, which writes the other gradients.
        queue: Any = torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(self._take))

    @staticmethod
    def of_this_pass(outer: "_Step | None" = None) -> "_Step":
        """Reentrant checkpointing runs a pass inside another, whose step is `outer`."""
        number = torch._C._current_graph_task_id()
        if (step := _steps.get(number)) is None:
            step = _steps[number] = outer or _Step()
        return step

    def read_graph(self) -> "_Step":
        if (number := torch._C._current_graph_task_id()) not in self.passes_read:
            self.passes_read.add(number)
            self.others |= {id(leaf): leaf for leaf in _other_leaves()}
        return self

    def _take(self) -> None:
        updates, others, self.updates, self.others = self.updates, self.others, [], {}
        if not updates:
            return
        if self.is_scaled:
            refuse("a GradScaler can neither unscale nor skip it")
        if any(id(weight) in others for weights, *_ in updates for weight in weights):
            refuse("a table's weight cannot be used elsewhere in the loss")
        with torch.no_grad():
            for update in updates:
                _ops.merged_embedding_bag_sgd_(*update)
                increment_version(update[0])
        for leaf in others.values():
            if (gradient := leaf.grad) is not None:
                # Steps add up rightly only if all their lookups came before the first.
                earlier = _versions.get(gradient)
                is_spoiled = earlier == _SPOILED or (earlier is not None and self.saw_last_step)
                _versions[gradient] = _SPOILED if is_spoiled else gradient._version


def _is_trained(weight: Tensor) -> bool | None:
    """Whether this pass would fill `weight.grad`. None if it is to return that gradient."""
    try:
        return torch._C._will_engine_execute_node(get_gradient_edge(weight).node)
    except RuntimeError:  # torch's answer for an input of `autograd.grad`
        return None


class SteppingLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: nn.Module, lookup: Any, sparse: bool, *weights: Tensor) -> Any:
        watch_training()
        indices, offsets, ctx.mean, ctx.last = lookup
        ctx.module, ctx.weights, ctx.sparse = module, weights, sparse
        ctx.versions = [weight._version for weight in weights]
        is_recomputed = torch._C._current_graph_task_id() != -1
        ctx.outer = _Step.of_this_pass().read_graph() if is_recomputed else None
        ctx.save_for_backward(*indices, *offsets)
        ctx.set_materialize_grads(False)
        return tuple(_ops.merged_embedding_bag(weights, *lookup))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(gradients)
        tables = zip(ctx.weights, gradients, saved[:count], saved[count:], ctx.mean, strict=True)
        trained = []
        results: list[Tensor | None] = [None] * count
        for index, table in enumerate(tables):
            weight, gradient, indices, offsets, mean = table
            if gradient is None or not weight.requires_grad:
                continue
            if is_trained := _is_trained(weight):
                trained.append(table)
            elif is_trained is None:
                with torch.enable_grad():
                    lookup = [indices], [offsets], [mean], ctx.last, ctx.sparse
                    pooled = _ops.merged_embedding_bag([weight], *lookup)
                (results[index],) = torch.autograd.grad(
                    pooled, weight, gradient, create_graph=torch.is_grad_enabled()
                )
        if trained:
            update = *zip(*trained, strict=True), ctx.last, ctx.module.lr
            step = _Step.of_this_pass(ctx.outer).read_graph()
            step.updates.append(update)
            step.saw_last_step |= ctx.versions == [weight._version for weight in ctx.weights]
        return None, None, None, *results
