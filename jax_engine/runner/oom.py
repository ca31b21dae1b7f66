import contextlib
import functools
import math
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from jax.sharding import Mesh

from jax_engine.config.engine_config import EngineConfig
from jax_engine.errors import OutOfMemoryError, is_out_of_memory
from jax_engine.models_flax.params.specs import ParamSpec, VectorSpec
from jax_engine.platforms import hardware
from jax_engine.platforms.chips import GIB
from jax_engine.programs.base import ProgramKey

# As XLA's back ends and NumPy say it.
_AMOUNT = re.compile(r"(?:allocat(?:e|ing)|reserve|request for) (\d+\.?\d*) ?(bytes|B\b|[KMGT])")


@dataclass(frozen=True)
class OomGuard:
    """Each method is a context in which a failed allocation becomes an `OutOfMemoryError`.

    The error says at which stage it was, where the memory went, and what would help.
    """

    config: EngineConfig
    mesh: Mesh

    def weights(
        self, param: ParamSpec, placed_bytes: int
    ) -> contextlib.AbstractContextManager[None]:
        first, last = param.sources[0].names[0], param.sources[-1].names[-1]
        names = first if first == last else f"{first} to {last}"
        is_constant = isinstance(param, VectorSpec) and param.is_optional
        stage = f"loading the {'attention constants' if is_constant else 'weights'} {names}"
        context, memory = self.config.context, self.config.memory
        offloaded = memory.offloaded_bytes / GIB
        if param.on_host:
            stage, cures = f"{stage} into host memory", [f"cpu_offload_gb={offloaded / 2:.3g}"]
        elif self.config.platform.is_cpu:
            cures = ["dtype='bfloat16'"] * (context.matmul.dtype.itemsize > 2)
        else:
            more = math.ceil(
                offloaded + (memory.total_bytes - memory.kv_pool_bytes - placed_bytes) / GIB
            )
            cures = [f"cpu_offload_gb={more}", f"tensor_parallel_size={2 * context.tp_size}"]
        cures += self._quantizing()
        return self._translated(stage, param.device_bytes, cures, on_host=param.on_host)

    def kv_cache(self) -> contextlib.AbstractContextManager[None]:
        memory = self.config.memory
        asked = memory.kv_pool_bytes + memory.step_bytes - memory.temporary_bytes
        return self._translated("allocating the KV pool", asked, self._shrinking("max_num_seqs"))

    def compiling(self, program: ProgramKey) -> contextlib.AbstractContextManager[None]:
        return self._translated(f"compiling {program}", *self._of_a_program)

    def step(self) -> contextlib.AbstractContextManager[None]:
        return self._translated("running a step", *self._of_a_program)

    @functools.cached_property
    def _of_a_program(self) -> tuple[int, list[str]]:
        """The planned bytes and the cures. They are kept, because every step asks for them."""
        cures = self._shrinking("max_num_batched_tokens", "max_num_seqs")
        return self.config.memory.temporary_bytes, cures

    def _quantizing(self) -> list[str]:
        names = self.config.spec.names
        layout = self.config.context.layouts(names.layer_prefix(0) + names.attention_out)
        if layout is None:
            return ["quantization='int8'", "quantization='int4'"]
        return ["a 4-bit model" if layout.bits > 4 else "a smaller model"]

    def _shrinking(self, *options: str) -> list[str]:
        limits, memory = self.config.scheduler, self.config.memory
        values = {
            "kv_cache_memory_bytes": memory.kv_pool_bytes,
            "max_num_batched_tokens": limits.max_num_batched_tokens,
            "max_num_seqs": limits.max_num_seqs,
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
            device = max(self.mesh.local_devices, key=hardware.bytes_in_use)
            held = self.config.hardware.held_bytes
            place, used, total = (
                str(device),
                hardware.bytes_in_use(device),
                hardware.total_bytes(device),
            )
            if not self.config.platform.is_cpu and (
                on_host or isinstance(error, MemoryError | OSError)
            ):
                place, used, total = "the host", hardware.resident_bytes(), hardware.host_memory()
                held = self.config.hardware.host_held_bytes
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
