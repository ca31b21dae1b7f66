"""`lora=`, against the model that PEFT itself merges and saves."""

import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_engine import ModelError, convert
from tests.support import families, quantized
from tests.support.helpers import assert_same_weights, refused, small_llm
from tests.support.internals import weights_of
from tests.support.pooling import edit_json

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore::UserWarning")]

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
TABLES = {"target_modules": ["embed_tokens", "lm_head"]}
CASES = {
    "all linear": ("mistral", {"target_modules": "all-linear"}),
    "patterns": (
        "mistral",
        {
            **ATTENTION,
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"^model.layers.1.self_attn.q_proj": 3, "v_proj": 20},
        },
    ),
    "dora": ("mistral", {"target_modules": ["embed_tokens", "o_proj"], "use_dora": True}),
    "biases": ("qwen2", {**ATTENTION, "lora_bias": True, "bias": "all"}),
    "fused": ("phi-3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "transposed": ("gpt-2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "tables": ("mistral", TABLES),
    "mica": ("mistral", {**ATTENTION, "init_lora_weights": "mica"}),
    "nora": ("mistral", {**ATTENTION, "init_lora_weights": "nora"}),
    "tied tables": ("qwen3", TABLES),
    "tied adapters": ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved head": ("qwen3", {**ATTENTION, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved and tied": (
        "qwen3",
        {**ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}


def write_all(folder, case, **saving):
    import peft
    import torch

    family, settings = CASES[case]
    network = families.random_network(families.config_of(family))
    network.save_pretrained(folder / "base")
    adapted = peft.get_peft_model(network, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for values in (each for each in adapted.parameters() if each.requires_grad):
            values += 0.1 * torch.randn_like(values)
    adapted.save_pretrained(folder / "adapter", **saving)
    adapted.merge_and_unload().save_pretrained(folder / "merged")


def load(folder, **options):
    return small_llm(folder, skip_tokenizer_init=True, **options)


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_of_pefts_merge(case, tmp_path):
    write_all(tmp_path, case, safe_serialization=case != "fused")
    split = {"tensor_parallel_size": 2}
    with (
        load(tmp_path / "base", lora=tmp_path / "adapter", **split) as ours,
        load(tmp_path / "merged", **split) as theirs,
    ):
        close = lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6, rtol=0)  # noqa: E731
        jax.tree.map(close, weights_of(ours), weights_of(theirs))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    write_all(folder := tmp_path_factory.mktemp("lora"), "all linear")
    return folder


def test_it_is_merged_before_it_is_quantized_or_converted(saved, tmp_path):
    options = {"lora": saved / "adapter", "quantization": "int8"}
    stored = convert(saved / "base", tmp_path / "out", skip_tokenizer_init=True, **options)
    with load(saved / "base", **options) as direct, load(stored) as converted:
        assert_same_weights(direct, converted)
        logits = []
        for folder in (stored, saved / "merged", saved / "base"):
            with quantized.logits_llm(folder) as llm:
                logits.append(quantized.logits_of(llm, [5, 6, 7]))
    assert abs(logits[0] - logits[1]).max() < 0.1 * abs(logits[0] - logits[2]).max()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"task_type": "SEQ_CLS"}, "task_type='SEQ_CLS'.*needs a classifier"),
        ({"alpha_pattern": [2]}, "'alpha_pattern' in adapter_config.json must be an object"),
        ({"lora_alpha": "6"}, "lora_alpha .* must be a number"),
    ],
)
def test_an_adapter_that_would_merge_wrongly_is_refused(saved, tmp_path, changes, cause):
    edit_json(shutil.copytree(saved / "adapter", tmp_path / "a") / "adapter_config.json", **changes)
    with refused(cause, ModelError):
        load(saved / "base", lora=tmp_path / "a")


def test_a_trainers_adapter_stands_for_its_base_model_with_it(saved, tmp_path):
    def as_compiled_and_checkpointed(name):
        return "_orig_mod." + name.replace(".self_attn", "._checkpoint_wrapped_module.self_attn")

    folder = shutil.copytree(saved / "adapter", tmp_path / "checkpoint-500")
    tensors = load_file(path := folder / "adapter_model.safetensors")
    save_file({as_compiled_and_checkpointed(name): each for name, each in tensors.items()}, path)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(saved / "base"))
    with load(folder) as alone, load(saved / "base", lora=saved / "adapter") as both:
        assert_same_weights(alone, both)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    with refused("only an adapter.*there is no folder .*gone.*give this as `lora`", ModelError):
        load(folder)


def test_the_wrong_model_or_folder_is_refused(saved, tiny_model):
    for model, options, cause in [
        (tiny_model, {}, "has shape .* trained on this model"),
        (quantized.FOLDER / "awq", {}, "no unquantized tensor"),
        (saved / "base", {"load_format": "dummy"}, "needs real weights"),
        (saved / "base", {"lora": saved / "base"}, "cannot read .*adapter_config.json"),
    ]:
        with refused(cause):
            load(model, **{"lora": saved / "adapter", **options})
