"""Times a Llama of the same sizes in plain PyTorch, and prints JSON: each workload's step.

Usage: python -m tpu_tests.speed.baseline CONFIG_FILE [--cpu]

It has no paging and no scheduler. On a GPU, the work between the products is compiled, and a step
is one CUDA graph.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional

from tpu_tests.speed.workloads import RUNS, WORKLOADS

DEVICE = "cpu" if "--cpu" in sys.argv else "cuda"
fused = torch.compile(dynamic=True, disable=DEVICE == "cpu")


def noise(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) / shape[-1] ** 0.5


@fused
def add_and_norm(residual, update):
    total = residual + update
    return total, functional.rms_norm(total, total.shape[-1:])


@fused
def rotate(heads, cos, sin):
    left, right = heads.chunk(2, dim=-1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], dim=-1)


@fused
def gate(projected):
    gates, values = projected.chunk(2, dim=-1)
    return functional.silu(gates) * values


class Llama:
    def __init__(self, config):
        self.hidden, inner = config["hidden_size"], config["intermediate_size"]
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_dim = config.get("head_dim") or self.hidden // self.heads
        shapes = [
            ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden),
            (self.hidden, self.heads * self.head_dim),
            (2 * inner, self.hidden),
            (self.hidden, inner),
        ]
        self.layers = [
            [noise(*each) for each in shapes] for _ in range(config["num_hidden_layers"])
        ]
        self.head = noise(config["vocab_size"], self.hidden)

    def step_of(self, workload):
        """A function that runs one step."""
        requests, new = workload.requests, workload.tokens // workload.requests
        embedded, angles = noise(requests, new, self.hidden), noise(2, new, self.head_dim // 2)
        caches = [
            noise(2, requests, self.kv_heads, workload.context, self.head_dim) for _ in self.layers
        ]

        def step():
            residual, update = embedded, torch.zeros_like(embedded)
            for (qkv, out, gate_up, down), cache in zip(self.layers, caches, strict=True):
                residual, x = add_and_norm(residual, update)
                residual, x = add_and_norm(residual, self.attend(x @ qkv.T, angles, cache) @ out.T)
                update = gate(x @ gate_up.T) @ down.T
            return (add_and_norm(residual, update)[1][:, -1] @ self.head.T).argmax(dim=-1)

        return step

    def attend(
        self,
        projected,  # [requests, new, (heads + 2 * kv_heads) * head_dim]
        angles,  # [2, new, head_dim / 2]
        cache,  # [2, requests, kv_heads, context, head_dim]
    ):
        new, heads = (
            projected.shape[1],
            projected.unflatten(-1, (-1, self.head_dim)).transpose(1, 2),
        )
        rotated = rotate(heads[:, : -self.kv_heads], *angles)
        cache[0, :, :, -new:] = rotated[:, self.heads :]
        cache[1, :, :, -new:] = heads[:, -self.kv_heads :]
        out = functional.scaled_dot_product_attention(
            rotated[:, : self.heads], *cache, is_causal=new > 1, enable_gqa=True
        )
        return out.transpose(1, 2).flatten(2)


def seconds_of(step):
    step()
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()

        def step():
            graph.replay()
            torch.cuda.synchronize()

    def time_once():
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    return statistics.median([time_once() for _ in range(1 + 3 * RUNS)][1:])


@torch.no_grad()
def main():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        sys.exit("torch has no CUDA device here")
    model = Llama(json.loads(Path(sys.argv[1]).read_text()))
    seconds = {
        name: seconds_of(model.step_of(workload))
        for name, workload in WORKLOADS.items()
        if workload.top_p is None and workload.quantization is None
    }
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
