"""Transcribes a sound file with Whisper in int8. Reading the file needs ffmpeg."""

import argparse
import time

import torch
from transformers import pipeline

import intel_ext
from intel_ext.quantization import Dynamic

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="of any length (default: five seconds of a tone)")
parser.add_argument("--model", default="openai/whisper-base")
options = parser.parse_args()

listen = pipeline("automatic-speech-recognition", options.model, dtype=torch.float32, device="cpu")
intel_ext.llm.optimize(listen.model, quantization_config=Dynamic(), inplace=True)

sound = options.file or torch.sin(torch.arange(5 * 16000) * 0.17).numpy()
start = time.perf_counter()
result = listen(sound, return_timestamps=True, generate_kwargs={"num_beams": 1})
for chunk in result["chunks"]:
    print(f"{chunk['timestamp'][0]:7.2f} s {chunk['text']}")
print(f"Transcribed in {time.perf_counter() - start:.1f} s")
