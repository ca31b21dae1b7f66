"""Loading holds little more than the weights, and a process reads only its own share of them."""

import json
import socket
import subprocess
import sys

import pytest

from tests.support.big_checkpoints import measure_load, write_checkpoint
from tests.support.quantized import FOLDER

LOAD_ON_TWO_HOSTS = """
import itertools, json, sys
import jax
jax.config.update("jax_num_cpu_devices", 1)
address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from jax_engine import EngineOptions
from jax_engine.config.engine_config import resolve_config
from jax_engine.config.source import ModelSource
from jax_engine.loaders.checkpoint import find_contents
from jax_engine.loaders.containers import safetensors
from jax_engine.loaders.placement.placer import Placer, reading_threads
from jax_engine.platforms.hardware import Hardware

reads, plain_tensor = [], safetensors.Tensor
def tensor(shape, dtype, path, read, numbers=itertools.count()):
    def record(index, number=next(numbers)):
        reads.append([number, shape, [[part.start, part.stop] for part in index]])
        return read(index)
    return plain_tensor(shape, dtype, path, record)
safetensors.Tensor = tensor

options = EngineOptions(tensor_parallel_size=2, kv_cache_memory_bytes=2**20)
source = ModelSource(folder, options)
checkpoint = source.open_checkpoint()
config = resolve_config(checkpoint, options, Hardware.of(jax.devices(), 2))
mesh = config.topology.make_mesh(jax.devices())
placer = Placer(find_contents(config.model, checkpoint), mesh, reading_threads(), int)
arrays = jax.tree.leaves(jax.tree.map(placer.place, config.model))
assert all(len(array.addressable_shards) == 1 for array in arrays)
print(json.dumps(reads))
"""


@pytest.mark.hub  # It needs the loopback interface.
def test_two_processes_each_read_their_own_half_of_every_matrix():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    command = [sys.executable, "-c", LOAD_ON_TWO_HOSTS, address]
    ranks = [
        subprocess.Popen([*command, rank, FOLDER / "awq"], stdout=subprocess.PIPE) for rank in "01"
    ]
    outputs = [rank.communicate(timeout=120)[0].splitlines()[-1] for rank in ranks]

    first, second = ({at: (shape, index) for at, shape, index in json.loads(o)} for o in outputs)
    large = [at for at, (shape, _) in first.items() if len(shape) == 2 and shape[0] >= 64]
    assert len(large) == 2 * 7 + 2
    for at in large:
        (shape, ours), (_, theirs) = first[at], second[at]
        [axis] = [axis for axis in (0, 1) if ours[axis] != theirs[axis]]
        assert (ours[axis], theirs[axis]) == (
            [0, shape[axis] // 2],
            [shape[axis] // 2, shape[axis]],
        )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["safetensors", pytest.param("pt", marks=pytest.mark.oracle)])
def test_the_checkpoint_is_never_in_memory_beside_the_weights(tmp_path, kind):
    size = write_checkpoint(tmp_path, layers=24, kind=kind)
    load = measure_load(tmp_path)
    assert load["weight_bytes"] >= size > 2**30
    assert load["peak_bytes"] - load["bytes_before"] < size + 2**29
