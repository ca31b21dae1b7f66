"""Sends plans to the device. The one runner, for every back end."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_engine.device.batch import uses_slot_tables
from jax_engine.device.blueprint import Blueprint
from jax_engine.device.exhaustion import Stages
from jax_engine.device.programs import SLOT_ENTRIES, Program, ProgramTable, weights_for
from jax_engine.device.residency import host_ranges, make_resident
from jax_engine.device.slot_tables import SlotLoader
from jax_engine.device.state import DeviceState, compile_new_state
from jax_engine.device.steps import PoolingStep, SamplingStep
from jax_engine.loaders.store import WeightStore
from jax_engine.scheduling.request import Plan
from jax_engine.scheduling.runner_interface import Step, TokenMask


class DeviceRunner:
    def __init__(
        self, blueprint: Blueprint, arrays: list[jax.Array], *, show_progress: bool
    ) -> None:
        """There is an array for each of the model's recipes."""
        self.programs = programs = blueprint.programs
        self.stages = Stages(blueprint)
        self.table = ProgramTable(programs, self.stages.compiling, show_progress=show_progress)
        self.store = WeightStore(programs.model, arrays, programs.mesh, self.stages.weights)
        self.state: DeviceState | None = None
        self.before_run: Callable[[Program, tuple[Any, ...]], None] | None = None
        self._slots = SlotLoader(SLOT_ENTRIES, programs.model.spec.vocab_size)
        self._make_state: Callable[[], DeviceState] | None = None
        self._words: jax.Array | None = None
        self._empty_masks: dict[int, jax.Array] = {}
        self._pool_addresses: list[range] = []  # Steps change the pools in place.
        self.attach()

    def attach(self) -> None:
        """Takes the store's weights, and allocates the state if there is none."""
        model = self.store.model()
        self.weights = {
            kind: jax.tree.leaves(weights_for(kind, model)) for kind in self.programs.sizes
        }
        self.state = self.state or self._new_state()

    def detach(self) -> None:
        """Lets the store change."""
        jax.block_until_ready(self.state)
        self.weights = {}

    def warm_up(self) -> None:
        """Safe while another thread runs steps."""
        self.table.compile_all()
        for addresses in self._pool_addresses:
            make_resident(addresses)

    def start(self, plan: Plan) -> Step:
        with self.stages.step():
            for request in plan.admitted:
                if uses_slot_tables(request.params):
                    for entries in self._slots.entries(request):
                        self.run(Program("load_slot", SLOT_ENTRIES), entries)
            return (PoolingStep if self.programs.model.spec.pooler else SamplingStep)(self, plan)

    def run(self, program: Program, *inputs: Any) -> Any:
        """The inputs are on the host. A trunk's batch stays on the device, for the heads.

        The sampler takes its masks, and for drafts a batch that replaces the trunk's.
        """
        if self.before_run is not None:
            self.before_run(program, inputs)
        compiled = self.table[program]
        if program.kind == "sample":
            masks, *batch = inputs
            self._words = self._send(*batch) if batch else self._words
            inputs = (self._send_masks(masks, program.size),)
        if program.kind not in ("trunk", "load_slot"):
            inputs = self._words, *inputs
        state = self.state or self._new_state()
        self.state, result = compiled(self.weights[program.kind], state, *inputs)
        if program.kind == "trunk":
            result, self._words = result
        return result

    def _send(self, array: np.ndarray) -> jax.Array:
        sharding = self.programs.replicated
        if sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        # There device_put would gather every host's copy, to compare them.
        return jax.make_array_from_callback(array.shape, sharding, lambda _: array)

    def _send_masks(self, masks: dict[int, TokenMask], rows: int) -> jax.Array:
        if not masks and rows in self._empty_masks:
            return self._empty_masks[rows]
        words = np.zeros(self.programs.mask_shape(rows), np.uint32)
        for row, mask in masks.items():
            if mask.grammar is not None:
                words[0, row] = ~np.frombuffer(mask.grammar, "<u4", words.shape[2])
            banned = np.array(mask.banned, np.uint32)
            np.bitwise_or.at(words[1, row], banned // 32, 1 << banned % 32)
        sent = self._send(words)
        if not masks:
            self._empty_masks[rows] = sent
        return sent

    def reset(self) -> None:
        """Frees the state. The next step makes a new one."""
        self._pool_addresses = []
        self._slots.forget()
        free((self.state, self._words, self._empty_masks))
        self.state, self._words, self._empty_masks = None, None, {}

    def close(self) -> None:
        self.reset()
        self.store.free()

    def _new_state(self) -> DeviceState:
        programs = self.programs
        with self.stages.pool():
            self._make_state = self._make_state or compile_new_state(
                programs.state, programs.parts.attention, programs.mesh
            )
            state = self._make_state()
            self._pool_addresses = host_ranges(jax.block_until_ready(state).pools)
        return state


def free(arrays: Any) -> None:
    """At once, even if a traceback still refers to them."""
    for array in jax.tree.leaves(arrays):
        array.delete()
