"""An adapter for each request."""

import dataclasses

import jax
import numpy as np
import pytest

from jax_engine import LoRARequest, plan
from jax_engine.loaders.placement import placer
from tests.support import families, oracle
from tests.support.adapters import SHAPES, random_adapter, write_adapter
from tests.support.helpers import (
    assert_no_page_is_held,
    assert_same_outputs,
    greedy,
    random_prompts,
    recorded_compiles,
    refused,
    seeded,
    small_llm,
    tokens_of,
)
from tests.support.internals import draft_counts_of, preempted_once

TWO_SLOTS = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
LOGITS = {"max_logprobs": -1, "logprobs_mode": "raw_logits", "skip_tokenizer_init": True}
PROMPT = random_prompts(40)[0]
PARAMS = seeded(0, 8, logprobs=0)


def generate(llm, prompts, params, adapters):
    return llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)


@pytest.fixture(scope="module")
def adapting(tiny_model):
    with small_llm(tiny_model, **TWO_SLOTS) as llm:
        llm.warmup()
        yield llm


def assert_matches_peft(network, folder, tmp_path, targets, **options):
    import peft
    import torch

    settings = {
        "all": {"r": 8, "lora_alpha": 4, "target_modules": "all-linear"},
        "some": {"r": 3, "use_rslora": True, "target_modules": targets, "layers_to_transform": [1]},
    }
    configs = {name: peft.LoraConfig(**own) for name, own in settings.items()}
    adapted = peft.get_peft_model(network, configs["all"], adapter_name="all")
    adapted.add_adapter("some", configs["some"])
    for name, values in adapted.named_parameters():
        if "lora_B" in name:
            values.data = 0.3 * torch.randn_like(values)
    adapted.save_pretrained(tmp_path)
    names = ["some", None, "all", "some", "all"]
    adapters = [name and LoRARequest(name, 1, tmp_path / name) for name in names]
    prompts = random_prompts(40, 7, 19, 3, 30, vocab_size=50)
    with small_llm(folder, dtype="float32", **TWO_SLOTS, **LOGITS, **options) as llm:
        results = generate(llm, prompts, greedy(5, logprobs=-1), adapters)
    for name, result in zip(names, results, strict=True):
        adapted.set_adapter(name or "all")
        adapted.base_model.enable_adapter_layers()
        if name is None:
            assert oracle.largest_error(adapted, result) > 0.01
            adapted.base_model.disable_adapter_layers()
        assert oracle.largest_error(adapted, result) < 1e-4


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("case", "targets", "options"),
    [
        ("qwen2", ["k_proj", "up_proj"], {"tensor_parallel_size": 2, "cpu_offload_gb": 1e-6}),
        ("phi-3", ["qkv_proj"], {"data_parallel_size": 2, "matmul_backend": "xla"}),
        ("gpt-2", ["c_attn"], {}),
        ("qwen3.5", ["o_proj"], {}),
    ],
)
def test_a_mixed_batch_matches_peft(case, targets, options, tmp_path):
    network = families.random_network(families.config_of(case))
    network.save_pretrained(tmp_path / "base")
    assert_matches_peft(network, tmp_path / "base", tmp_path, targets, **options)


@pytest.mark.oracle
def test_a_mixed_batch_matches_peft_over_4_bit_weights(tmp_path):
    """Each group of these weights is a multiple of a power of two, so 4 bits hold it exactly."""
    import torch

    network = families.random_network(families.config_of("mistral"))
    for name, values in network.state_dict().items():
        if name.endswith("_proj.weight"):
            codes = torch.randint(-8, 8, values.shape)
            codes[:, 0::64], codes[:, 1::64] = -8, 7
            values.copy_(codes / 32)
    network.save_pretrained(tmp_path / "base")
    assert_matches_peft(network, tmp_path / "base", tmp_path, ["v_proj"], quantization="int4")


@pytest.mark.all_buckets
def test_twenty_adapters_pass_through_two_slots_and_compile_nothing(adapting, llm):
    adapters = [random_adapter(seed, rank=1 + seed % 8) for seed in range(20)]
    mixed = [*adapters, None, *adapters[::3]]
    with recorded_compiles() as compiles:
        alone = {each: generate(adapting, PROMPT, PARAMS, each)[0] for each in mixed}
        adapting.reset_prefix_cache()
        with preempted_once(adapting, at_length=49):
            together = generate(
                adapting, [PROMPT] * len(mixed), dataclasses.replace(PARAMS, max_tokens=12), mixed
            )
    assert not compiles
    assert [each[:8] for each in tokens_of(together)] == tokens_of(map(alone.get, mixed))
    assert len({each.outputs[0].cumulative_logprob for each in alone.values()}) == 21
    assert_same_outputs([alone[None]], generate(llm, PROMPT, PARAMS, None))
    assert_no_page_is_held(adapting)


