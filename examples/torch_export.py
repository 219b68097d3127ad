"""Export an optimized model to .pt2 and to ONNX, and optimize a loaded .pt2."""

import tempfile
from pathlib import Path

import onnxruntime
import photograph
import torch

import intel_ext

model, image, _ = photograph.load(__doc__)
optimized = intel_ext.optimize(model)

with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    photograph.show("stock", model(image))

    # The file holds stock ops, and so opens without intel_ext.
    torch.export.save(torch.export.export(optimized, (image,)), Path(folder, "model.pt2"))
    program = torch.export.load(Path(folder, "model.pt2"))
    photograph.show("loaded .pt2, optimized", intel_ext.optimize(program)(image))

    torch.onnx.export(optimized, (image,), Path(folder, "model.onnx"), verbose=False)
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
    (logits,) = session.run(None, {session.get_inputs()[0].name: image.numpy()})
    photograph.show("ONNX Runtime", torch.from_numpy(logits))
