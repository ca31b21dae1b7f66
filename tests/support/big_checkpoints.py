"""Generates large Llama checkpoints, and measures their loading in a fresh process."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny_models import CONFIG

SHARDS = 8
SIZES = {
    "hidden_size": 1536,
    "intermediate_size": 3584,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "torch_dtype": "bfloat16",
}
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


def write_checkpoint(folder, *, layers, kind="safetensors", **changes):
    """Returns the weights' size in bytes. By default the vocabulary grows with the layers."""
    config = {
        **CONFIG,
        **SIZES,
        "num_hidden_layers": layers,
        "vocab_size": 1024 * layers,
        **changes,
    }
    (folder / "config.json").write_text(json.dumps(config))
    vocab, hidden, mlp = (config[f"{name}_size"] for name in ("vocab", "hidden", "intermediate"))
    keys = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    shapes = {
        "model.embed_tokens": (vocab, hidden),
        "lm_head": (vocab, hidden),
        "model.norm": (hidden,),
    }
    in_layer = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (hidden,)),
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (hidden, hidden)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (keys, hidden)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (mlp, hidden)),
        "mlp.down_proj": (hidden, mlp),
    }
    shapes |= {f"model.layers.{i}.{k}": v for i in range(layers) for k, v in in_layer.items()}
    noise = np.random.default_rng(0).normal(0, 0.02, 100_003).astype(ml_dtypes.bfloat16)
    files = {}
    for shard, names in enumerate(np.array_split(list(shapes), SHARDS)):
        tensors = {f"{name}.weight": np.resize(noise, shapes[name]) for name in names}
        if kind == "pt":
            import torch

            state = {
                k: torch.from_numpy(v.view("i2")).view(torch.bfloat16) for k, v in tensors.items()
            }
            torch.save(state, folder / f"part{shard}.bin")
        else:
            file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
            save_file(tensors, folder / file, {"format": "pt"})
            files |= dict.fromkeys(tensors, file)
            index = {"metadata": {}, "weight_map": files}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return 2 * sum(map(np.prod, shapes.values()))


def measure_load(folder, **options):
    command = [sys.executable, "-c", LOAD, folder, json.dumps(options)]
    return json.loads(subprocess.check_output(command))
