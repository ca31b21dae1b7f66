"""Generates large Llama checkpoints, and measures their loading in a fresh process."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny_models import CONFIG

HIDDEN, MLP, SHARDS = 1536, 3584, 8
LOAD = """
import importlib.util, json, re, sys, time
from pathlib import Path
from jax_engine import LLM

def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

folder, options = Path(sys.argv[1]), json.loads(sys.argv[2])
if any(folder.glob("*.bin")):
    import torch
before, start = status("VmRSS"), time.perf_counter()
llm = LLM(folder, skip_tokenizer_init=True, kv_cache_memory_bytes=2**26, **options)
seconds, weights = time.perf_counter() - start, llm.memory_plan.weight_bytes
peak = status("VmHWM")
print(json.dumps(dict(seconds=seconds, weight_bytes=weights, bytes_before=before, peak_bytes=peak)))
"""


def write_checkpoint(folder, *, layers, kind="safetensors"):
    """Returns the weights' size in bytes. The vocabulary grows with the layers."""
    vocab = 1024 * layers
    sizes = {"hidden_size": HIDDEN, "intermediate_size": MLP, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4}
    config = {**CONFIG, **sizes, **heads, "vocab_size": vocab, "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {
        "model.embed_tokens": (vocab, HIDDEN),
        "lm_head": (vocab, HIDDEN),
        "model.norm": (HIDDEN,),
    }
    in_layer = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (HIDDEN,)),
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (HIDDEN, HIDDEN)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (HIDDEN // 3, HIDDEN)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (MLP, HIDDEN)),
        "mlp.down_proj": (HIDDEN, MLP),
    }
    shapes |= {f"model.layers.{i}.{k}": v for i in range(layers) for k, v in in_layer.items()}
    noise = np.random.default_rng(0).normal(0, 0.02, 100_003).astype(ml_dtypes.bfloat16)
    for shard, names in enumerate(np.array_split(list(shapes), SHARDS)):
        tensors = {f"{name}.weight": np.resize(noise, shapes[name]) for name in names}
        if kind == "pt":
            import torch

            state = {
                k: torch.from_numpy(v.view("i2")).view(torch.bfloat16) for k, v in tensors.items()
            }
            torch.save(state, folder / f"part{shard}.bin")
        else:
            save_file(tensors, folder / f"part{shard}.safetensors")
    return 2 * sum(map(np.prod, shapes.values()))


def measure_load(folder, **options):
    command = [sys.executable, "-c", LOAD, folder, json.dumps(options)]
    return json.loads(subprocess.check_output(command))
