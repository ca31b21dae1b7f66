"""The table of accelerators, and the kernels that each gets."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from jax_engine import EngineOptions
from jax_engine.console import notice
from jax_engine.models_flax.layers.base import HeadSize
from jax_engine.pallas_kernels.tpu_generations import GENERATIONS
from jax_engine.platforms import kernels, pallas
from jax_engine.platforms.chips import GIB, GPUS, TPUS, chip_of
from jax_engine.platforms.topology import Topology
from jax_engine.tools.plan.targets import find_target
from tests.support.helpers import refused


@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("TPU v4", "v4"),
        ("TPU v5 lite", "v5e"),
        ("TPU v5e", "v5e"),
        ("TPU v5", "v5p"),
        ("TPU v5p", "v5p"),
        ("TPU v6 lite", "v6e"),
        ("TPU v6e", "v6e"),
        ("TPU7", "v7x"),
        ("TPU7x", "v7x"),
    ],
)
def test_a_tpu_agrees_with_jaxs_table(kind, name):
    chip, generation = chip_of(kind), GENERATIONS[name]
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(kind, generation.cores, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        core = pltpu.get_tpu_info()
    assert chip == TPUS[name]
    assert chip.bandwidth == pytest.approx(core.num_cores * core.mem_bw_bytes_per_second, rel=0.01)
    assert chip.flops == pytest.approx(core.num_cores * core.bf16_ops_per_second, rel=0.01)
    assert 0.95 < chip.memory_gib * GIB / (core.num_cores * core.hbm_capacity_bytes) <= 1
    assert generation.vmem_bytes == core.vmem_capacity_bytes


def test_a_chip_is_not_taken_for_one_with_a_similar_name():
    assert (chip_of("NVIDIA L4"), chip_of("NVIDIA L40S")) == (GPUS["l4"], GPUS["l40s"])
    for kind in ("NVIDIA L40", "NVIDIA H100 PCIe", "NVIDIA GH200 480GB", "TPU v4 lite"):
        assert chip_of(kind) is None


def kernels_of(hardware, dtype="float16", head_dim=128, **options):
    chosen, dtype = EngineOptions(**options), np.dtype(dtype)
    attention = kernels.choose_attention(chosen, dtype, 64, HeadSize(head_dim), hardware)
    return attention.name, kernels.choose_matmul(chosen, dtype, hardware).name


@pytest.mark.parametrize("is_early_jax", [False, True])
def test_which_cards_get_the_tuned_kernels(monkeypatch, is_early_jax):
    monkeypatch.setattr(pallas, "_IS_EARLY_JAX", is_early_jax)
    tuned = {name for name in GPUS if kernels_of(find_target(name, 1).hardware) == ("cuda", "cuda")}
    assert tuned == ({"h100", "h200"} if is_early_jax else GPUS.keys() - {"t4"})


def test_a_card_that_cannot_take_a_kernel_falls_back_or_is_refused(caplog):
    notice.cache_clear()
    t4, h100 = (find_target(name, 1).hardware for name in ("t4", "h100"))
    assert kernels_of(t4) == kernels_of(dataclasses.replace(h100, generation="gfx942"))
    assert "the CUDA kernels need an NVIDIA card from Ampere on" in caplog.text
    assert kernels_of(h100, "float32", 512) == ("xla", "cuda")
    assert "heads of 512 do not fit in the shared memory" in caplog.text
    for option in ("attention_backend", "matmul_backend"):
        with refused(f"{option}='cuda' cannot be used.*Ampere"):
            kernels_of(t4, **{option: "cuda"})


def test_a_topology_gives_each_replica_its_own_devices():
    mesh = Topology(data=2, model=2).make_mesh(jax.devices(), in_order=True)
    assert dict(mesh.shape) == {"data": 2, "model": 2}
    assert mesh.devices.tolist() == [jax.devices()[:2], jax.devices()[2:]]
