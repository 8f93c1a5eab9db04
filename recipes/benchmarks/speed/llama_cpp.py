"""One plain GPT-2 under llama.cpp: a yardstick of what one model costs.

Its own benchmark feeds it random tokens, so the weights may be random too. It writes and does not score.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

PROGRAM = "llama-batched-bench"


def is_installed() -> bool:
    return bool(shutil.which(PROGRAM))


def write_model(backbone: str, path: Path) -> None:
    """In float32, with the backbone's shape."""
    from gguf import GGUFWriter
    from transformers import AutoConfig

    config, random = AutoConfig.from_pretrained(backbone), np.random.default_rng(0)
    width, writer = config.n_embd, GGUFWriter(path, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(4 * width)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    block = {"attn_norm": (width,), "attn_qkv": (3 * width, width), "attn_output": (width, width)}
    block |= {"ffn_norm": (width,), "ffn_up": (4 * width, width), "ffn_down": (width, 4 * width)}
    layers = {f"blk.{n}.{name}": own for n in range(config.n_layer) for name, own in block.items()}
    shapes = {
        "token_embd.weight": (config.vocab_size, width),
        "position_embd.weight": (config.n_positions, width),
    }
    for name, shape in (layers | {"output_norm": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    for name, shape in shapes.items():
        writer.add_tensor(name, 0.02 * random.standard_normal(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds_a_prompt(model: Path, prompt: int, answer: int, batch_sizes: list[int], threads: int) -> float:
    """To read so many tokens and write so many, at the fastest batch size."""
    flags = {
        "-m": model,
        "-npp": prompt,
        "-ntg": answer,
        "-npl": ",".join(map(str, batch_sizes)),
        "-t": threads,
    }
    flags |= {"-c": max(batch_sizes) * (prompt + answer + 256), "--output-format": "jsonl"}
    command = [PROGRAM, *(str(word) for pair in flags.items() for word in pair)]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return min(own["t"] / own["pl"] for own in map(json.loads, re.findall(r'\{"n_kv_max".*\}', done.stdout)))
