"""What stays on the device from step to step. Every program that changes it does so in place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_engine.device.program_cache import compile_or_load
from jax_engine.models_flax.parts import Parts
from jax_engine.models_flax.pools import PoolSpec, find_pools
from jax_engine.models_flax.sharding import MESH_AXIS
from jax_engine.pallas_kernels.attention.interface import AttentionKernel, Pool
from jax_engine.pallas_kernels.numerics import round_up
from jax_engine.pallas_kernels.settings import own_settings
from jax_engine.scheduling.scheduler import Limits


class DeviceState(NamedTuple):
    pools: tuple[Pool, ...]  # One for each shape of head.
    hidden: jax.Array  # [max_tokens, hidden]: the trunk's latest output, for the heads
    last_tokens: jax.Array  # [slots]
    # The slot tables, which are valid only for requests that use them.
    seen: jax.Array  # [slots, vocab]: twice the count in the output, plus 1 if in the prompt
    bias: jax.Array  # [slots, vocab]: -inf outside allowed_token_ids
    # A pooling model has this in place of those, and the unused ones have no rows.
    pooled: jax.Array  # [slots, hidden]: what a request's chunks have pooled so far


def table_bytes(parts: Parts, limits: Limits) -> int:
    """Of all but the pools, and of a step's masks. A TPU pads each to tiles of 8 by 128."""
    tokens, seqs = round_up(limits.max_tokens, 8), round_up(limits.max_seqs, 8)
    hidden, vocab = round_up(parts.spec.hidden_size, 128), round_up(parts.spec.vocab_size, 128)
    return 4 * tokens * hidden + seqs * (
        4 * hidden if parts.spec.pooler else 8 * vocab + vocab // 4
    )


def abstract_state(parts: Parts, limits: Limits, mesh: Mesh) -> DeviceState:
    def array(shape: tuple[int, ...], dtype: Any, *partition: str | None) -> Any:
        sharding = NamedSharding(mesh, PartitionSpec(*partition))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def pool(spec: PoolSpec) -> Pool:
        shape = (len(spec.layers), limits.num_pages, spec.kv_heads * mesh.size)
        return tuple(
            array((*shape, *page.shape), page.dtype, None, None, MESH_AXIS) for page in spec.formats
        )

    spec = parts.spec
    sampling, pooling = (0, limits.max_seqs) if spec.pooler else (limits.max_seqs, 0)
    return DeviceState(
        pools=tuple(map(pool, find_pools(parts))),
        hidden=array((limits.max_tokens, spec.hidden_size), jnp.float32),
        last_tokens=array((limits.max_seqs,), jnp.int32),
        seen=array((sampling, spec.vocab_size), jnp.int32),
        bias=array((sampling, spec.vocab_size), jnp.float32),
        pooled=array((pooling, spec.hidden_size), jnp.float32),
    )


def compile_new_state(
    abstract: DeviceState, attention: AttentionKernel, mesh: Mesh
) -> Callable[[], DeviceState]:
    def share(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.sharding.shard_shape(array.shape), array.dtype)

    def make() -> DeviceState:
        shares = jax.tree.map(share, abstract)
        tables = jax.tree.map(jnp.zeros_like, shares._replace(pools=()))
        return tables._replace(pools=jax.tree.map(attention.empty_pages, shares.pools))

    shardings = jax.tree.map(lambda array: array.sharding, abstract)
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
    sharded = jax.shard_map(make, mesh=mesh, in_specs=(), out_specs=specs, check_vma=False)
    with own_settings():
        lower = jax.jit(sharded, out_shardings=shardings).lower
        return compile_or_load(lower, list(mesh.devices.flat), repr((abstract, attention)))
