"""Host offload changes no bit of any output."""

import jax
import pytest

from tests.support import families
from tests.support.helpers import generate, greedy, random_prompts, seeded, small_llm
from tests.support.internals import engine_config_of, param_specs_of, weights_of
from tests.support.quantized import FOLDER
from tests.support.tiny_models import write_model

pytestmark = pytest.mark.usefixtures("few_buckets")

PROMPTS = random_prompts(21, 5, vocab_size=64)
PARAMS = [greedy(6, logprobs=3, prompt_logprobs=1), seeded(7, 6, top_p=0.9, logprobs=3)]
FORMATS = [
    *("gptq-experts-desc-act", "awq", "ct-w4a16"),
    *("ct-24-bitmask", "ct-marlin-24-8bit", "fp8-blocks", "bnb-nf4-double"),
]


def run(folder, gib, **options):
    """The outputs, and how many layers really are in pinned host memory."""
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "skip_tokenizer_init": True}
    with small_llm(folder, cpu_offload_gb=gib, **sizes, **options) as llm:
        arrays, params = (
            weights_of(llm),
            param_specs_of(llm),
        )
        on_host = [array.sharding.memory_kind == "pinned_host" for array in arrays]
        assert on_host == [param.on_host for param in params]
        shares = [array.addressable_shards[0].data.nbytes for array in arrays]
        assert sum(shares) - llm.memory_plan.weight_bytes == llm.memory_plan.offloaded_bytes
        assert (
            sum(s * h for s, h in zip(shares, on_host, strict=True))
            == llm.memory_plan.offloaded_bytes
        )
        return generate(llm, PROMPTS, PARAMS), engine_config_of(llm).context.offloaded_layers


def assert_offload_changes_nothing(folder, **options):
    (plain, none), (partial, some), (full, every) = (
        run(folder, gib, **options) for gib in (0, 1e-9, 1)
    )
    assert none == 0 < some < every
    assert plain[0].outputs[0].logprobs
    assert partial == plain  # Every float is compared for equality.
    assert full == plain


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", FORMATS)
def test_quantized_weights(name, devices):
    assert_offload_changes_nothing(FOLDER / name, tensor_parallel_size=devices)


@pytest.mark.newest_only
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32"},
        {"dtype": "bfloat16", "tensor_parallel_size": 2, "kv_cache_dtype": "fp8"},
    ],
    ids=str,
)
def test_dense_weights(tmp_path, options):
    assert_offload_changes_nothing(write_model(tmp_path, attention_bias=True), **options)


@pytest.mark.oracle
def test_a_repeating_pattern_of_layers(tmp_path):
    families.random_network(families.config_of("gemma 4, shared keys")).save_pretrained(tmp_path)
    assert_offload_changes_nothing(tmp_path)


def test_offloaded_weights_never_pass_through_the_device(tiny_model, monkeypatch):
    targets, put = [], jax.device_put

    def record(array, target, **settings):
        targets.append((target.memory_kind, array.nbytes))
        return put(array, target, **settings)

    monkeypatch.setattr(jax, "device_put", record)
    with small_llm(tiny_model, cpu_offload_gb=2e5 / 2**30) as llm:
        plan = llm.memory_plan
    assert 2e5 <= plan.offloaded_bytes < 4e5  # The last layer may overshoot.
    assert sum(size for kind, size in targets if kind == "pinned_host") == plan.offloaded_bytes
    assert sum(size for kind, size in targets if kind != "pinned_host") == plan.weight_bytes
