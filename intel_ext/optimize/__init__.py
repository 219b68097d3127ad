"""`optimize` and `restore`: arguments, copying and the order of steps."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, TypeVar, overload

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _C
from ..capture import program, runner
from ..capture.tracer.calls import is_our_hook
from ..fusion import Options
from ..inspection.rehearsal import as_arguments, rehearse
from ..nn.fused import FusedLayer, check_dtype
from ..optim.fused_step import set_fused_step
from . import defaults, torchscript
from .copying import check_not_shared, copy_model
from .copying.optimizers import check_belongs, copy_optimizer
from .pipelines import change_models, is_pipeline
from .weights import move_out_of_files, own_weights

Model = TypeVar("Model", bound=nn.Module)
Opt = TypeVar("Opt", bound=Optimizer)
Level = Literal["O0", "O1"]


@overload
def optimize(
    model: torch.export.ExportedProgram,
    optimizer: torch.dtype | None = ...,
    dtype: torch.dtype | None = ...,
    level: Level = ...,
    inplace: bool | None = ...,
    **switches: Any,
) -> nn.Module: ...
@overload
def optimize(
    model: Model,
    optimizer: Opt,
    dtype: torch.dtype | None = ...,
    level: Level = ...,
    inplace: bool | None = ...,
    **switches: Any,
) -> tuple[Model, Opt]: ...
@overload
def optimize(
    model: Model,
    optimizer: torch.dtype | None,
    dtype: Opt,
    level: Level = ...,
    inplace: bool | None = ...,
    **switches: Any,
) -> tuple[Model, Opt]: ...
@overload
def optimize(
    model: Model,
    optimizer: torch.dtype | None = ...,
    dtype: torch.dtype | None = ...,
    level: Level = ...,
    inplace: bool | None = ...,
    **switches: Any,
) -> Model: ...


def optimize(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Makes `model` run on intel_ext's kernels. It stays the same ordinary module.

    Args:
        model: any `nn.Module`, in any mode; a script module; a pipeline of transformers or
            diffusers; or an exported program, whose module is then returned.
        optimizer: the model's optimizer. It may also follow `dtype`, as it does in IPEX.
        dtype: `torch.bfloat16` or `torch.float16` to compute convolutions and linear layers in.
            Parameters keep their dtype.
        level: "O1" turns each switch below on unless it is False; "O0" off unless it is True.
        inplace: change `model` and `optimizer` themselves rather than copies. That is the default
            if an optimizer is given.
        conv_bn_folding: apply an eval BatchNorm inside the convolution before it.
        linear_bn_folding: the same for a linear layer.
        weights_prepack: keep a packed copy of each weight that needs one.
        replace_dropout_with_identity: skip dropout that drops nothing.
        auto_kernel_selection: use torch's kernels for the layers that they run faster.
        channels_last: keep activations channels-last between convolutions.
        winograd: compute 3x3 convolutions by Winograd's algorithm where that is faster.
        aten_overrides: run attention, matrix products, LayerNorm and pooling on our kernels too,
            during this model's calls.
        optimize_lstm: run `nn.LSTM`, `nn.GRU` and their cells on our kernels.
        fuse_update_step: have SGD, Adam, AdamW and Adagrad update in one pass over memory.
        split_master_weight_for_bf16: accepted, and changes nothing: the parameters are always
            whole fp32 master weights.
        concat_linear: accepted, and changes nothing: joining layers would change the model.
        graph_mode: capture whole graphs with `torch.compile`, rather than block by block.
        skip_padding: let a transformer leave out the tokens that its attention mask hides, even
            where their rows are returned. Where it does, those rows are zeros.
        sample_input: a tensor, a tuple of arguments or a dict of keywords. The model is run on it
            once, so that the first real call is as fast as the rest.

    Returns:
        The model, or the model and the optimizer if one was given.
    """
    # IPEX's `optimize(model, dtype, optimizer=...)` names an argument that it also seems to pass.
    if args and "optimizer" in kwargs and not isinstance(args[0], Optimizer) and len(args) == 1:
        args = (kwargs.pop("optimizer"), args[0])
    try:
        bound = _SIGNATURE.bind(model, *args, **kwargs)
    except TypeError as error:
        raise TypeError(f"optimize: {error}") from None
    if is_pipeline(model):
        if any(isinstance(argument, Optimizer) for argument in bound.arguments.values()):
            raise TypeError("optimize: to train a pipeline's model, pass that model itself")
        return change_models(_optimize, bound)
    return _optimize(*bound.args, **bound.kwargs)


