"""Races greedy decoding under llm.optimize against stock `generate` and llama.cpp, in turns.

llama.cpp gets the same shapes, bits, threads, prompt length and number of tokens. Its times leave
out the choice of each token; ours and stock's are of all that `generate` does.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import llama_bench
import torch
from ceiling import Ceiling
from race import PAUSE_SECONDS, machine, ratio_quartiles
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.generation import BaseStreamer
from transformers.initialization import no_init_weights

import intel_ext
from intel_ext.quantization import WeightOnly

STOCK = "stock fp32"
SAMPLING = {"do_sample": True, "top_p": 0.9, "top_k": 0, "repetition_penalty": 1.1}
BATCH = 8


@dataclass
class Contender:
    turn: Callable[[], tuple[float, float]]  # tokens per second of the prompt, and of decoding
    weight_bytes: int
    rival: str | None = None
    rows: int = 1
    prompt_rates: list[float] = field(default_factory=list)
    decoding_rates: list[float] = field(default_factory=list)


def _smollm2() -> LlamaForCausalLM:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)


def _random_llama() -> LlamaForCausalLM:
    """With the shapes of Llama-3.2-1B."""
    config = LlamaConfig(
        num_hidden_layers=16,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
    )
    with no_init_weights():
        model = LlamaForCausalLM(config)
    model.tie_weights()
    # Copying is far quicker than drawing a billion numbers. The odd length keeps rows distinct.
    pool = torch.randn(2**22 + 1) * config.initializer_range
    for parameter in model.parameters():
        if parameter.dim() == 2:
            for part in parameter.detach().view(-1).split(len(pool)):
                part.copy_(pool[: len(part)])
    return model.eval()


MODELS = {"smollm2-135m": _smollm2, "llama-1b": _random_llama}


class _Clock(BaseStreamer):
    """Notes when `generate` hands over the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate_rates(
    model: nn.Module, prompt: Tensor, tokens: int, **settings: Any
) -> tuple[float, float]:
    clock = _Clock()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=tokens + 1,  # the first comes from the prompt's pass
        streamer=clock,
        **{"do_sample": False} | settings,
    )
    start, first, *later = clock.times
    if len(later) != tokens:
        raise SystemExit(f"generate stopped after {len(later)} of {tokens} tokens")
    return prompt.numel() / (first - start), len(prompt) * tokens / (later[-1] - first)


def weight_bytes(model: nn.Module) -> int:
    """Tied weights count once."""
    return sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values())


def enter(name: str, options: argparse.Namespace, folder: Path) -> dict[str, Contender]:
    torch.manual_seed(0)
    stock = MODELS[name]()
    stock.generation_config.eos_token_id = None  # so that every turn is as long
    prompt = torch.randint(stock.config.vocab_size, (1, options.prompt))

    def generating(
        model: nn.Module, rival: str | None, rows: int = 1, **settings: Any
    ) -> Contender:
        prompts = prompt.expand(rows, -1)
        generate_rates(model, prompts[:, :8], 3)  # the first call traces, packs and touches pages
        turn = partial(generate_rates, model, prompts, options.tokens, **settings)
        return Contender(turn, weight_bytes(model), rival, rows)

    contenders = {} if options.no_stock else {STOCK: generating(stock, None)}
    for bits in options.bits:
        label = "fp32" if bits == 32 else f"int{bits}"
        print(f"{name}: starting {label}", file=sys.stderr)
        config = None if bits == 32 else WeightOnly(bits=bits, group_size=32)
        ours = intel_ext.llm.optimize(stock, quantization_config=config)
        own = f"intel_ext {label}"
        contenders[own] = generating(ours, f"llama.cpp {label}" if config else STOCK)
        if options.sampling:
            contenders[f"{own}, sampling"] = generating(ours, own, **SAMPLING)
        if options.batch:
            contenders[f"{own}, batch {BATCH}"] = generating(ours, own, BATCH)
        if config and options.program:
            file = folder / f"{label}.gguf"
            llama_bench.write_stand_in(stock, bits, file)
            sizes = options.threads, options.prompt, options.tokens
            turn = partial(llama_bench.rates, options.program, file, *sizes)
            contenders[f"llama.cpp {label}"] = Contender(turn, file.stat().st_size)
    return contenders


