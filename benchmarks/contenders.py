"""One contender in its own process. race.py starts it and says when to take a turn.

usage: contenders.py CONTENDER WORKLOAD DTYPE THREADS OUTPUT_FILE
"""

import json
import sys
import time
from collections.abc import Callable

import torch
import workloads
from torch import Tensor, nn

Run = Callable[[Tensor], Tensor]


def eager(model: nn.Module, input: Tensor, dtype: torch.dtype) -> tuple[Run, Tensor]:
    return model, input


def inductor(model: nn.Module, input: Tensor, dtype: torch.dtype) -> tuple[Run, Tensor]:
    if input.dim() == 4:
        model = model.to(memory_format=torch.channels_last)
        input = input.contiguous(memory_format=torch.channels_last)
    return torch.compile(model, options={"freezing": True}), input


def ours(model: nn.Module, input: Tensor, dtype: torch.dtype) -> tuple[Run, Tensor]:
    import intel_ext

    return intel_ext.optimize(model, dtype=dtype), input


def ours_frozen(model: nn.Module, input: Tensor, dtype: torch.dtype) -> tuple[Run, Tensor]:
    optimized, _ = ours(model, input, dtype)
    traced = torch.jit.trace(optimized, (input,), check_trace=False, strict=False)
    return torch.jit.freeze(traced), input


def our_backend(model: nn.Module, input: Tensor, dtype: torch.dtype) -> tuple[Run, Tensor]:
    return torch.compile(model, backend="intel_ext"), input


CONTENDERS = {
    "eager": eager,
    "inductor": inductor,
    "intel_ext": ours,
    "intel_ext-frozen": ours_frozen,
    "intel_ext-backend": our_backend,
}


def main(contender: str, workload: str, dtype_name: str, threads: str, output_file: str) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    torch.set_num_threads(int(threads))
    dtype = getattr(torch, dtype_name)
    model, input = workloads.load(workload)

    def reply(value: object) -> None:
        print(json.dumps(value), file=replies, flush=True)

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        start = time.perf_counter()
        run, input = CONTENDERS[contender](model, input, dtype)
        output = run(input)
        first_result = time.perf_counter() - start
        torch.save(output.float(), output_file)
        run(input)  # TorchScript optimizes a graph on its second call
        reply(first_result)

        for line in sys.stdin:
            run(input)
            times: list[float] = []
            while len(times) < 2 or sum(times) < float(line):
                start = time.perf_counter()
                run(input)
                times.append(time.perf_counter() - start)
            reply(times)


if __name__ == "__main__":
    main(*sys.argv[1:])
