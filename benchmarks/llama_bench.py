"""llama.cpp as a contender: a GGUF file with a model's shapes, and llama-bench's timing of it."""

import ctypes
import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from transformers import LlamaForCausalLM

# Both have groups of 32 weights with a 16-bit scale.
FORMATS = {8: GGMLQuantizationType.Q8_0, 4: GGMLQuantizationType.Q4_0}
# Speed does not depend on the values, so these few rows are repeated: gguf quantizes slowly.
ROWS = 64
INSTRUCTION_SETS = "sse3 avx2 avx_vnni avx512 avx512_vnni amx_int8 neon dotprod matmul_int8 sve"


def write_stand_in(model: LlamaForCausalLM, bits: int, file: Path) -> None:
    """Writes a file that is good for timing only: it has no vocabulary and the wrong weights."""
    config = model.config
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # A tied head is not listed, and llama.cpp then ties it too.
    for name, parameter in model.named_parameters():
        values, kind = parameter.detach().numpy(), None
        if values.ndim == 2:
            kind = FORMATS[8 if parameter is model.get_input_embeddings().weight else bits]
            rows = gguf.quants.quantize(values[:ROWS], kind)
            values = np.resize(rows, (len(values), rows.shape[1]))
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def instruction_sets(program: Path) -> list[str] | None:
    """What its kernels were compiled for. None if it is linked statically or picks at run time."""
    for folder in (program.parent, program.parent.parent / "lib"):
        if (file := folder / "libggml-cpu.so").exists():
            library = ctypes.CDLL(str(file))
            return [name for name in INSTRUCTION_SETS.split() if library[f"ggml_cpu_has_{name}"]()]
    return None


def rates(program: Path, file: Path, threads: int, prompt: int, tokens: int) -> tuple[float, float]:
    """Tokens per second of the prompt, and of decoding after it."""

    def rate(*test: object) -> float:
        command = [program, "-m", file, "-t", threads, "-ngl", 0, "-r", 1, "-o", "json", *test]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"llama-bench failed:\n{done.stderr}")
        return json.loads(done.stdout)[0]["avg_ts"]

    return rate("-p", prompt, "-n", 0), rate("-p", 0, "-d", prompt, "-n", tokens)
