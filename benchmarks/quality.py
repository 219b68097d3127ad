"""Measures how much quantization changes the answers of pretrained models on real inputs."""

import argparse
import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator

import gguf
import real_inputs
import timm
import torch
from llama_bench import FORMATS
from race import machine
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import intel_ext
from intel_ext.quantization import Dynamic, SmoothQuant, Static, WeightOnly

LANGUAGE_MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
BATCH = 8
CALIBRATION_SAMPLES = 64
WINDOW = 512  # tokens, as in llama.cpp's own measure of perplexity
PROMPTS = 3


def _heading(*cells: str) -> None:
    print(f"\n| {' | '.join(cells)} |\n|{'---|' * len(cells)}")


def _row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def top1(options: argparse.Namespace) -> None:
    name = "resnet50.a1_in1k"
    model = timm.create_model(name, pretrained=True).eval()
    crops = real_inputs.crops(options.crops, seed=0)
    calibration = real_inputs.crops(CALIBRATION_SAMPLES, seed=1).split(BATCH)

    def logits(classifier: nn.Module) -> Tensor:
        return torch.cat([classifier(batch) for batch in crops.split(BATCH)])

    chances, expected = logits(model).softmax(1).max(1)
    confident = chances >= options.confidence
    _heading(
        f"{name}: fp32's top-1 is kept",
        f"of {confident.sum()} crops where fp32 gives it {options.confidence:.0%} or more",
        f"of all {len(crops)}",
    )
    for observer in ("histogram", "minmax"):
        quantized = intel_ext.quantize(model, Static(observer=observer), calibration=calibration)
        kept = (logits(quantized).argmax(1) == expected).float()
        _row(f"static, {observer}", f"{kept[confident].mean():.1%}", f"{kept.mean():.1%}")


def embeddings(options: argparse.Namespace) -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    sentences = real_inputs.sentences(CALIBRATION_SAMPLES + options.sentences, seed=0)
    batches = [
        dict(tokenizer(sentences[start : start + BATCH], padding=True, return_tensors="pt"))
        for start in range(0, len(sentences), BATCH)
    ]
    split = CALIBRATION_SAMPLES // BATCH
    calibration, batches = batches[:split], batches[split:]

    def embed(encoder: nn.Module) -> Tensor:
        # The model's pooling is a mean over tokens; a cosine cannot tell that from the sum.
        masked = (encoder(**b).last_hidden_state * b["attention_mask"][..., None] for b in batches)
        return torch.cat([states.sum(1) for states in masked])

    expected = embed(model)
    _heading(f"{name}: cosine with fp32", f"mean of {len(expected)} sentences", "lowest")
    for label, config, samples in (
        ("dynamic", Dynamic(), None),
        ("static, histogram", Static(observer="histogram"), calibration),
        ("static, minmax", Static(observer="minmax"), calibration),
        ("SmoothQuant", SmoothQuant(alpha=0.5), calibration),
        ("int8 weights", WeightOnly(bits=8, group_size=32), None),
        ("int4 weights", WeightOnly(bits=4, group_size=32), None),
    ):
        quantized = intel_ext.quantize(model, config, calibration=samples)
        cosines = functional.cosine_similarity(embed(quantized), expected)
        _row(label, f"{cosines.mean():.4f}", f"{cosines.min():.4f}")


def rounded_as_q4_0(model: nn.Module) -> nn.Module:
    """An fp32 copy with llama.cpp's weights: Q4_0 in the layers, Q8_0 in the token embedding."""
    model = copy.deepcopy(model)
    embedding = model.get_input_embeddings().weight
    weights = [(embedding, FORMATS[8])]
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D) and module.weight is not embedding:
            # Groups run along the input axis, which Conv1D has first.
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            weights.append((weight, FORMATS[4]))
    for weight, kind in weights:
        blocks = gguf.quants.quantize(weight.detach().contiguous().numpy(), kind)
        weight.detach().copy_(torch.from_numpy(gguf.quants.dequantize(blocks, kind)))
    return model


def _language_models() -> Iterator[tuple[str, nn.Module, AutoTokenizer]]:
    for name in LANGUAGE_MODELS:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        yield name, model, AutoTokenizer.from_pretrained(name)


def perplexity_of(model: nn.Module, tokens: Tensor) -> float:
    losses = []
    for window in tokens.split(WINDOW):
        logits = model(window[None], use_cache=False).logits[0]
        losses.append(functional.cross_entropy(logits[:-1], window[1:], reduction="none"))
    return math.exp(torch.cat(losses).mean())


def perplexity(options: argparse.Namespace) -> None:
    text = "\n".join(real_inputs.paragraphs())
    for name, model, tokenizer in _language_models():
        tokens = torch.tensor(tokenizer(text, verbose=False).input_ids[: options.tokens])
        _heading(name, f"perplexity on {len(tokens)} tokens", "rise")
        expected = perplexity_of(model, tokens)
        _row("stock fp32", f"{expected:.3f}", "")
        other = torch.tensor(tokenizer(real_inputs.other_prose(), verbose=False).input_ids)
        batches = [window[None] for window in other[: 2 * WINDOW].split(WINDOW)]
        for label, config, samples in (
            ("Dynamic", Dynamic(), None),
            ("Static", Static(), batches),
            ("SmoothQuant", SmoothQuant(), batches),
            ("8-bit weights", WeightOnly(8), None),
            ("4-bit weights", WeightOnly(4), None),
            ("Q4_0 weights", None, None),
        ):
            quantized = (
                intel_ext.quantize(model, config, samples) if config else rounded_as_q4_0(model)
            )
            found = perplexity_of(quantized, tokens)
            forms = (
                Counter(q.scheme for q in intel_ext.explain(quantized).quantized) if samples else {}
            )
            label += "".join(f", {count} {form}" for form, count in forms.items())
            _row(label, f"{found:.3f}", f"{found / expected - 1:+.2%}")


def greedy(options: argparse.Namespace) -> None:
    _heading("greedy text in fp32", "prompts on which it equals stock's", "tokens compared")
    for name, model, tokenizer in _language_models():
        ours = intel_ext.llm.optimize(model)
        same = compared = 0
        for sentence in real_inputs.sentences(PROMPTS, seed=0):
            call = {
                **tokenizer(sentence, return_tensors="pt"),
                "do_sample": False,
                # A chat model would stop at once after a whole sentence.
                "min_new_tokens": options.new_tokens,
                "max_new_tokens": options.new_tokens,
                "pad_token_id": tokenizer.eos_token_id,
            }
            expected = model.generate(**call)
            same += torch.equal(ours.generate(**call), expected)
            compared += expected.numel() - call["input_ids"].numel()
        _row(name, f"{same} of {PROMPTS}", str(compared))


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    part.__name__: part for part in (top1, embeddings, perplexity, greedy)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--crops", type=int, default=384, help="for top1")
    parser.add_argument(
        "--confidence", type=float, default=0.5, help="for top1: fp32's least probability"
    )
    parser.add_argument("--sentences", type=int, default=256, help="for embeddings")
    parser.add_argument("--tokens", type=int, default=3072, help="for perplexity")
    parser.add_argument("--new-tokens", type=int, default=48, help="for greedy, after each prompt")
    options = parser.parse_args()
    print(f"{machine(torch.get_num_threads())}, torch {torch.__version__}")
    with torch.no_grad():
        for part in options.parts:
            PARTS[part](options)


if __name__ == "__main__":
    main()
