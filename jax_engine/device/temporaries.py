"""Estimates the temporaries of an engine's largest program, without compiling it.

The factors count the float32 arrays that a compiler keeps alive at once. The tests compare them
with each compiler's own analysis.
"""

import jax
from flax import nnx

from jax_engine.device.programs import SCORE_ROWS
from jax_engine.device.sampler import Sampler
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.parts import Parts
from jax_engine.models_flax.recipes import MatrixRecipe
from jax_engine.models_flax.stack import LayerStack
from jax_engine.pallas_kernels.attention.gpu import GpuAttention
from jax_engine.pallas_kernels.attention.gpu_tiles import ROWS
from jax_engine.pallas_kernels.matmul.gpu import GpuMatmul
from jax_engine.pallas_kernels.matmul.xla import XlaMatmul
from jax_engine.pallas_kernels.numerics import ceil_div
from jax_engine.scheduling.scheduler import Limits

# Of the logits that the sampler takes at once. A TPU's is an upper limit; see docs/hardware.md.
_SAMPLER_COPIES = {"cpu": 8.3, "tpu": 8.3, "gpu": 3.05}
_SCORER_COPIES = 3
_SMALL_ARRAYS = 4 * 2**20
_CUBLAS_WORKSPACE = 32 * 2**20


def temporary_bytes(
    parts: Parts, model: Decoder, limits: Limits, sampler: Sampler, platform: str
) -> int:
    trunk = max(_layer_bytes(parts, stack, limits, platform) for stack in model.stacks)
    spec = parts.spec
    trunk += 4 * limits.max_tokens * 3 * spec.num_layers * spec.layer_input_size
    trunk += _CUBLAS_WORKSPACE * (platform == "gpu")

    # Prompt log-probabilities are computed SCORE_ROWS at a time, however long the prompt is.
    rows, scored = limits.max_seqs, min(SCORE_ROWS, limits.max_tokens)
    copies = _SAMPLER_COPIES.get(platform, max(_SAMPLER_COPIES.values()))
    sampling = copies * rows
    if sampler.rows_at_once is not None:
        sampling = 2 * rows + copies * min(rows, sampler.rows_at_once)
    heads = 4 * spec.vocab_size * max(sampling, _SCORER_COPIES * scored)
    heads += 16 * sampler.max_logprobs * max(rows, scored)
    if spec.pooler is not None:
        heads = 4 * (2 * spec.hidden_size + rows) * limits.max_tokens
    heads += _widened_bytes(model.output_head, max(rows, scored))
    return int(max(trunk, heads)) + _SMALL_ARRAYS


def _layer_bytes(parts: Parts, stack: LayerStack, limits: Limits, platform: str) -> float:
    shape, hidden, tokens = stack.specs[0].shape, parts.spec.hidden_size, limits.max_tokens
    # A CPU also writes out each array that one of its kernels reads.
    is_float32_gpu = platform == "gpu" and parts.matmul.dtype.itemsize == 4
    copies = 3.2 if platform == "cpu" or is_float32_gpu else 2
    feeding = copies * ceil_div(shape.mlp_size, parts.devices)
    if experts := shape.experts:
        inner = experts.size if parts.whole_experts else ceil_div(experts.size, parts.devices)
        each = copies * inner + 2 * hidden
        feeding = max(feeding, experts.chosen * each)
    heads, kv_heads = (axis.local_size for axis in parts.heads(shape))
    width = max(shape.head_dim, 128)
    attending = 1.5 * copies * (heads + 2 * kv_heads) * width
    if isinstance(parts.attention, GpuAttention):  # Each work item writes a whole tile.
        items = limits.max_seqs * kv_heads + parts.attention.gpu.thread_blocks
        attending += items * ROWS * width / tokens

    recipes = jax.tree.leaves(stack)
    gathered = max(getattr(recipe, "activations", parts.hidden).size for recipe in recipes)
    per_token = max(feeding, attending) + 2.3 * hidden + gathered
    fetched = sum(recipe.device_bytes for recipe in recipes if recipe.on_host)
    return 4 * tokens * per_token + fetched // len(stack.numbers) + _widened_bytes(stack, tokens)


def _widened_bytes(module: nnx.Module, rows: int) -> int:
    """Of the quantized weights that a product widens in memory."""

    def widened(recipe: MatrixRecipe) -> int:
        kernel = recipe.kernel
        if isinstance(kernel, GpuMatmul):
            is_whole = not kernel.uses_kernel(rows)
            return is_whole * recipe.outputs * recipe.inputs * kernel.dtype.itemsize
        return 4 * kernel.piece_elements if isinstance(kernel, XlaMatmul) else 0

    matrices = (each for each in jax.tree.leaves(module) if isinstance(each, MatrixRecipe))
    return max((widened(each) for each in matrices if each.kernel.quantization), default=0)
