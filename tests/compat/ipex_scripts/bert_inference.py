"""Runs the BERT in a folder as a user of IPEX would, and saves each mode's output to a file."""

import sys

import intel_extension_for_pytorch as ipex
import torch
from transformers import BertModel

original = BertModel.from_pretrained(sys.argv[1]).eval()
data = torch.arange(32).view(2, 16)

results = {}
for dtype in (torch.float32, torch.bfloat16):
    model = ipex.optimize(original, dtype=dtype)
    with torch.no_grad(), torch.cpu.amp.autocast(enabled=dtype == torch.bfloat16):
        results[dtype, "imperative"] = model(data)["pooler_output"]
        model = torch.jit.trace(model, (data,), check_trace=False, strict=False)
        model = torch.jit.freeze(model)
        for _ in range(3):
            results[dtype, "torchscript"] = model(data)["pooler_output"]
        assert "intel_ext::linear" in str(model.graph)

torch.save(results, sys.argv[2])
