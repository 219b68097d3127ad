"""The backend of `torch.compile(model, backend="intel_ext")`, which an entry point registers."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from .capture.whole_graph import compile_graph
from .fusion import Options


def intel_ext(
    graph: GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    if any(settings.values()):
        raise TypeError(
            f"the intel_ext backend takes no {' or '.join(settings)}: "
            "compile a model that intel_ext.optimize() has given its settings"
        )
    return compile_graph(graph, Options())
