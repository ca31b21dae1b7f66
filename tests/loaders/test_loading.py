"""Model folders, sound and broken."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jax_engine import LLM, ModelError
from jax_engine.loaders.placement import blocks, placer
from tests.support.helpers import first_output, greedy, random_prompts, refused, small_llm
from tests.support.internals import weights_of
from tests.support.tiny_models import CONFIG, edit_tensors, write_model

[PROMPT] = random_prompts(16)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj.weight"


def tokens_from(folder, **options):
    with small_llm(folder, **options) as llm:
        return first_output(llm, PROMPT, greedy()).token_ids


def test_ordinary_variations_load_the_same_model(llm, tiny_model, tmp_path):
    def add_buffer(tensors):
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)

    sharded = write_model(tmp_path / "with [odd] name", shards=8)
    (sharded / "consolidated.safetensors").write_text("not named by the index")
    (sharded / "config.json").write_text(json.dumps(CONFIG, indent=2), "utf-8-sig", newline="\r\n")
    settings = sharded / "tokenizer_config.json"
    settings.write_text(settings.read_text(), "utf-16")
    renamed = edit_tensors(write_model(tmp_path / "renamed"), add_buffer)
    (renamed / "model.safetensors").rename(renamed / "weights.safetensors")
    (renamed / "tokenizer.json").unlink()
    expected = first_output(llm, PROMPT, greedy()).token_ids
    assert tokens_from(sharded) == tokens_from(renamed, tokenizer=tiny_model) == expected


def test_a_padded_vocabulary_a_wrappers_prefix_and_zero_biases_are_ordinary(llm, tmp_path):
    def edit(tensors):
        for name in (EMBEDDING, HEAD):
            tensors[name] = np.pad(tensors[name], [(0, 38), (0, 0)], constant_values=9)
        tensors[UP.replace("weight", "bias")] = np.zeros(107, np.float32)
        tensors.update({f"_orig_mod.{name}": tensors.pop(name) for name in list(tensors)})

    expected = first_output(llm, PROMPT, greedy()).token_ids
    assert tokens_from(edit_tensors(write_model(tmp_path), edit)) == expected


@pytest.mark.parametrize("stored", [(EMBEDDING, HEAD), (HEAD,)])
def test_a_tied_head_that_is_stored_is_held_once(tmp_path, stored):
    def edit(tensors):
        tensors.update(dict.fromkeys(stored, tensors.pop(EMBEDDING)))

    folder = write_model(tmp_path, tie_word_embeddings=True)
    with small_llm(folder) as plain, small_llm(edit_tensors(folder, edit)) as llm:
        assert llm.memory_plan == plain.memory_plan
        assert first_output(llm, PROMPT, greedy()) == first_output(plain, PROMPT, greedy())


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(llm, tiny_model):
    tokens = tokens_from(tiny_model, hf_overrides={"tie_word_embeddings": True})
    assert tokens == first_output(llm, PROMPT, greedy()).token_ids


@pytest.mark.both_versions
def test_an_accelerators_arrays_are_filled_in_place_a_piece_at_a_time(llm, tiny_model, monkeypatch):
    monkeypatch.setattr(placer, "adopts_host_arrays", lambda device: False)
    monkeypatch.setattr(placer, "STAGED_BYTES", 70_000)
    monkeypatch.setattr(blocks, "PIECE_WEIGHTS", 1)
    with small_llm(tiny_model) as staged:
        for ours, whole in zip(*(weights_of(each) for each in (staged, llm)), strict=True):
            np.testing.assert_array_equal(ours, whole)


@pytest.mark.both_versions
def test_each_share_is_made_on_its_own_device(tiny_model, monkeypatch):
    """A share that is made on the first device and then copied would need room on both."""
    monkeypatch.setattr(placer, "adopts_host_arrays", lambda device: False)
    monkeypatch.setattr(placer, "STAGED_BYTES", 10_000)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        with small_llm(tiny_model, tensor_parallel_size=3) as llm:
            llm.sleep(level=2)
            llm.update_weights(load_file(tiny_model / "model.safetensors"))
        with pytest.raises(jax.errors.JaxRuntimeError, match="device-to-device"):
            jax.numpy.zeros(99, device=jax.devices()[1])


def test_overrides_replace_the_configs_values(llm, tiny_model):
    assert (
        tokens_from(tiny_model, hf_overrides={"rope_theta": 2.0})
        != first_output(llm, PROMPT, greedy()).token_ids
    )


def test_dummy_weights_need_only_a_config_and_suit_any_mesh(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    options = {"load_format": "dummy", "skip_tokenizer_init": True}
    assert tokens_from(tmp_path, **options) == tokens_from(
        tmp_path, tensor_parallel_size=2, **options
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"architectures": ["MambaForCausalLM"]},
            "architecture 'MambaForCausalLM' is not supported",
        ),
        (
            {"architectures": ["X"], "auto_map": {"AutoModelForCausalLM": "x.X"}},
            "needs remote code",
        ),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "RoPE type 'dynamic' is not supported"),
        ({"rope_scaling": {"rope_type": "linear"}}, "has no 'factor'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq' .* not supported.*gptq, awq"),
        ({"jax_engine_format": 99}, "is in format 99.*upgrade"),
        ({"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({"hidden_size": None}, "has no 'hidden_size'"),
        (
            {"num_hidden_layers": "3"},
            "'num_hidden_layers' in config.json must be a positive integer",
        ),
        ({"num_key_value_heads": 2}, "no multiple of its 2 KV heads"),
        ({"head_dim": 1024}, "above the limit of 512"),
        ({"num_hidden_layers": 4}, "lacks tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "has tensor model.layers.2.*does not explain"),
        (
            {"intermediate_size": 100},
            r"has shape \[72, 107\], but config.json calls for \[72, 100\]",
        ),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_served(tiny_model, changes, cause):
    with refused(cause, ModelError):
        LLM(tiny_model, hf_overrides=changes)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-100], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: data[:100], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: b"", "model.safetensors is truncated"),
        (
            "model.safetensors",
            lambda data: b"version https://git-lfs.github.com/spec/v1\n",
            "Git LFS",
        ),
        ("model.safetensors", None, "no weights in safetensors, PyTorch or Orbax format"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "config.json must hold a JSON object"),
        ("config.json", None, "cannot read .*config.json"),
        ("tokenizer.json", lambda data: data[:-99], "tokenizer.json is not valid JSON"),
        ("tokenizer.json", lambda data: b"{}", "cannot load the tokenizer"),
        ("tokenizer.json", None, "has no tokenizer.json"),
    ],
)
def test_a_damaged_file(tmp_path, name, damage, cause):
    path = write_model(tmp_path) / name
    if damage is None:
        path.unlink()
    else:
        path.write_bytes(damage(path.read_bytes()))
    with refused(cause, ModelError):
        LLM(tmp_path)


def test_a_missing_shard(tmp_path):
    (write_model(tmp_path, shards=3) / "model-00002-of-00003.safetensors").unlink()
    with refused("model-00002-of-00003.safetensors is missing", ModelError):
        LLM(tmp_path)


def test_a_tensor_of_integers(tmp_path):
    edit_tensors(
        write_model(tmp_path), lambda tensors: tensors.update({UP: tensors[UP].astype(np.int8)})
    )
    with refused(f"{UP} has the unsupported type int8.*quantization_config", ModelError):
        LLM(tmp_path)


def test_a_bias_that_the_config_does_not_call_for(tmp_path):
    write_model(tmp_path, mlp_bias=True)
    with refused(r"has tensor .*proj.bias \(in model.safetensors\).*does not explain", ModelError):
        LLM(tmp_path, hf_overrides={"mlp_bias": False})


def test_an_index_that_points_outside_the_folder(tmp_path):
    index = write_model(tmp_path, shards=2) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-00001", "../model-00001"))
    with refused("outside the model's folder", ModelError):
        LLM(tmp_path)


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (
            ["adapter_config.json", "adapter_model.safetensors"],
            "only an adapter.*give this as `lora`",
        ),
        (["tiny-Q4_K_M.gguf"], r"GGUF format \(tiny-Q4_K_M.gguf\).*quantization="),
    ],
)
def test_a_folder_of_another_kind(tmp_path, names, cause, has_config):
    for name in names:
        (tmp_path / name).write_text("{}")
    if has_config:
        (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with refused(cause, ModelError):
        LLM(tmp_path, skip_tokenizer_init=True)


def test_a_path_that_is_no_model_folder(tiny_model):
    with refused("there is no folder", ModelError):
        LLM(tiny_model / "absent")
    with refused("is a file", ModelError):
        LLM(tiny_model / "config.json")
