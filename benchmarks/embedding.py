"""Races sentence-transformers on texts of mixed length against CTranslate2, tokenizer included.

Each contender has its own process, and they take turns. The models are downloaded.
"""

import argparse
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from race import HERE, PAUSE_SECONDS, machine, ratio_quartiles
from real_inputs import sentences

MODELS = {
    "embedding": "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
QUERY = "How is a name looked up in an enclosing scope?"
BATCH = 32

Run = Callable[[list[str]], torch.Tensor]


def with_torch(task: str, precision: str, is_ours: bool) -> Run:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    import intel_ext

    model: Any = (SentenceTransformer if task == "embedding" else CrossEncoder)(
        MODELS[task], device="cpu"
    )
    if is_ours and precision == "int8":
        intel_ext.quantize(model, intel_ext.quantization.Dynamic(), inplace=True, skip_padding=True)
    elif is_ours:
        intel_ext.optimize(model, inplace=True, skip_padding=True)
    if task == "embedding":
        return lambda texts: model.encode(texts, batch_size=BATCH, convert_to_tensor=True)
    return lambda texts: model.predict(
        [(QUERY, t) for t in texts], batch_size=BATCH, convert_to_tensor=True
    )


def with_ctranslate2(task: str, precision: str, folder: Path) -> Run:
    import ctranslate2
    import numpy as np
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    if not (folder / task).exists():
        ctranslate2.converters.TransformersConverter(MODELS[task]).convert(str(folder / task))
    encoder = ctranslate2.Encoder(
        str(folder / task), compute_type=precision, intra_threads=torch.get_num_threads()
    )
    tokenizer = AutoTokenizer.from_pretrained(MODELS[task])

    def embed(texts: list[str]) -> torch.Tensor:
        ids = tokenizer(texts, truncation=True, max_length=256).input_ids
        rows = np.asarray(encoder.forward_batch(ids).last_hidden_state)
        means = np.stack(
            [own[: len(tokens)].mean(0) for own, tokens in zip(rows, ids, strict=True)]
        )
        return torch.from_numpy(means / np.linalg.norm(means, axis=1, keepdims=True))

    if task == "embedding":
        return embed
    head = AutoModelForSequenceClassification.from_pretrained(MODELS[task]).classifier
    weight, bias = head.weight.detach().numpy()[0], head.bias.item()

    def score(texts: list[str]) -> torch.Tensor:
        pairs = tokenizer([QUERY] * len(texts), texts, truncation=True)
        found = encoder.forward_batch(pairs.input_ids, token_type_ids=pairs.token_type_ids)
        return torch.from_numpy(np.asarray(found.pooler_output) @ weight + bias)

    return score


_run: Run


def start(name: str, task: str, precision: str, folder: Path) -> None:
    global _run
    if name == "ctranslate2":
        _run = with_ctranslate2(task, precision, folder)
    else:
        _run = with_torch(task, precision, name == "intel_ext")


def take_turn(texts: list[str]) -> tuple[float, list[Any]]:
    began = time.perf_counter()
    result = _run(texts)
    return time.perf_counter() - began, result.tolist()


def batches(count: int) -> list[list[str]]:
    """No two have the same lengths. A text is one to four sentences."""
    pool, chance = sentences(512, 0), random.Random(0)
    return [
        [" ".join(chance.sample(pool, chance.randint(1, 4))) for _ in range(BATCH)]
        for _ in range(count)
    ]


def race(task: str, precision: str, options: argparse.Namespace) -> str:
    spawn = multiprocessing.get_context("spawn")
    workers = {
        name: ProcessPoolExecutor(1, spawn, start, (name, task, precision, options.folder))
        for name in ("stock", "intel_ext", "ctranslate2")
    }
    turns: dict[str, list[float]] = {name: [] for name in workers}
    for texts in batches(options.rounds + 2):
        answers = {}
        for name, worker in workers.items():
            time.sleep(PAUSE_SECONDS)
            seconds, answer = worker.submit(take_turn, texts).result()
            turns[name].append(seconds)
            answers[name] = torch.tensor(answer)
            error = (answers[name] - answers["stock"]).norm() / answers["stock"].norm()
            if not error < (0.25 if precision == "int8" else 1e-4):
                raise SystemExit(f"{name} in {precision} differs from stock by {error:.1e}")
    for worker in workers.values():
        worker.shutdown()
    ours = turns["intel_ext"][2:]
    peers = (ratio_quartiles(turns[name][2:], ours) for name in ("stock", "ctranslate2"))
    figures = " | ".join("{1:.2f} ({0:.2f} to {2:.2f})".format(*q) for q in peers)
    return f"| {task} | {precision} | {statistics.median(ours) * 1e3:.0f} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--precisions", nargs="+", choices=["float32", "int8"], default=["float32", "int8"]
    )
    parser.add_argument("--rounds", type=int, default=9, help="turns for each; at least 2")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build/race/ctranslate2")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"{machine(torch.get_num_threads())}\n")
    print("| task | precision | ours, ms | stock fp32 over that | CTranslate2 over that |")
    print("|---|---|---|---|---|")
    for task in options.tasks:
        for precision in options.precisions:
            print(race(task, precision, options), flush=True)


if __name__ == "__main__":
    main()
