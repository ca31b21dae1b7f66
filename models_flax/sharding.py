"""How a model's logical axes are divided among the devices of a mesh.

The step runs under `shard_map`, so modules see one device's share. Every share of an axis is a
contiguous range of the checkpoint's, padded with zeros to a common size.
"""

from dataclasses import dataclass

from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.numerics import ceil_div

MESH_AXIS = "model"


@dataclass(frozen=True)
class Axis:
    size: int  # In the checkpoint.
    shares: tuple[slice, ...] = ()  # For each device; empty if every device has it all.

    @property
    def local_size(self) -> int:
        return max((share.stop - share.start for share in self.shares), default=self.size)

    def share(self, device: int) -> slice:
        return self.shares[device] if self.shares else slice(0, self.size)

    def scaled(self, factor: int) -> "Axis":
        shares = tuple(slice(share.start * factor, share.stop * factor) for share in self.shares)
        return Axis(self.size * factor, shares)


@dataclass(frozen=True)
class Axes:
    hidden: Axis
    vocab: Axis
    mlp: Axis
    heads: Axis
    kv_heads: Axis

    @classmethod
    def split(cls, spec: ModelSpec, devices: int) -> "Axes":
        heads, kv_heads = _split_heads(spec.num_heads, spec.num_kv_heads, devices)
        vocab, mlp = _split(spec.vocab_size, devices), _split(spec.mlp_size, devices)
        return cls(Axis(spec.hidden_size), vocab, mlp, heads, kv_heads)


def _split(size: int, devices: int) -> Axis:
    step = ceil_div(size, devices)
    edges = [min(device * step, size) for device in range(devices + 1)]
    return Axis(size, tuple(map(slice, edges, edges[1:])))


def _split_heads(heads: int, kv_heads: int, devices: int) -> tuple[Axis, Axis]:
    """Keeps each query head on a device that has its KV head."""
    group, copies = heads // kv_heads, devices // kv_heads
    if copies <= 1:
        kv_axis = _split(kv_heads, devices)
        return kv_axis.scaled(group), kv_axis
    # Devices to spare: each KV head is replicated, and its copies divide its query heads.
    pairs = [(head, part) for head in range(kv_heads) for part in _split(group, copies).shares]
    idle = (slice(0, 0),) * (devices - len(pairs))
    queries = tuple(slice(head * group + p.start, head * group + p.stop) for head, p in pairs)
    keys = tuple(slice(head, head + 1) for head, _ in pairs)
    return Axis(heads, queries + idle), Axis(kv_heads, keys + idle)
