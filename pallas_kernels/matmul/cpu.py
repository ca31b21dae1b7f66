"""The C++ matmul, on weights packed in panels (see cpu/src/kernels.h)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.cpu.library import PANEL, STRIP
from jax_engine.pallas_kernels.matmul.interface import Epilogue, MatmulKernel
from jax_engine.pallas_kernels.matmul.quantization import TABLES
from jax_engine.pallas_kernels.numerics import ceil_div, pad_axis, round_up

_EPILOGUES = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True, kw_only=True)
class CpuMatmul(MatmulKernel):
    """Dense, quantized and grouped matmuls as an XLA custom call."""

    instruction_set: str

    @property
    def name(self) -> str:
        return f"cpu ({self.instruction_set})"

    def packed_format(self, outputs: int, inputs: int) -> jax.ShapeDtypeStruct:
        outputs = round_up(outputs, STRIP)
        if self.quantization is not None:
            shape = self.quantization.panel_shape(outputs, inputs, PANEL)
            return jax.ShapeDtypeStruct(shape, jnp.uint32)
        shape = outputs // PANEL, ceil_div(inputs, library.per_word(self.dtype)), PANEL
        return jax.ShapeDtypeStruct(shape, library.word_dtype(self.dtype))

    def matmul(
        self, x: jax.Array, stack: jax.Array, first: jax.Array, counts: jax.Array, outputs: int
    ) -> jax.Array:
        return self._call(x, stack, first, counts, np.zeros(0, np.float32), "")[:, :outputs]

    def fused_matmul(
        self, x: jax.Array, stack: jax.Array, first: jax.Array, counts: jax.Array, then: Epilogue
    ) -> jax.Array:
        bias_rows, outputs = then.bias.shape
        if bias_rows > 1 or then.activation not in _EPILOGUES:
            return super().fused_matmul(x, stack, first, counts, then)
        bias = pad_axis(then.bias[0], 0, stack.shape[1] * PANEL)
        return self._call(x, stack, first, counts, bias, _EPILOGUES[then.activation])[:, :outputs]

    def _call(
        self,
        x: jax.Array,
        stack: jax.Array,
        first: jax.Array,
        counts: jax.Array,
        bias: jax.Array | np.ndarray,  # [padded outputs], or empty with no activation
        activation: str,
    ) -> jax.Array:  # [rows, padded outputs]
        rows, inputs = x.shape
        depth = round_up(inputs, library.per_word(self.dtype))
        codes, zeros, groups = "", "none", 1
        if quantization := self.quantization:
            depth, groups = quantization.depth(inputs), quantization.num_groups(inputs)
            codes, zeros = quantization.codes, quantization.zeros
        result = jax.ShapeDtypeStruct((rows, stack.shape[1] * PANEL), jnp.float32)
        return jax.ffi.ffi_call(library.MATMUL, result)(
            pad_axis(x.astype(jnp.float32), 1, depth),
            stack,
            first,
            counts,
            bias,
            activation=activation,
            isa=self.instruction_set,
            dtype=self.dtype.name,
            codes="table" if codes in TABLES else codes,
            zeros=zeros,
            scales=quantization.scales if quantization else "float32",
            group_size=np.int64(depth // groups),
            table=np.array(TABLES.get(codes, [0] * 16), np.float32),
        )

    def take_rows(self, stack: jax.Array, ids: jax.Array, inputs: int) -> jax.Array:
        words = stack[0, ids // PANEL, :, ids % PANEL]
        rows = jax.lax.bitcast_convert_type(words, self.dtype).reshape(ids.shape[0], -1)
        return rows[:, :inputs].astype(jnp.float32)
