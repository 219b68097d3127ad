"""Races `generate` under llm.optimize against CTranslate2, from the input to the last token.

Each contender has its own process, and they take turns. The models are downloaded. In int8 we run
the config that docs/llm.md advises for the model, and CTranslate2 its "int8".
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from race import HERE, PAUSE_SECONDS, machine, ratio_quartiles
from real_inputs import sentences

MODELS = {
    "smollm2-135m": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "flan-t5-small": ("google/flan-t5-small", "AutoModelForSeq2SeqLM"),
    "whisper-base": ("openai/whisper-base", "AutoModelForSpeechSeq2Seq"),
}
PROMPT, TOKENS = 32, 32
WHISPER_START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

Run = Callable[[int], list[int]]  # from the number of beams to the new tokens


def _input(name: str) -> torch.Tensor:
    if name == "whisper-base":
        tone = torch.sin(torch.arange(30 * 16000) * 0.17).numpy()
        extractor = transformers.AutoFeatureExtractor.from_pretrained(MODELS[name][0])
        return extractor(tone, sampling_rate=16000, return_tensors="pt").input_features
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name][0])
    return tokenizer(" ".join(sentences(8, 0)), return_tensors="pt").input_ids[:, :PROMPT]


def ours(name: str, precision: str, folder: Path) -> Run:
    import intel_ext
    from intel_ext.quantization import Dynamic, WeightOnly

    source, maker = MODELS[name]
    model = getattr(transformers, maker).from_pretrained(source, dtype=torch.float32)
    input, is_speech = _input(name), name == "whisper-base"
    config = None if precision == "float32" else Dynamic() if is_speech else WeightOnly(8)
    model = intel_ext.llm.optimize(model, quantization_config=config, inplace=True)
    settings = {"language": "en"} if is_speech else {"attention_mask": torch.ones_like(input)}
    settings.update(min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
    return lambda beams: model.generate(input, num_beams=beams, **settings)[0, -TOKENS:].tolist()


def with_ctranslate2(name: str, precision: str, folder: Path) -> Run:
    import ctranslate2

    source, path = MODELS[name][0], str(folder / name)
    if not Path(path).exists():
        ctranslate2.converters.TransformersConverter(source).convert(path)
    settings = {"compute_type": precision, "intra_threads": torch.get_num_threads()}
    tokenizer, input = transformers.AutoTokenizer.from_pretrained(source), _input(name)
    if name == "whisper-base":
        whisper = ctranslate2.models.Whisper(path, **settings)
        sound = ctranslate2.StorageView.from_array(input.numpy())
        # It decodes half of `max_length`, and has no least length: the end is forbidden instead.
        limits = {"max_length": 2 * TOKENS, "suppress_tokens": [-1, tokenizer.eos_token_id]}
        return lambda beams: whisper.generate(sound, [WHISPER_START], beam_size=beams, **limits)[
            0
        ].sequences_ids[0]
    words = [tokenizer.convert_ids_to_tokens(input[0])]
    if name == "flan-t5-small":
        translator = ctranslate2.Translator(path, **settings)
        limits = {"min_decoding_length": TOKENS, "max_decoding_length": TOKENS}
        return lambda beams: tokenizer.convert_tokens_to_ids(
            translator.translate_batch(words, beam_size=beams, **limits)[0].hypotheses[0]
        )
    generator = ctranslate2.Generator(path, **settings)
    limits = {"min_length": TOKENS, "max_length": TOKENS, "include_prompt_in_result": False}
    return lambda beams: generator.generate_batch(words, beam_size=beams, **limits)[
        0
    ].sequences_ids[0]


_run: Run


def start(make: Callable[..., Run], *arguments: Any) -> None:
    global _run
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _run = make(*arguments)


def take_turn(beams: int) -> tuple[float, list[int]]:
    began = time.perf_counter()
    tokens = _run(beams)
    return time.perf_counter() - began, tokens


def race(name: str, precision: str, options: argparse.Namespace) -> None:
    spawn = multiprocessing.get_context("spawn")
    workers = [
        ProcessPoolExecutor(1, spawn, start, (make, name, precision, options.folder))
        for make in (ours, with_ctranslate2)
    ]
    for beams in options.beams:
        texts = [done.result()[1] for done in [w.submit(take_turn, beams) for w in workers]]
        if any(len(text) != TOKENS for text in texts):
            raise SystemExit(f"{name} made {[*map(len, texts)]} tokens, and not {TOKENS}")
        turns: list[list[float]] = [[], []]
        for _ in range(options.rounds):
            for times, worker in zip(turns, workers, strict=True):
                time.sleep(PAUSE_SECONDS)
                times.append(worker.submit(take_turn, beams).result()[0])
        ratio = "{1:.2f} ({0:.2f} to {2:.2f})".format(*ratio_quartiles(turns[1], turns[0]))
        same = sum(a == b for a, b in zip(*texts, strict=True))
        figures = f"{statistics.median(turns[0]) * 1e3:.0f} | {ratio} | {same}"
        print(f"| {name} | {precision} | {beams} | {figures} |", flush=True)
    for worker in workers:
        worker.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--precisions", nargs="+", choices=["float32", "int8"], default=["float32", "int8"]
    )
    parser.add_argument("--beams", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--rounds", type=int, default=9, help="turns for each; at least 2")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build/race/ctranslate2")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"{machine(torch.get_num_threads())}, {TOKENS} new tokens\n")
    print("| model | precision | beams | ours, ms | CTranslate2 over that | equal tokens |")
    print("|---|---|---|---|---|---|")
    for name in options.models:
        for precision in options.precisions:
            race(name, precision, options)


if __name__ == "__main__":
    main()
