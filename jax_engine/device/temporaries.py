"""Estimates the temporaries of an engine's largest program, without compiling it.

The factors count the float32 arrays that the TPU and CPU compilers keep alive at once. The tests
compare them with each compiler's own analysis.
"""

import jax

from jax_engine.device.programs import SCORE_ROWS
from jax_engine.device.sampler import Sampler
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.parts import Parts
from jax_engine.models_flax.recipes import MatrixRecipe
from jax_engine.models_flax.stack import LayerStack
from jax_engine.pallas_kernels.matmul.xla import XlaMatmul
from jax_engine.pallas_kernels.numerics import ceil_div
from jax_engine.scheduling.scheduler import Limits

_SAMPLER_COPIES = 8.3  # Of the logits that the sampler takes at once.
_SCORER_COPIES = 3
_SMALL_ARRAYS = 4 * 2**20


def temporary_bytes(
    parts: Parts, model: Decoder, limits: Limits, sampler: Sampler, *, is_cpu: bool
) -> int:
    trunk = max(_layer_bytes(parts, stack, limits.max_tokens, is_cpu) for stack in model.stacks)
    spec = parts.spec
    trunk += 4 * limits.max_tokens * 3 * spec.num_layers * spec.layer_input_size

    # Prompt log-probabilities are computed SCORE_ROWS at a time, however long the prompt is.
    rows, scored = limits.max_seqs, min(SCORE_ROWS, limits.max_tokens)
    sampling = _SAMPLER_COPIES * rows
    if sampler.rows_at_once is not None:
        sampling = 2 * rows + _SAMPLER_COPIES * min(rows, sampler.rows_at_once)
    heads = 4 * spec.vocab_size * max(sampling, _SCORER_COPIES * scored)
    heads += 16 * sampler.max_logprobs * max(rows, scored)
    if spec.pooler is not None:
        heads = 4 * (2 * spec.hidden_size + rows) * limits.max_tokens
    return int(max(trunk, heads)) + _widened_bytes(model) + _SMALL_ARRAYS


def _layer_bytes(parts: Parts, stack: LayerStack, tokens: int, is_cpu: bool) -> float:
    shape, hidden = stack.specs[0].shape, parts.spec.hidden_size
    # A CPU also writes out each array that one of its kernels reads.
    copies = 3.2 if is_cpu else 2
    feeding = copies * ceil_div(shape.mlp_size, parts.devices)
    if experts := shape.experts:
        inner = experts.size if parts.whole_experts else ceil_div(experts.size, parts.devices)
        each = copies * inner + 2 * hidden
        feeding = max(feeding, experts.chosen * each)
    queries, keys = (axis.local_size * max(shape.head_dim, 128) for axis in parts.heads(shape))
    attending = 1.5 * copies * (queries + 2 * keys)

    recipes = jax.tree.leaves(stack)
    gathered = max(getattr(recipe, "activations", parts.hidden).size for recipe in recipes)
    per_token = max(feeding, attending) + 2.3 * hidden + gathered
    fetched = sum(recipe.device_bytes for recipe in recipes if recipe.on_host)
    return 4 * tokens * per_token + fetched // len(stack.numbers)


def _widened_bytes(model: Decoder) -> int:
    """XLA widens a piece of a quantized weight in memory."""
    kernels = (each.kernel for each in jax.tree.leaves(model) if isinstance(each, MatrixRecipe))
    pieces = (k.piece_elements for k in kernels if isinstance(k, XlaMatmul) and k.quantization)
    return 4 * max(pieces, default=0)
