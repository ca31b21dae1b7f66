"""Explains a failed allocation: at which stage, where the memory went, and what would help."""

import contextlib
import functools
import math
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from jax_engine.device import hardware
from jax_engine.device.blueprint import Blueprint
from jax_engine.device.chips import GIB
from jax_engine.errors import OutOfMemoryError, is_out_of_memory
from jax_engine.models_flax.recipes import Recipe, VectorRecipe

# As XLA's back ends and NumPy say it.
_AMOUNT = re.compile(r"(?:allocat(?:e|ing)|reserve|request for) (\d+\.?\d*) ?(bytes|B\b|[KMGT])")


@dataclass(frozen=True)
class Stages:
    """Each method is a context in which a failed allocation becomes an `OutOfMemoryError`."""

    blueprint: Blueprint

    def weights(self, recipe: Recipe, placed_bytes: int) -> contextlib.AbstractContextManager[None]:
        first, last = recipe.sources[0].names[0], recipe.sources[-1].names[-1]
        names = first if first == last else f"{first} to {last}"
        is_constant = isinstance(recipe, VectorRecipe) and recipe.is_optional
        stage = f"loading the {'attention constants' if is_constant else 'weights'} {names}"
        parts, memory = self.blueprint.parts, self.blueprint.memory
        offloaded = memory.offloaded_bytes / GIB
        if recipe.on_host:
            stage, cures = f"{stage} into host memory", [f"cpu_offload_gb={offloaded / 2:.3g}"]
        elif self._is_cpu:
            cures = ["dtype='bfloat16'"] * (parts.matmul.dtype.itemsize > 2)
        else:
            more = math.ceil(
                offloaded + (memory.total_bytes - memory.kv_pool_bytes - placed_bytes) / GIB
            )
            cures = [f"cpu_offload_gb={more}", f"tensor_parallel_size={2 * parts.devices}"]
        cures += self._quantizing()
        return self._translated(stage, recipe.device_bytes, cures, on_host=recipe.on_host)

    def pool(self) -> contextlib.AbstractContextManager[None]:
        memory = self.blueprint.memory
        asked = memory.kv_pool_bytes + memory.step_bytes - memory.temporary_bytes
        return self._translated("allocating the KV pool", asked, self._shrinking("max_num_seqs"))

    def compiling(self, program: str) -> contextlib.AbstractContextManager[None]:
        return self._translated(f"compiling {program}", *self._of_a_program)

    def step(self) -> contextlib.AbstractContextManager[None]:
        return self._translated("running a step", *self._of_a_program)

    @functools.cached_property
    def _of_a_program(self) -> tuple[int, list[str]]:
        """The planned bytes and the cures. They are kept, because every step asks for them."""
        cures = self._shrinking("max_num_batched_tokens", "max_num_seqs")
        return self.blueprint.memory.temporary_bytes, cures

    @property
    def _is_cpu(self) -> bool:
        return self.blueprint.programs.mesh.devices.flat[0].platform == "cpu"

    def _quantizing(self) -> list[str]:
        parts = self.blueprint.parts
        names = parts.spec.names
        layout = parts.layouts(names.layer_prefix(0) + names.attention_out)
        if layout is None:
            return ["quantization='int8'", "quantization='int4'"]
        return ["a 4-bit model" if layout.bits > 4 else "a smaller model"]

    def _shrinking(self, *options: str) -> list[str]:
        limits, memory = self.blueprint.limits, self.blueprint.memory
        values = {
            "kv_cache_memory_bytes": memory.kv_pool_bytes,
            "max_num_batched_tokens": limits.max_tokens,
            "max_num_seqs": limits.max_seqs,
        }
        names = ("kv_cache_memory_bytes", *options)
        return [f"{name}={values[name] // 2}" for name in names if values[name] > 1]

    @contextlib.contextmanager
    def _translated(
        self, stage: str, planned: int, cures: list[str], *, on_host: bool = False
    ) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
                raise
            device = max(self.blueprint.programs.mesh.local_devices, key=hardware.bytes_in_use)
            held = self.blueprint.hardware.held_bytes
            place, used, total = (
                str(device),
                hardware.bytes_in_use(device),
                hardware.total_bytes(device),
            )
            if not self._is_cpu and (on_host or isinstance(error, MemoryError | OSError)):
                place, used, total = "the host", hardware.resident_bytes(), hardware.host_memory()
                held = self.blueprint.hardware.host_held_bytes
            traceback.clear_frames(error.__traceback__)  # They hold the arrays that were made.
            raise OutOfMemoryError(
                f"out of memory on {place} while {stage}: it asked for "
                f"{_gib(_amount_in(error) or planned)} with {_gib(used)} of {_gib(total)} in use, "
                f"of which {_gib(held)} was held before the engine started; "
                f"try {' or '.join(cures)}"
            ) from error


def _amount_in(error: Exception) -> int | None:
    match = _AMOUNT.search(str(error))
    return match and int(float(match[1]) * 1024 ** ("KMGT".find(match[2]) + 1))


def _gib(count: int) -> str:
    return f"{count / GIB:.{2 if count == 0 or count >= GIB // 10 else 4}f} GiB"
