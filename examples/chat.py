"""A chat whose answers stream to the terminal. Type a line, or pass lines as arguments."""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TextStreamer

import intel_ext
from intel_ext.quantization import WeightOnly

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("lines", nargs="*", help="what you say (default: read from the terminal)")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--bits", type=int, choices=[4, 8], default=8)
parser.add_argument("--tokens", type=int, default=200, help="the most in one answer")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
model = intel_ext.llm.optimize(model, quantization_config=WeightOnly(options.bits), inplace=True)

streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
cache, cached, messages = DynamicCache(config=model.config), [], []
print("Say something. Ctrl-D ends the chat.", file=sys.stderr)
for line in filter(str.strip, options.lines or sys.stdin):
    messages.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    # The cache spares reading the earlier turns again, if they still have the same tokens.
    if prompt.input_ids[0, : len(cached)].tolist() != cached:
        cache = DynamicCache(config=model.config)
    tokens = model.generate(**prompt, cache=cache, streamer=streamer, max_new_tokens=options.tokens)
    cached = tokens[0, :-1].tolist()
    answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
