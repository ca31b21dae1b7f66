"""Times rollouts for Tunix beside its own sampler, on a random Qwen 3 of SmolLM2-135M's sizes."""

import statistics
import time

import jax
import numpy as np
from flax import nnx
from transformers import AutoTokenizer
from tunix.models.qwen3.model import ModelConfig, Qwen3
from tunix.rl.rollout.base_rollout import BaseRollout, CacheConfig, RolloutConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

from jax_engine.tunix import JaxEngineRollout

PROMPTS, GENERATIONS, PROMPT_TOKENS, NEW_TOKENS = 4, 4, 64, 64
SIZES = {"num_layers": 30, "num_kv_heads": 3, "head_dim": 64}
WIDTHS = {"vocab_size": 49152, "embed_dim": 576, "hidden_dim": 1536, "num_heads": 9}


def seconds(rollout: BaseRollout, turn: int) -> float:
    texts = [f"{turn} {number}" + " word" * (PROMPT_TOKENS - 8) for number in range(PROMPTS)]
    start = time.perf_counter()
    rollout.generate([each for each in texts for _ in range(GENERATIONS)], config)
    return time.perf_counter() - start


tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
config = RolloutConfig(
    max_tokens_to_generate=NEW_TOKENS, max_prompt_length=PROMPT_TOKENS, eos_tokens=[3]
)
with jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("fsdp", "tp")) as mesh:
    own = ModelConfig(**SIZES, **WIDTHS, rope_theta=10**6, norm_eps=1e-5, use_tied_embedding=True)
    actor = Qwen3(own, rngs=nnx.Rngs(0))
    vanilla = VanillaRollout(actor, tokenizer, CacheConfig(PROMPT_TOKENS + NEW_TOKENS, **SIZES))
    rollouts = JaxEngineRollout(actor, tokenizer, mesh, config), vanilla
    _, *turns = [[seconds(each, turn) for each in rollouts] for turn in range(4)]
ours, theirs = map(statistics.median, zip(*turns, strict=True))
print(f"ours {ours:.2f} s; Tunix's sampler {theirs:.2f} s; ratio {theirs / ours:.2f}")
