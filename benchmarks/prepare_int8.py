"""Quantizes an exported workload for ONNX Runtime, in each form that may be its fastest.

usage: prepare_int8.py WORKLOAD_FOLDER    (from prepare.py; each form goes to int8/FORM in it)
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from contenders import calibration
from onnx import NodeProto, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.quant_utils import add_pre_process_metadata
from onnxruntime.transformers.onnx_model import OnnxModel
from onnxruntime.transformers.optimizer import optimize_model
from torch import Tensor

# With u8 activations, the fastest pairing on x86. Without VNNI its sums can saturate.
WEIGHTS = {"per_channel": True, "weight_type": QuantType.QInt8}
FLOAT_PRODUCTS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "Attention"}
INTEGER_PRODUCTS = {
    *("QLinearConv", "QLinearMatMul", "QGemm", "QAttention"),
    *("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"),
}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, name: str, samples: list[Tensor]) -> None:
        self.feeds = ({name: sample.numpy()} for sample in samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def _static(format: QuantFormat, input: Tensor, source: Path, target: Path) -> None:
    onnx.save(onnx.load(source), target)  # preprocessing loses weights that lie in a second file
    quantization.quant_pre_process(target, target, skip_symbolic_shape=True)  # shapes are fixed
    reader = _Reader(onnx.load(target).graph.input[0].name, calibration(input))
    quantization.quantize_static(
        target, target, reader, format, activation_type=QuantType.QUInt8, **WEIGHTS
    )


def _fuse_attention(model: OnnxModel) -> None:
    """Fuses unmasked self-attention, whose present export the transformer optimizer misses."""
    producers, readers = model.output_name_to_node(), model.input_name_to_nodes()
    shapes = {value.name: value.type.tensor_type.shape for value in model.graph().value_info}

    def before(name: str, kind: str) -> NodeProto:
        node = producers[name]
        return node if node.op_type == kind else before(node.input[0], kind)

    def after(node: NodeProto, kind: str) -> NodeProto:
        node = readers[node.output[0]][0]
        return node if node.op_type == kind else after(node, kind)

    def joined(nodes: list[NodeProto], name: str) -> str:
        parts = [numpy_helper.to_array(model.get_initializer(node.input[1])) for node in nodes]
        model.add_initializer(numpy_helper.from_array(np.concatenate(parts, axis=-1), name))
        return name

    for softmax in model.get_nodes_by_op_type("Softmax"):
        scores, mixing = before(softmax.input[0], "MatMul"), after(softmax, "MatMul")
        biases = [before(name, "Add") for name in (*scores.input, mixing.input[1])]
        products = [before(bias.input[0], "MatMul") for bias in biases]
        last, name = after(mixing, "Reshape"), f"{softmax.name}_attention"
        inputs = products[0].input[0], joined(products, f"{name}_w"), joined(biases, f"{name}_b")
        heads = shapes[softmax.output[0]].dim[1].dim_value
        fused = onnx.helper.make_node(
            "Attention", inputs, last.output, name, domain="com.microsoft", num_heads=heads
        )
        last.CopyFrom(fused)
    model.prune_graph()


def _plain_dynamic(source: Path, target: Path) -> None:
    # Its optimization would turn the products into Gemm between reshapes, which hinders fusion.
    quantization.quant_pre_process(source, target, skip_optimization=True, skip_symbolic_shape=True)
    quantization.quantize_dynamic(target, target, ["MatMul"], **WEIGHTS)


def _fused_dynamic(attention: bool, source: Path, target: Path) -> None:
    model = optimize_model(onnx.load(source), "bert", opt_level=0)
    if attention:
        _fuse_attention(model)
    add_pre_process_metadata(model.model)  # the optimizer did that job
    model.save_model_to_file(str(target))
    # Shape inference does not know the types that fused ops give.
    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    kinds = ["MatMul", "Attention"]
    quantization.quantize_dynamic(target, target, kinds, extra_options=types, **WEIGHTS)


def forms(input: Tensor) -> Iterator[tuple[str, Callable[[Path, Path], None]]]:
    if input.is_floating_point():
        for format in QuantFormat:
            yield format.name, partial(_static, format, input)
    else:
        yield "plain", _plain_dynamic
        yield "fused", partial(_fused_dynamic, False)
        yield "fused-attention", partial(_fused_dynamic, True)


def integer_products(file: Path, scratch: Path) -> Counter[str]:
    """Counts them in the graph that really runs, and exits if a weight is multiplied in float."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(scratch)
    options.log_severity_level = 3  # it warns that the saved graph suits only this CPU
    onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    graph = onnx.load(scratch).graph
    weights = {tensor.name for tensor in graph.initializer}
    weights |= {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    left = [n.name for n in graph.node if n.op_type in FLOAT_PRODUCTS and n.input[1] in weights]
    if left:
        raise SystemExit(f"ONNX Runtime runs these in float in {file}: {', '.join(left)}")
    return Counter(node.op_type for node in graph.node if node.op_type in INTEGER_PRODUCTS)


def main(files: Path) -> None:
    onnxruntime.disable_telemetry_events()
    input, _ = torch.load(files / "call.pt")
    with tempfile.TemporaryDirectory(dir=files) as scratch:
        unfinished = Path(scratch, "int8")
        for name, quantize in forms(input):
            folder = unfinished / name
            folder.mkdir(parents=True)
            quantize(files / "model.onnx", folder / "model.onnx")
            counts = integer_products(folder / "model.onnx", Path(scratch, "run.onnx"))
            print(f"onnxruntime {name} runs {dict(counts)}", file=sys.stderr)
            for shared in ("call.pt", "facts.json"):
                (folder / shared).symlink_to(Path("../..", shared))
        unfinished.rename(files / "int8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