def _optimize(
    model: Any,
    optimizer: Any = None,
    dtype: Any = None,
    level: Level = "O1",
    inplace: bool | None = None,
    *,
    conv_bn_folding: bool | None = None,
    linear_bn_folding: bool | None = None,
    weights_prepack: bool | None = None,
    replace_dropout_with_identity: bool | None = None,
    auto_kernel_selection: bool | None = None,
    channels_last: bool | None = None,
    winograd: bool | None = None,
    aten_overrides: bool | None = None,
    optimize_lstm: bool | None = None,
    fuse_update_step: bool | None = None,
    split_master_weight_for_bf16: bool | None = None,
    concat_linear: bool | None = None,
    graph_mode: bool | None = None,
    skip_padding: bool = False,
    sample_input: Any = None,
) -> Any:
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    check_model("optimize", model)
    if isinstance(optimizer, torch.dtype) or isinstance(dtype, Optimizer):
        optimizer, dtype = dtype, optimizer
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimize: expected a torch.optim.Optimizer, a torch.dtype or None, "
            f"but got {optimizer!r}"
        )
    if not isinstance(inplace, bool | None):
        raise TypeError(f"optimize: inplace must be True, False or None, but got {inplace!r}")
    options = _options(
        check_dtype("optimize", dtype) or defaults.dtype(),
        level,
        conv_bn_folding=conv_bn_folding,
        linear_bn_folding=linear_bn_folding,
        weights_prepack=weights_prepack,
        replace_dropout_with_identity=replace_dropout_with_identity,
        auto_kernel_selection=auto_kernel_selection,
        channels_last=defaults.channels_last_switch(channels_last),
        winograd=winograd,
        aten_overrides=aten_overrides,
        optimize_lstm=optimize_lstm,
        graph_mode=False if graph_mode is None else graph_mode,
        skip_padding=check_skip_padding("optimize", model, skip_padding),
    )
    fuses_step = _is_on(level, "fuse_update_step", fuse_update_step)
    _is_on(level, "split_master_weight_for_bf16", split_master_weight_for_bf16)
    _is_on(level, "concat_linear", concat_linear)
    if optimizer is not None:
        check_belongs(optimizer, model)

    if inplace is None:
        inplace = optimizer is not None
    memo: dict[int, Any] = {}
    if not inplace:
        check_not_shared(model)
        model = copy_model(model, memo)
    apply_options(model, options, sample_input)
    if optimizer is None:
        return model
    if not inplace:
        optimizer = copy_optimizer(optimizer, memo)
    set_fused_step(optimizer, fuses_step)
    return model, optimizer


_SIGNATURE = inspect.signature(_optimize)
vars(optimize)["__signature__"] = _SIGNATURE


def restore(model: Model) -> Model:
    """Undoes `optimize` in place, frees the packed weights, and returns `model`."""
    check_model("restore", model)
    for module in model.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if is_our_hook(hook):
                del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
    _remove_runners(model)
    return model


def _remove_runners(model: nn.Module) -> None:
    _C.trim_result_memory()
    for module in model.modules():
        runner.uninstall(module)
        program.uninstall(module)
    for script in torchscript.outermost(model):
        torchscript.unfuse(script)
    for tensor in (*model.parameters(), *model.buffers()):
        if _C.is_plain_tensor(tensor):
            _C.drop_kept_copies(tensor)


