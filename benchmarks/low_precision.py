"""The RMS error of pretrained models in bf16 and fp16 on real inputs, over stock autocast's."""

import argparse
from collections import Counter
from collections.abc import Callable
from typing import Any

import real_inputs
import timm
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import intel_ext
from intel_ext import _C

Case = tuple[nn.Module, dict[str, Any]]


def _images(name: str) -> Case:
    return timm.create_model(name, pretrained=True), {"x": real_inputs.crops(8, seed=0)}


def _text(name: str, loader: Any, **arguments: Any) -> Case:
    text = " ".join(real_inputs.paragraphs()[:20])
    tokens = AutoTokenizer.from_pretrained(name)(text, truncation=True, max_length=128).input_ids
    model = loader.from_pretrained(name, dtype=torch.float32)
    return model, {"input_ids": torch.tensor([tokens]), **arguments}


def _speech(name: str) -> Case:
    """No installed package holds speech, so the encoder hears a rising tone with overtones."""
    from transformers import AutoFeatureExtractor

    seconds = torch.arange(8 * 16000) / 16000
    sound = sum((k * (600 + 200 * seconds) * seconds).sin() / k for k in range(1, 9)) / 4
    features = AutoFeatureExtractor.from_pretrained(name)(
        sound.numpy(), sampling_rate=16000, return_tensors="pt"
    )
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    prompt = torch.tensor([[50258, 50259, 50359, 50363, *range(400, 428)]])
    return model, {**features, "decoder_input_ids": prompt, "use_cache": False}


CASES: dict[str, Callable[[], Case]] = {
    "resnet18": lambda: _images("resnet18.a1_in1k"),
    "resnet50": lambda: _images("resnet50.a1_in1k"),
    "bert": lambda: _text("google-bert/bert-base-uncased", AutoModel),
    "whisper": lambda: _speech("openai/whisper-base"),
    "smollm2": lambda: _text(
        "HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM, use_cache=False
    ),
}


def _output(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    result = model(**inputs)
    return (result if torch.is_tensor(result) else result[0]).double()


def main() -> None:
    targets = [name for name, runs in _C.targets().items() if runs and name.startswith("avx")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16"])
    parser.add_argument("--targets", nargs="+", default=targets or [_C.active_target()])
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    print(
        "| Model | dtype | Target | Under autocast | dtype alone | Methods |\n" + "|---" * 6 + "|"
    )
    for name in options.models:
        stock, inputs = CASES[name]()
        exact = _output(stock.eval(), inputs)
        for dtype in (getattr(torch, word) for word in options.dtypes):
            with torch.autocast("cpu", dtype):
                stocks = (_output(stock, inputs) - exact).norm()
            model = intel_ext.optimize(stock, dtype=dtype)
            for target in options.targets:
                _C.select_target(target)
                with torch.autocast("cpu", dtype):
                    under = (_output(model, inputs) - exact).norm() / stocks
                alone = (_output(model, inputs) - exact).norm() / stocks
                methods = Counter(g.method for g in intel_ext.explain(model, **inputs).fused)
                cells = name, dtype, target, f"{under:.2f}", f"{alone:.2f}", dict(methods)
                print("", *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
