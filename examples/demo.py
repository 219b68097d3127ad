"""Pretrained ResNet-50 on a photograph and BERT on sentences, stock beside optimized.

The first run downloads both models from huggingface.co, about 540 MB.
"""

import statistics
import time
from collections.abc import Callable

import photograph
import timm
import torch
import transformers
from torch import Tensor, nn

import intel_ext

SENTENCES = [
    "The capital of France is [MASK].",
    "She poured the [MASK] into a cup and drank it while it was still hot.",
    "The orchestra fell silent as the [MASK] raised his baton.",
    "After the storm had passed, the fishermen took their [MASK] back out to sea.",
]


def compare(
    model: nn.Module, run: Callable[[nn.Module], Tensor], describe: Callable[[Tensor], str]
) -> None:
    contenders = {
        "stock": model,
        "optimized": intel_ext.optimize(model),
        "optimized bf16": intel_ext.optimize(model, dtype=torch.bfloat16),
    }
    logits = {name: run(contender) for name, contender in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(15):
        for name, contender in contenders.items():
            start = time.perf_counter()
            run(contender)
            times[name].append(time.perf_counter() - start)

    print(f"  {'':15}{'ms':>8}{'speed-up':>10}{'difference':>12}   predictions")
    for name in contenders:
        seconds = statistics.median(times[name])
        speedup = statistics.median(times["stock"]) / seconds
        difference = (logits[name] - logits["stock"]).abs().max() / logits["stock"].abs().max()
        print(
            f"  {name:15}{seconds * 1e3:8.1f}{speedup:9.2f}x{difference:12.1e}   "
            + describe(logits[name])
        )
    print()


def classify_a_photograph() -> None:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    image = photograph.prepare(model)
    labels = timm.data.ImageNetInfo()

    def describe(logits: Tensor) -> str:
        chances, classes = logits[0].softmax(0).topk(3)
        names = (labels.index_to_description(int(c)).split(",")[0] for c in classes)
        return ", ".join(
            f"{name} {chance:.1%}" for name, chance in zip(names, chances, strict=True)
        )

    print("ResNet-50 on a photograph of a cat (Stefan van der Walt, CC0, from scikit-image)")
    compare(model, lambda contender: contender(image), describe)


def fill_in_words() -> None:
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForMaskedLM.from_pretrained(name)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    masked = batch["input_ids"] == tokenizer.mask_token_id

    print("BERT, filling in a word", *SENTENCES, sep="\n    ")
    compare(
        model,
        lambda contender: contender(**batch).logits[masked],
        lambda logits: ", ".join(tokenizer.convert_ids_to_tokens(logits.argmax(1).tolist())),
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with torch.no_grad():
        classify_a_photograph()
        fill_in_words()
    print("The difference is the largest error in the logits, relative to stock's largest logit.")