def test_the_prefix_cache_goes_by_an_adapters_content(adapting, tmp_path):
    def run(adapter):
        [result] = generate(adapting, PROMPT, PARAMS, adapter)
        return result.num_cached_tokens, result.outputs[0].cumulative_logprob

    adapting.reset_prefix_cache()
    cached, first = run(saved := write_adapter(tmp_path, 1))
    assert (cached, run(None)[0]) == (0, 0)
    assert run(random_adapter(1)) == (32, pytest.approx(first, abs=1e-4))
    write_adapter(tmp_path, 2)
    cached, second = run(saved)
    assert cached == 0
    assert abs(second - first) > 0.01


@pytest.mark.both_versions
def test_adapters_go_with_drafts_and_sleep_and_are_written_as_on_an_accelerator(
    adapting, tiny_model, monkeypatch
):
    adapters = [random_adapter(1), None, random_adapter(2), random_adapter(3)]
    expected = generate(adapting, [PROMPT] * 4, PARAMS, adapters)
    monkeypatch.setattr(placer, "adopts_host_arrays", lambda device: False)
    on_device = jax.tree.map(jax.numpy.asarray, adapters[0].lora_tensors)
    adapters[0] = dataclasses.replace(adapters[0], lora_tensors=on_device)
    drafts = {"model": tiny_model, "num_speculative_tokens": 2, "adaptive": False}
    with small_llm(tiny_model, speculative_config=drafts, **TWO_SLOTS) as llm:
        assert_same_outputs(generate(llm, [PROMPT] * 4, PARAMS, adapters), expected)
        assert draft_counts_of(llm)[1]
        llm.sleep(level=2)
        llm.update_weights(tiny_model)
        llm.wake_up()
        assert_same_outputs(generate(llm, [PROMPT] * 4, PARAMS, adapters[::-1]), expected[::-1])


def test_a_bad_adapter_is_refused_by_name_and_harms_no_running_request(adapting, llm, tmp_path):
    def with_tensors(**more):
        return dataclasses.replace(good, lora_tensors=good.lora_tensors | more)

    good, layer = random_adapter(1), "model.layers.0.mlp.up_proj"
    [expected] = tokens_of(generate(adapting, PROMPT, PARAMS, good))
    stream = adapting.stream(PROMPT, PARAMS, lora_request=good)
    outputs = [next(stream)]
    cut = write_adapter(tmp_path, 0)
    (weights := tmp_path / "adapter_model.safetensors").write_bytes(weights.read_bytes()[:-9])
    for adapter, cause in [
        (random_adapter(0, rank=9), "'adapter 0': .* has rank 9, and max_lora_rank is 8"),
        (random_adapter(0, shapes=SHAPES | {"mlp.up_proj": (99, 72)}), "trained on this model"),
        (random_adapter(0, layers=4), "layers.3.* has no LoRA slot"),
        (cut, "truncated or damaged"),
        (LoRARequest("absent", 1, tmp_path / "absent"), "there is no folder"),
        (with_tensors(**{"lm_head.weight": np.ones((9, 72))}), "no LoRA factor, as lm_head"),
        (with_tensors(**{f"{layer}.lora_magnitude_vector": np.ones(107)}), "magnitude_vector"),
        (with_tensors(**{f"{layer}.lora_A.weight": np.full((4, 72), np.nan)}), "NaN"),
        (dataclasses.replace(good, peft_config={"peft_type": "IA3"}), "peft_type='IA3'"),
        ([good, good], "1 prompts but 2 lora_request"),
    ]:
        with refused(cause):
            generate(adapting, PROMPT, PARAMS, adapter)
    assert [token for own in tokens_of([*outputs, *stream]) for token in own] == expected
    with refused("enable_lora=True"):
        generate(llm, PROMPT, PARAMS, good)
    with refused("peft_config must be a mapping"):
        LoRARequest("a", 1, lora_tensors={})


def test_the_plan_counts_the_slots_and_a_pooling_model_has_none(tiny_model):
    plain, adapted = (plan(tiny_model, "h100", **own).memory for own in ({}, TWO_SLOTS))
    assert adapted.adapter_bytes == adapted.weight_bytes - plain.weight_bytes > 0
    with refused("enable_lora is for models that generate"):
        small_llm(tiny_model, runner="pooling", enable_lora=True)