def check_model(caller: str, model: object) -> None:
    if isinstance(model, nn.Module):
        return
    attributes = {} if isinstance(model, type) else getattr(model, "__dict__", {})
    held = [f"`.{name}`" for name, value in attributes.items() if isinstance(value, nn.Module)]
    advice = "a model that is built and has its weights"
    if held:
        advice = f"its {' or '.join(held)}"
    elif isinstance(getattr(model, "__self__", None), nn.Module):
        advice = "the module whose method it is"
    raise TypeError(
        f"{caller}: model must be a torch.nn.Module, but got {type(model).__name__}: pass {advice}"
    )


def is_captured(model: nn.Module) -> bool:
    """Whether it is a graph, which has no layers to replace."""
    return isinstance(model, torch.jit.ScriptModule) or program.is_program(model)


def check_skip_padding(caller: str, model: nn.Module, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{caller}: skip_padding must be True or False, but got {value!r}")
    if value and isinstance(model, torch.jit.ScriptModule):
        raise ValueError(f"{caller}: a script module cannot hold skip_padding: pass the model")
    return value


def _is_on(level: str, name: str, value: object) -> bool:
    if value is not None and not isinstance(value, bool):
        raise TypeError(f"optimize: {name} must be True, False or None, but got {value!r}")
    return level == "O1" if value is None else value


def _options(dtype: torch.dtype | None, level: object, **switches: object) -> Options | None:
    """None if there is nothing to do."""
    if not isinstance(level, str) or level not in ("O0", "O1"):
        raise ValueError(f"optimize: level must be 'O0' or 'O1', but got {level!r}")
    on = level == "O1"
    settings = {name: _is_on(level, name, value) for name, value in switches.items()}
    if not (on or dtype or any(settings.values())):
        return None
    return Options(dtype, epilogues=on, **settings)


def _for_child(parent: nn.Module, child: nn.Module, options: Options) -> Options:
    # A layer of a stack is called by itself only if its parent is not traced, which may then mix
    # padded rows into the others.
    if options.skip_padding and (
        isinstance(parent, nn.ModuleList | nn.ModuleDict)
        or sum(type(other) is type(child) for other in parent.children()) > 1
    ):
        options = dataclasses.replace(options, skip_padding=False)
    return dataclasses.replace(options, graph_mode=False) if options.graph_mode else options


def _install(module: nn.Module, options: Options, seen: dict[int, bool]) -> bool:
    """Gives a runner to each module that has a weight in or below it. Returns whether it has."""
    if program.is_program(module):
        program.install(module, options)
        return True
    if id(module) not in seen:
        seen[id(module)] = False
        below = [_install(c, _for_child(module, c, options), seen) for c in module.children()]
        seen[id(module)] = any(below) or next(own_weights(module), None) is not None
        if seen[id(module)] and runner.can_install(module) and not isinstance(module, FusedLayer):
            runner.install(module, options)
    return seen[id(module)]


def _steps_to_reinstall(model: nn.Module) -> Iterator[Callable[[], object]]:
    """What undoes `_remove_runners`."""
    for module in model.modules():
        if block := runner.runner_of(module):
            yield partial(runner.install, module, block.options)
        if exported := program.program_of(module):
            yield partial(program.install, module, exported.options)
    for script in torchscript.outermost(model):
        if options := torchscript.options_of(script):
            yield partial(torchscript.fuse, script, options)


def apply_options(model: nn.Module, options: Options | None, sample_input: Any = None) -> None:
    earlier = list(_steps_to_reinstall(model))
    _remove_runners(model)
    if options is None:
        return
    if options.weights_prepack:
        move_out_of_files(model, options.dtype)
    _install(model, options, {})
    for script in torchscript.outermost(model):
        torchscript.fuse(script, options)
    if sample_input is None:
        return
    try:
        rehearse(model, *as_arguments(sample_input))
    except Exception as error:
        _remove_runners(model)
        for step in earlier:
            step()
        raise ValueError(f"optimize: the model failed on sample_input: {error}") from error
