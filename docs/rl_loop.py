"""Teaches a small Llama to write digits, with REINFORCE. The engine and the trainer share a device.

python docs/rl_loop.py [MODEL]
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import snapshot_download
from safetensors.flax import load_file

from jax_engine import LLM, SamplingParams

PROMPT = "My favourite number is"
ROLLOUTS = SamplingParams(n=32, max_tokens=8, ignore_eos=True, logprobs=0)


class Policy(nnx.Module):
    """A Llama with plain RoPE. Its parameters have Hugging Face's names, as the engine wants."""

    def __init__(self, config: dict[str, Any], tensors: dict[str, jax.Array]) -> None:
        self.layers, self.eps = config["num_hidden_layers"], config["rms_norm_eps"]
        self.head_dim = config["hidden_size"] // config["num_attention_heads"]
        self.rope_base = config.get("rope_parameters", config)["rope_theta"]
        self.head = "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens"
        self.weights = nnx.Dict(
            {name: nnx.Param(each.astype(jnp.float32)) for name, each in tensors.items()}
        )

    def __call__(self, ids: jax.Array) -> jax.Array:  # [batch, length] -> [batch, length - 1]
        """The log-probability of each token after the first."""
        x = self.weights["model.embed_tokens.weight"][ids[:, :-1]]
        for number in range(self.layers):
            layer = f"model.layers.{number}."
            x += self._attend(layer + "self_attn.", self._norm(layer + "input_layernorm", x))
            x += self._feed(layer + "mlp.", self._norm(layer + "post_attention_layernorm", x))
        logprobs = jax.nn.log_softmax(self._linear(self.head, self._norm("model.norm", x)))
        return jnp.take_along_axis(logprobs, ids[:, 1:, None], axis=2)[..., 0]

    def _attend(self, name: str, x: jax.Array) -> jax.Array:
        shape = *x.shape[:2], -1, self.head_dim
        q, k, v = (self._linear(f"{name}{each}_proj", x).reshape(shape) for each in "qkv")
        out = jax.nn.dot_product_attention(self._rotate(q), self._rotate(k), v, is_causal=True)
        return self._linear(name + "o_proj", out.reshape(x.shape))

    def _feed(self, name: str, x: jax.Array) -> jax.Array:
        gate, up = (self._linear(f"{name}{each}_proj", x) for each in ("gate", "up"))
        return self._linear(name + "down_proj", jax.nn.silu(gate) * up)

    def _rotate(self, heads: jax.Array) -> jax.Array:  # [batch, length, heads, head_dim]
        frequencies = self.rope_base ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        angles = np.arange(heads.shape[1])[:, None, None] * frequencies
        (first, second), cos, sin = jnp.split(heads, 2, axis=3), np.cos(angles), np.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=3)

    def _linear(self, name: str, x: jax.Array) -> jax.Array:
        return x @ self.weights[f"{name}.weight"][...].T

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        unit = x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + self.eps)
        return unit * self.weights[f"{name}.weight"][...]


@nnx.jit(donate_argnums=(0, 1))
def learn(
    policy: Policy,
    optimizer: nnx.Optimizer,
    ids: jax.Array,  # [rollouts, length]
    advantages: jax.Array,  # [rollouts]
) -> jax.Array:  # [rollouts]: their log-probabilities before this step
    def loss(policy: Policy) -> tuple[jax.Array, jax.Array]:
        logprobs = policy(ids)[:, -ROLLOUTS.max_tokens :].sum(axis=1)
        return -(advantages * logprobs).mean(), logprobs

    gradients, logprobs = nnx.grad(loss, has_aux=True)(policy)
    optimizer.update(policy, gradients)
    return logprobs


def reward(text: str) -> float:
    return sum(character in "0123456789" for character in text) / max(len(text), 1)


def train(folder: Path, steps: int, learning_rate: float) -> Iterator[tuple[float, float]]:
    """Yields each step's mean reward, and how far the engine's policy was from the trainer's."""
    # The pool's size is set, so that it leaves room for the trainer's own arrays.
    with LLM(folder, dtype="float32", kv_cache_memory_bytes=2**27, max_model_len=64) as llm:
        policy = Policy(llm.model_info.config, load_file(folder / "model.safetensors"))
        optimizer = nnx.Optimizer(policy, optax.adam(learning_rate), wrt=nnx.Param)
        for _ in range(steps):
            [result] = llm.generate(PROMPT, ROLLOUTS, use_tqdm=False)
            ids = np.array([result.prompt_token_ids + each.token_ids for each in result.outputs])
            rewards = np.array([reward(each.text) for each in result.outputs])

            llm.sleep(level=2)
            logprobs = learn(
                policy, optimizer, ids, (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            )
            llm.update_weights(nnx.state(policy.weights))
            llm.wake_up()

            sampled = np.array([each.cumulative_logprob for each in result.outputs])
            yield rewards.mean(), abs(sampled - logprobs).max()


if __name__ == "__main__":
    [model] = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    files = ["*.json", "*.txt", "model.safetensors"]
    found = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files)
    for step, (mean, gap) in enumerate(train(Path(found), steps=12, learning_rate=3e-5)):
        print(f"step {step}: reward {mean:.3f}, log-probabilities within {gap:.1e}", flush=True)
