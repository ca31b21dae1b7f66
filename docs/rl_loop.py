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
from safetensors.numpy import load_file

from jax_engine import LLM, SamplingParams

PROMPT = "My favourite number is"
ROLLOUTS = SamplingParams(n=32, max_tokens=8, ignore_eos=True, logprobs=0)


class Attention(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, heads = config["hidden_size"], config["num_attention_heads"]
        size, settings = width // heads, {"use_bias": False, "rngs": rngs}
        self.q_proj = nnx.LinearGeneral(width, (heads, size), **settings)
        self.k_proj = nnx.LinearGeneral(width, (config["num_key_value_heads"], size), **settings)
        self.v_proj = nnx.LinearGeneral(width, (config["num_key_value_heads"], size), **settings)
        self.o_proj = nnx.LinearGeneral((heads, size), width, axis=(-2, -1), **settings)
        self.rope_base = config.get("rope_parameters", config)["rope_theta"]

    def __call__(self, x: jax.Array) -> jax.Array:  # [batch, length, hidden]
        q, k = self._rotate(self.q_proj(x)), self._rotate(self.k_proj(x))
        return self.o_proj(jax.nn.dot_product_attention(q, k, self.v_proj(x), is_causal=True))

    def _rotate(self, heads: jax.Array) -> jax.Array:  # [batch, length, heads, head_dim]
        size = heads.shape[3]
        frequencies = self.rope_base ** -(np.arange(0, size, 2) / size)
        angles = np.arange(heads.shape[1])[:, None, None] * frequencies
        (first, second), cos, sin = jnp.split(heads, 2, axis=3), np.cos(angles), np.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=3)


class Mlp(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.gate_proj = nnx.Linear(width, inner, use_bias=False, rngs=rngs)
        self.up_proj = nnx.Linear(width, inner, use_bias=False, rngs=rngs)
        self.down_proj = nnx.Linear(inner, width, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        self.self_attn, self.mlp = Attention(config, rngs), Mlp(config, rngs)
        self.input_layernorm, self.post_attention_layernorm = norm(config, rngs), norm(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Policy(nnx.Module):
    """A Llama with plain RoPE, of Flax's own layers. Its modules have Hugging Face's names."""

    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, vocab = config["hidden_size"], config["vocab_size"]
        self.embed_tokens, self.norm = nnx.Embed(vocab, width, rngs=rngs), norm(config, rngs)
        self.layers = nnx.List([Layer(config, rngs) for _ in range(config["num_hidden_layers"])])
        self.is_tied = config["tie_word_embeddings"]
        if not self.is_tied:
            self.lm_head = nnx.Linear(width, vocab, use_bias=False, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:  # [batch, length] -> [batch, length - 1]
        """The log-probability of each token after the first."""
        x = self.embed_tokens(ids[:, :-1])
        for layer in self.layers:
            x = layer(x)
        head = self.embed_tokens.attend if self.is_tied else self.lm_head
        logprobs = jax.nn.log_softmax(head(self.norm(x)))
        return jnp.take_along_axis(logprobs, ids[:, 1:, None], axis=2)[..., 0]


def norm(config: dict[str, Any], rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config["hidden_size"], epsilon=config["rms_norm_eps"], rngs=rngs)


def load_policy(config: dict[str, Any], file: Path) -> Policy:
    graph, state = nnx.split(nnx.eval_shape(lambda: Policy(config, nnx.Rngs(0))))
    tensors = {name.removeprefix("model."): each for name, each in load_file(file).items()}
    for (*module, kind), param in nnx.to_flat_state(state):
        values = tensors[".".join(map(str, module)) + ".weight"].astype(np.float32)
        param.set_value(jnp.asarray(values.T.reshape(param.shape) if kind == "kernel" else values))
    return nnx.merge(graph, state)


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
        policy = load_policy(llm.model_info.config, folder / "model.safetensors")
        optimizer = nnx.Optimizer(policy, optax.adam(learning_rate), wrt=nnx.Param)
        for _ in range(steps):
            [result] = llm.generate(PROMPT, ROLLOUTS, use_tqdm=False)
            ids = np.array([result.prompt_token_ids + each.token_ids for each in result.outputs])
            rewards = np.array([reward(each.text) for each in result.outputs])

            llm.sleep(level=2)
            logprobs = learn(
                policy, optimizer, ids, (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            )
            llm.update_weights(policy, mapping="flax")
            llm.wake_up()

            sampled = np.array([each.cumulative_logprob for each in result.outputs])
            yield rewards.mean(), abs(sampled - logprobs).max()


if __name__ == "__main__":
    [model] = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    files = ["*.json", "*.txt", "model.safetensors"]
    found = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files)
    for step, (mean, gap) in enumerate(train(Path(found), steps=12, learning_rate=3e-5)):
        print(f"step {step}: reward {mean:.3f}, log-probabilities within {gap:.1e}", flush=True)
