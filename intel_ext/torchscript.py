"""TorchScript modules, which the C++ pass in csrc/jit fuses."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from . import _C
from .fusion import Options
from .report import FusedGroup

# Where a fused module keeps the stock one that it shares its tensors with.
_STOCK = "_intel_ext_stock"


def enable_onednn_fusion(enabled: bool) -> None:
    """Turns the fusion of frozen TorchScript graphs on or off for the whole process.

    It affects modules that have not yet been called twice. Only the name is IPEX's.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enable_onednn_fusion: expected True or False, but got {enabled!r}")
    _C.set_jit_fusion(enabled)


def outermost(model: nn.Module) -> Iterator[Any]:
    """The script modules in `model` that are inside no other."""
    if isinstance(model, torch.jit.ScriptModule):
        # A traced module is a shell around a script module.
        yield vars(model).get("_actual_script_module", model)
    else:
        for child in model.children():
            yield from outermost(child)


def _replace(script: Any, compiled: Any) -> None:
    script._reconstruct(compiled)
    for name, value in list(vars(script).items()):
        if isinstance(value, torch.ScriptMethod):
            del vars(script)[name]


def fuse(script: Any, options: Options) -> None:
    stock = script._c
    _replace(script, _C.fused_clone(stock, options))
    vars(script)[_STOCK] = stock


def unfuse(script: Any) -> None:
    if _STOCK in vars(script):
        _replace(script, vars(script).pop(_STOCK))


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def fused_groups(script: Any) -> Iterator[FusedGroup]:
    """Our ops in the graph of `forward`. It keeps no record of the modules that they came from."""
    for node in _nodes(script.inlined_graph) if script._c._has_method("forward") else ():
        if node.kind() not in ("intel_ext::convolution", "intel_ext::linear"):
            continue
        present = {
            step: node.namedInput(name).type().kind() != "NoneType"
            for step, name in (("batch_norm", "norm_mean"), ("add", "before"), ("after", "after"))
        }
        steps = [node.kind().partition("::")[2], *(s for s in ("batch_norm", "add") if present[s])]
        steps.append(node.namedInput("activation").toIValue())
        if present["after"]:
            steps.append(node.namedInput("after_op").toIValue())
        name = node.namedInput("weight").debugName().removeprefix("self.").partition(".weight")[0]
        yield FusedGroup(name, tuple(s for s in steps if s != "none"), (), None, "torchscript", 0)
