import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_engine.config.engine_config import EngineConfig
from jax_engine.loaders.placement.store import WeightStore
from jax_engine.models_flax.params.sharding import DATA_AXIS
from jax_engine.programs.base import ProgramKey, State
from jax_engine.programs.input_batch import InputBatch
from jax_engine.runner.compiler import Compiler, ProgramTable
from jax_engine.runner.host_pages import HostPages
from jax_engine.runner.oom import OomGuard
from jax_engine.runner.residency import host_ranges, make_resident
from jax_engine.runner.state import compile_new_state, for_each_replica
from jax_engine.scheduler.runner_interface import Step
from jax_engine.scheduler.sequence import SchedulerOutput

# Hears of each call of `run`, `swap` and `load_adapter`: the method's name, and its arguments.
Relay = Callable[..., None]


class ModelRunner:
    """Holds the weights and the state, and runs programs on them. It serves every back end."""

    def __init__(
        self,
        config: EngineConfig,
        mesh: Mesh,
        arrays: list[jax.Array],  # One for each of the model's parameter specs.
        *,
        show_progress: bool,
    ) -> None:
        self.config, self.mesh = config, mesh
        self.input_batch = InputBatch(config.batch_format, config.topology.data)
        self.relay: Relay | None = None
        self._oom = OomGuard(config, mesh)
        compiler = Compiler(config, mesh)
        self.table = ProgramTable(compiler, self._oom.compiling, show_progress=show_progress)
        self.store = WeightStore(config.model, arrays, mesh, self._oom.weights)
        self.state: State | None = None
        self._by_replica = NamedSharding(mesh, PartitionSpec(DATA_AXIS))
        self._make_state: Callable[[], State] | None = None
        self._batch: jax.Array | None = None
        self._zeros: dict[tuple[ProgramKey, int], jax.Array] = {}
        self._host_pages = HostPages(config, mesh)
        self._cache_addresses: list[range] = []  # Steps change the KV cache in place.
        self._steps = itertools.count()
        self.store.write_adapter(0, None)  # Compiles the writes, so that no request has to.
        self.attach()

    def attach(self) -> None:
        """Takes the store's weights, and allocates the state if there is none."""
        model, programs = self.store.model(), self.config.programs.by_name
        self.weights = {
            name: jax.tree.leaves(each.weights(model)) for name, each in programs.items()
        }
        self.state = self.state or self._new_state()

    def detach(self) -> None:
        """Lets the store change."""
        jax.block_until_ready(self.state)
        self.weights = {}

    def warm_up(self) -> None:
        """Safe while another thread runs steps."""
        self.table.compile_all()
        for addresses in self._cache_addresses:
            make_resident(addresses)

    def guard(self) -> AbstractContextManager[None]:
        return self._oom.step()

    def start(self, output: SchedulerOutput) -> Step:
        with self.guard(), jax.profiler.StepTraceAnnotation("step", step_num=next(self._steps)):
            return self.config.programs.start(self, output)

    def run(self, key: ProgramKey, *inputs: Any, batch: np.ndarray | None = None) -> Any:
        """The inputs are on the host. A batch stays on the device, for the programs that follow."""
        if self.relay is not None:
            self.relay("run", key, inputs, batch)
        return self._run(key, *inputs, batch=batch)

    def swap(self, swaps: np.ndarray) -> None:
        if self.relay is not None:
            self.relay("swap", swaps)
        with self.guard():
            self._host_pages.swap(swaps, self._run)

    def load_adapter(self, slot: int, parts: list[np.ndarray]) -> None:
        if self.relay is not None:
            self.relay("load_adapter", slot, parts)
        with self.guard():
            self.detach()
            self.store.write_adapter(slot, parts)
            self.attach()

    def _run(self, key: ProgramKey, *inputs: Any, batch: np.ndarray | None = None) -> Any:
        compiled, program = self.table[key], self.config.programs.by_name[key.name]
        words: Any = batch
        if batch is None:
            words = self._batch
        elif not program.returns_batch or self.mesh.is_multi_process:
            words = self._batch = self._send(batch)
        packed = enumerate(program.pack(key.size, *inputs))
        arrays = [self._zeros_for(key, place) if each is None else each for place, each in packed]
        if program.input_axes and self.mesh.is_multi_process:
            arrays = [self._send(each) if isinstance(each, np.ndarray) else each for each in arrays]
        state = self.state or self._new_state()
        changed, result = compiled(self.weights[key.name], program.own_state(state), words, *arrays)
        self.state = state | changed
        if program.returns_batch:
            result, self._batch = result
        return result

    def prefetch(self, results: Any) -> None:
        # A CPU has nothing to copy. JAX 0.11 also ends a copy by taking the GIL on one of XLA's
        # threads, which aborts a process that has begun to exit.
        if not self.config.platform.is_cpu:
            jax.copy_to_host_async(results)

    def reset(self) -> None:
        """Frees the state. The next step makes a new one."""
        self._cache_addresses, self._host_pages = [], HostPages(self.config, self.mesh)
        self.config.programs.reset()
        free((self.state, self._batch, [*self._zeros.values()]))
        self.state, self._batch, self._zeros = None, None, {}

    def close(self) -> None:
        self.reset()
        self.store.free()

    def _send(self, array: np.ndarray) -> jax.Array:
        """Gives each replica its part of axis 0."""
        if self._by_replica.is_fully_addressable:
            return jax.device_put(array, self._by_replica)
        # There device_put would gather every host's copy, to compare them.
        return jax.make_array_from_callback(array.shape, self._by_replica, array.__getitem__)

    def _zeros_for(self, key: ProgramKey, place: int) -> jax.Array:
        if (key, place) not in self._zeros:
            own = self.config.programs.by_name[key.name].inputs(key.size)[place]
            like = for_each_replica(own, self.mesh)
            self._zeros[key, place] = self._send(np.zeros(like.shape, like.dtype))
        return self._zeros[key, place]

    def _new_state(self) -> State:
        with self._oom.kv_cache():
            self._make_state = self._make_state or compile_new_state(self.config, self.mesh)
            state = self._make_state()
            self._cache_addresses = host_ranges(jax.block_until_ready(state)["kv_caches"])
        return state


def free(arrays: Any) -> None:
    """At once, even if a traceback still refers to them."""
    for array in jax.tree.leaves(arrays):
        array.delete()
