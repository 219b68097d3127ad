"""Fine-tunes a 4-bit language model with LoRA on a text, and saves the adapter."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import intel_ext
from intel_ext.quantization import WeightOnly


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="in UTF-8 (default: Python's language reference)")
    parser.add_argument("--bits", type=int, choices=[4, 8, 32], default=4)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--length", type=int, default=128, help="tokens in each step")
    parser.add_argument("--out", type=Path, default=Path("adapter"))
    options = parser.parse_args()

    text = options.text.read_text("utf-8-sig") if options.text else topics["specialnames"]
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    )
    if len(tokens) < 3 * options.length:
        parser.error(f"the text has {len(tokens)} tokens, and needs three times --length")
    held_out, tokens = tokens[None, -options.length :], tokens[: -options.length]

    torch.manual_seed(0)
    config = None if options.bits == 32 else WeightOnly(options.bits)
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, quantization_config=config
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=8, task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    model, optimizer = intel_ext.optimize(model, optimizer)

    for step in range(options.steps + 1):
        if step % 10 == 0 or step == options.steps:
            with torch.no_grad():
                loss = model.eval()(held_out, labels=held_out).loss
            print(f"step {step}: loss {loss:.3f} on held-out text", flush=True)
        if step < options.steps:
            start = int(torch.randint(len(tokens) - options.length, ()))
            batch = tokens[None, start : start + options.length]
            model.train()(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(options.out)
    print(f"saved the adapter in {options.out}")


if __name__ == "__main__":
    main()
