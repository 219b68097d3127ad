"""One contender in its own process. race.py starts it and says when to take a turn.

usage: contenders.py CONTENDER WORKLOAD_FOLDER DTYPE THREADS OUTPUT_FILE
"""

import importlib
import json
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Run = Callable[[], Any]


@dataclass
class Start:
    model: Any  # a module, or for an engine the path of the ONNX file
    input: Tensor
    dtype: torch.dtype
    threads: int

    def channels_last(self) -> tuple[nn.Module, Tensor]:
        if self.input.dim() != 4:
            return self.model, self.input
        layout = {"memory_format": torch.channels_last}
        return self.model.to(**layout), self.input.contiguous(**layout)


def _calling(model: Callable[[Tensor], Any], input: Tensor) -> Run:
    return lambda: model(input)


def _frozen(model: nn.Module, input: Tensor) -> Run:
    traced = torch.jit.trace(model, (input,), check_trace=False, strict=False)
    return _calling(torch.jit.freeze(traced), input)


def eager(start: Start) -> Run:
    return _calling(start.model, start.input)


def inductor(start: Start) -> Run:
    model, input = start.channels_last()
    return _calling(torch.compile(model, options={"freezing": True}), input)


def zentorch(start: Start) -> Run:
    importlib.import_module("torch._inductor.config").freezing = True
    model, input = start.channels_last()
    return _calling(torch.compile(model, backend="zentorch", dynamic=False), input)


def ipex(start: Start) -> Run:
    model, input = start.channels_last()
    optimize = sys.modules["intel_extension_for_pytorch"].optimize
    return _frozen(optimize(model, dtype=start.dtype, inplace=True), input)


def onnxruntime(start: Start) -> Run:
    engine = sys.modules["onnxruntime"]
    engine.disable_telemetry_events()
    options = engine.SessionOptions()
    options.intra_op_num_threads = start.threads
    session = engine.InferenceSession(start.model, options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: start.input.numpy()}
    return lambda: session.run(None, feed)[0]


def openvino(start: Start) -> Run:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": start.threads,
        "INFERENCE_PRECISION_HINT": {torch.bfloat16: "bf16", torch.float16: "f16"}.get(
            start.dtype, "f32"
        ),
    }
    compiled = sys.modules["openvino"].Core().compile_model(start.model, "CPU", settings)
    request, feed = compiled.create_infer_request(), [start.input.numpy()]
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def _optimized(start: Start) -> Any:
    return sys.modules["intel_ext"].optimize(start.model, dtype=start.dtype, inplace=True)


def ours(start: Start) -> Run:
    return _calling(_optimized(start), start.input)


def ours_frozen(start: Start) -> Run:
    return _frozen(_optimized(start), start.input)


def our_backend(start: Start) -> Run:
    return _calling(torch.compile(start.model, backend="intel_ext"), start.input)


def calibration(input: Tensor) -> list[Tensor]:
    """Images like the one that is timed, and the same for every contender."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(input.shape, generator=generator) for _ in range(max(1, 8 // len(input)))]


def ours_int8(start: Start) -> Run:
    """Static for images and dynamic for text, as is usual."""
    from intel_ext import quantize
    from intel_ext.quantization import Dynamic, Static

    if start.input.is_floating_point():
        model = quantize(
            start.model, Static(observer="minmax"), calibration=calibration(start.input)
        )
    else:
        model = quantize(start.model, Dynamic())
    return _calling(model, start.input)


# Name -> how it starts, and the package that it needs.
CONTENDERS: dict[str, tuple[Callable[[Start], Run], str]] = {
    "intel_ext": (ours, "intel_ext"),
    "intel_ext-frozen": (ours_frozen, "intel_ext"),
    "intel_ext-backend": (our_backend, "intel_ext"),
    "intel_ext-int8": (ours_int8, "intel_ext"),
    "eager": (eager, "torch"),
    "inductor": (inductor, "torch"),
    "onnxruntime": (onnxruntime, "onnxruntime"),
    "openvino": (openvino, "openvino"),
    "zentorch": (zentorch, "zentorch"),
    "ipex": (ipex, "intel_extension_for_pytorch"),
}
ENGINES = ("onnxruntime", "openvino")


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main(name: str, folder: Path, dtype: torch.dtype, threads: int, output_file: str) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr

    def reply(value: object) -> None:
        print(json.dumps(value), file=replies, flush=True)

    torch.set_num_threads(threads)
    begin, package = CONTENDERS[name]
    facts = json.loads((folder / "facts.json").read_text())
    sys.modules["openvino_telemetry"] = None  # without it OpenVINO reports nothing home
    for module in (package, *(() if name in ENGINES else facts["imports"])):
        importlib.import_module(module)
    input, _ = torch.load(folder / "call.pt")
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    after_imports = megabytes("VmRSS")

    if name in ENGINES:
        model = str(folder / "model.onnx")
    else:
        # Text models are mapped, as `from_pretrained` and ONNX Runtime map them.
        model = torch.load(folder / "model.pt", weights_only=False, mmap=input.dim() == 2)
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        start = time.perf_counter()
        run = begin(Start(model, input, dtype, threads))
        output = run()
        first_result = time.perf_counter() - start
        torch.save(torch.as_tensor(output).float().clone(), output_file)
        run()  # TorchScript optimizes a graph on its second call
        run()
        reply(
            {
                "first_result_seconds": first_result + facts["export_seconds"] * (name in ENGINES),
                "peak_megabytes": megabytes("VmHWM") - after_imports,
            }
        )

        for line in sys.stdin:
            times: list[float] = []
            end = time.perf_counter() + float(line)
            while (start := time.perf_counter()) < end or not times:
                run()
                times.append(time.perf_counter() - start)
            # The first call finds the caches cold. A call as long as a turn hardly notices.
            reply(times[1:] or times)


if __name__ == "__main__":
    _, contender, place, precision, count, file = sys.argv
    main(contender, Path(place), getattr(torch, precision), int(count), file)
