"""The KV pool has an array for each shape of head. One page table serves them all."""

from dataclasses import dataclass

import jax

from jax_engine.models_flax.parts import Parts


@dataclass(frozen=True)
class PoolSpec:
    layers: tuple[int, ...]  # Those that store their keys and values here.
    kv_heads: int  # On each device.
    formats: tuple[jax.ShapeDtypeStruct, ...]  # Of one head of one page.


def find_pools(parts: Parts) -> list[PoolSpec]:
    members: dict[tuple[int, int], list[int]] = {}
    for number, layer in enumerate(parts.spec.layers):
        if parts.spec.kv_owner(number) == number:
            members.setdefault((layer.shape.num_kv_heads, layer.shape.head_dim), []).append(number)
    pools = []
    for numbers in members.values():
        shape = parts.spec.layers[numbers[0]].shape
        formats = parts.attention_for(shape).page_formats()
        pools.append(PoolSpec(tuple(numbers), parts.heads(shape)[1].local_size, formats))
    return pools


def page_bytes_of(parts: Parts) -> int:
    """What one page takes of a device, in all the layers."""
    return sum(
        len(pool.layers) * pool.kv_heads * page.size * page.dtype.itemsize
        for pool in find_pools(parts)
        for page in pool.formats
    )