def race(name: str, options: argparse.Namespace) -> tuple[dict[str, Contender], float]:
    """With the bytes a second that memory gave meanwhile."""
    ceiling, bandwidths = Ceiling(), []
    with tempfile.TemporaryDirectory() as folder:
        contenders = enter(name, options, Path(folder))
        for number in range(options.rounds):
            print(f"{name}: round {number + 1} of {options.rounds}", file=sys.stderr)
            for contender in contenders.values():
                time.sleep(PAUSE_SECONDS)
                prompt_rate, decoding_rate = contender.turn()
                contender.prompt_rates.append(prompt_rate)
                contender.decoding_rates.append(decoding_rate)
            time.sleep(PAUSE_SECONDS)
            bandwidths.append(ceiling.bandwidth(options.threads))
    return contenders, statistics.median(bandwidths)


def show(name: str, contenders: dict[str, Contender], bandwidth: float) -> None:
    titles = (
        f"{name}, tokens/s, share of {bandwidth / 1e9:.0f} GB/s, times stock, prompt tokens/s, "
    )
    titles += "rival, times its rate, times its prompt's rate, weights in MB"
    print("\n|", " | ".join(titles.split(", ")), "|\n" + "|---" * 9 + "|")
    for label, own in contenders.items():

        def times(other: str | None, rates: str, own: Contender = own) -> str:
            if other not in contenders:
                return ""
            quartiles = ratio_quartiles(getattr(own, rates), getattr(contenders[other], rates))
            return "{1:.2f} ({0:.2f} to {2:.2f})".format(*quartiles)

        rate = statistics.median(own.decoding_rates)
        cells = [label, f"{rate:.1f}", f"{rate / own.rows * own.weight_bytes / bandwidth:.0%}"]
        cells += [times(STOCK, "decoding_rates"), f"{statistics.median(own.prompt_rates):.0f}"]
        cells += [own.rival or "", times(own.rival, "decoding_rates")]
        cells += [times(own.rival, "prompt_rates"), f"{own.weight_bytes / 2**20:.0f}"]
        print("|", " | ".join(cells), "|", flush=True)


def describe(program: Path | None) -> str:
    if program is None:
        return "llama.cpp is left out: llama-bench is not on PATH, and --llama-bin was not given."
    sets = llama_bench.instruction_sets(program)
    if sets is None:
        return "llama.cpp's build does not say which instruction sets it uses."
    line = f"llama.cpp was built for: {', '.join(sets)}."
    if torch.cpu.get_capabilities().get("avx2") and "avx2" not in sets:
        line += " Without AVX2 it is far from its best: build it with -DGGML_NATIVE=ON."
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--bits", nargs="+", type=int, choices=[32, 8, 4], default=[32, 8, 4])
    parser.add_argument("--prompt", type=int, default=64, help="its length in tokens")
    parser.add_argument("--tokens", type=int, default=32, help="to decode in each turn")
    parser.add_argument("--sampling", action="store_true", help="also with top-p and a penalty")
    parser.add_argument("--batch", action="store_true", help=f"also {BATCH} prompts at once")
    parser.add_argument("--no-stock", action="store_true", help="leave stock out, which is slow")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=9, help="turns for each; at least 2")
    parser.add_argument("--llama-bin", help="the folder of llama-bench (default: search PATH)")
    options = parser.parse_args()
    if options.rounds < 2 or min(options.prompt, options.tokens) < 1:
        parser.error("--rounds must be at least 2, and --prompt and --tokens at least 1")
    found = shutil.which("llama-bench", path=options.llama_bin)
    if options.llama_bin and not found:
        parser.error(f"'{options.llama_bin}' holds no llama-bench")
    options.program = Path(found).resolve() if found else None

    torch.set_num_threads(options.threads)
    print(f"{machine(options.threads)}, torch {torch.__version__}")
    print(f"{options.tokens} tokens after a prompt of {options.prompt}.")
    print(describe(options.program))
    for name in options.models:
        show(name, *race(name, options))


if __name__ == "__main__":
    main()
