"""8-bit KV pools, against transformers with a cache that rounds in the same way."""

import numpy as np
import pytest

from tests.support import oracle
from tests.support.helpers import random_prompts, small_llm
from tests.support.internals import kv_caches_of, param_specs_of, weights_of
from tests.support.quantized import FOLDER, logits_llm, logits_of
from tests.support.tiny_models import edit_tensors, write_model

IDS = random_prompts(40)[0]["prompt_token_ids"]
# No powers of two, and the last is so small that values saturate.
SCALES = [(0.3, 1.7), (0.011, 0.05), (2.5, 0.002)]


def rounded_logits(folder, kind, scales):
    import torch
    from transformers import DynamicCache

    def rounded(x, scale):
        if kind == "fp8":
            return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        step = x.abs().amax(-1, keepdim=True) / 127
        return (x / step).round() * step

    class RoundingCache(DynamicCache):
        def update(self, keys, values, layer, *rest, **more):
            pair = map(rounded, (keys, values), scales[layer])
            return super().update(*pair, layer, *rest, **more)

    with torch.no_grad():
        return oracle.load(folder)(torch.tensor([IDS]), cache=RoundingCache()).logits[0].numpy()


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("kind", "names", "options"),
    [
        ("int8", None, {}),
        ("int8", None, {"attention_backend": "xla", "tensor_parallel_size": 2}),
        ("fp8", None, {"attention_backend": "xla"}),
        ("fp8", ("k_scale", "v_scale"), {"tensor_parallel_size": 4}),
        ("fp8", ("k_proj.output_scale", "v_proj.output_scale"), {}),
    ],
    ids=str,
)
def test_the_pool_rounds_as_described(tmp_path, kind, names, options):
    def add_scales(tensors):
        for layer, pair in enumerate(SCALES):
            for name, scale in zip(names or (), pair, strict=False):
                tensors[f"model.layers.{layer}.self_attn.{name}"] = np.array(scale, np.float32)

    write_model(tmp_path)
    expected = rounded_logits(tmp_path, kind, SCALES if names else [(1, 1)] * 3)
    exact = oracle.logits(oracle.load(tmp_path), IDS)
    with logits_llm(edit_tensors(tmp_path, add_scales), kv_cache_dtype=kind, **options) as llm:
        error = abs(logits_of(llm, IDS) - expected).mean()
    # A value within float32's error of a tie may round the other way. Any other rule moves most.
    assert error < 0.1 * abs(exact - expected).mean()


def test_the_scales_that_llm_compressor_writes_are_loaded():
    from safetensors import safe_open

    folder = FOLDER / "ct-fp8-tensor-kv"
    with safe_open(folder / "model.safetensors", "numpy") as file:
        names = [[f"model.layers.{i}.self_attn.{kv}_scale" for kv in "kkvv"] for i in range(2)]
        stored = [[file.get_tensor(name).item() for name in layer] for layer in names]
    with logits_llm(folder, kv_cache_dtype="fp8_e4m3") as llm:
        pairs = zip(
            param_specs_of(llm),
            weights_of(llm),
            strict=True,
        )
        [loaded] = [array for param, array in pairs if getattr(param, "is_optional", False)]
        assert loaded.tolist() == stored


@pytest.mark.parametrize("backend", ["cpu", "xla", "tpu_interpret"])
def test_the_pool_really_takes_about_half_the_bytes(tmp_path, backend):
    def bytes_for_each_token(kind):
        with small_llm(tmp_path, kv_cache_dtype=kind, attention_backend=backend) as llm:
            real = sum(array.nbytes for array in kv_caches_of(llm))
            assert real == llm.memory_plan.kv_pool_bytes
            return real / llm.memory_plan.kv_pool_tokens

    write_model(tmp_path, head_dim=128, torch_dtype="bfloat16")
    plain, fp8, int8 = map(bytes_for_each_token, ("auto", "fp8", "int8"))
    assert plain / 2 <= fp8 <= int8 == plain * (128 + 4) / 256
