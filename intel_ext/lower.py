"""`lower`: an exported program that holds our ops."""

import torch
from torch.export import ExportedProgram

from .fusion import Options
from .fusion.exported import fuse_exported, use_namesakes
from .nn.fused import check_dtype


def lower(program: ExportedProgram, dtype: torch.dtype | None = None) -> ExportedProgram:
    """Returns a program with intel_ext's ops in it, to save or to give to AOTInductor.

    It takes the same inputs as `program`, which is left as it is, and shares its weights.

    Args:
        program: what `torch.export.export` or `torch.export.load` returns, decomposed or not.
        dtype: `torch.bfloat16` or `torch.float16` to compute convolutions and linear layers in.
            Weights, inputs and results keep their dtype.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            "lower: expected the ExportedProgram that torch.export.export returns, "
            f"but got {type(program).__name__}"
        )
    options = Options(check_dtype("lower", dtype))
    # With no table, this only takes mutation out. The second time it works out shapes and strides.
    functional = program.run_decompositions({})
    signature = functional.graph_signature
    written = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
    weights = {
        spec.arg.name
        for spec in signature.input_specs
        if spec.target and spec.target not in written
    }
    fuse_exported(functional.graph, weights, options)
    functional.graph_module.recompile()
    lowered: ExportedProgram = functional.run_decompositions({})
    use_namesakes(lowered.graph)
    lowered.graph_module.recompile()
    return lowered
