"""Each key of a model's files is honoured or named, and checkpoints load as trainers save them."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from jax_engine import EngineOptions, ModelError, SamplingParams, convert
from jax_engine.config.source import ModelSource
from jax_engine.console import notice
from jax_engine.loaders.hub import lazy_tokenizer
from jax_engine.loaders.hub.lazy_tokenizer import LazyTokenizer
from jax_engine.loaders.hub.model_files import ModelFiles
from jax_engine.loaders.hub.tokenizer import load_tokenizer
from jax_engine.models_flax.registry import read_spec
from tests.support import tiny_models
from tests.support.families import config_of
from tests.support.helpers import (
    SMALL_LIMITS,
    assert_same_weights,
    first_output,
    greedy,
    refused,
    small_llm,
)
from tests.support.pooling import (
    ENCODER,
    assert_close,
    decoder_config,
    edit_json,
    run,
    write_network,
)
from tests.support.tiny_models import CONFIG, edit_tensors, write_model

TEXTS = ["The quick brown fox jumps over the lazy dog. " * 3, "no", "What is the capital?"]


@pytest.fixture(autouse=True)
def _fresh_notices():
    notice.cache_clear()


def source_of(folder, files=(), **options):
    for name, content in {"config.json": CONFIG, **dict(files)}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return ModelSource(str(folder), EngineOptions(**{"skip_tokenizer_init": True, **options}))


@pytest.mark.oracle
def test_a_decoder_that_attends_both_ways(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    config = decoder_config("qwen2", is_causal=False, sliding_window=7)  # In two of its layers.
    write_network(tmp_path / "base", config, "AutoModel")
    edit_json(tmp_path / "base/tokenizer_config.json", pad_token="<tool>", chat_template=None)
    stages = [modules.Transformer(str(tmp_path / "base"), max_seq_length=24), modules.Pooling(48)]
    SentenceTransformer(modules=stages, truncate_dim=20).save(
        str(tmp_path), create_model_card=False
    )
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS * 2)
    with small_llm(tmp_path, block_size=8) as llm:
        results = llm.embed(TEXTS * 2, truncate_prompt_tokens=-1)
    assert len(results[0].prompt_token_ids) == 24
    assert_close(results, expected)


@pytest.mark.oracle
def test_a_classifier_reads_the_last_token_that_is_no_padding(tmp_path):
    config = decoder_config("mistral", num_labels=1, num_hidden_layers=1)
    network = write_network(tmp_path, config, "AutoModelForSequenceClassification")
    prompts = [{"prompt_token_ids": ids} for ids in ([5, 2, 6, 2, 2], [2, 2], [2, 5])]
    with small_llm(tmp_path) as llm:
        assert_close(llm.reward(prompts), [run(network, each, "logits") for each in prompts])


@pytest.mark.oracle
@pytest.mark.parametrize("case", ["gpt-2", "mistral"])
def test_a_decoders_token_classifier_has_transformers_head(tmp_path, case):
    config = decoder_config(case, token_classification_bias=False, num_hidden_layers=1)
    network = write_network(tmp_path, config, "AutoModelForTokenClassification")
    [head] = read_spec(json.loads((tmp_path / "config.json").read_text())).pooler.projections
    assert head.bias == (getattr(network, head.name).bias is not None)


@pytest.mark.oracle
def test_a_cross_encoder_as_sentence_transformers_saves_it(tmp_path):
    import torch
    from sentence_transformers import CrossEncoder

    config = {**ENCODER, "model_type": "bert", "num_labels": 1, "num_hidden_layers": 1}
    write_network(tmp_path / "base", config, "AutoModelForSequenceClassification")
    edit_json(tmp_path / "base/tokenizer_config.json", pad_token="<tool>", chat_template=None)
    model = CrossEncoder(str(tmp_path / "base"), activation_fn=torch.nn.Identity(), max_length=20)
    model.save(str(tmp_path), create_model_card=False)
    expected = CrossEncoder(str(tmp_path), device="cpu").predict([("dog", each) for each in TEXTS])
    with small_llm(tmp_path) as llm:
        assert_close(llm.score("dog", TEXTS, truncate_prompt_tokens=-1), expected[:, None])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"is_causal": False}, "is_causal is false.*cannot generate"),
        ({"per_layer_config": {"1": {"hidden_act": "relu"}}}, "per_layer_config"),
        ({"configuration_files": ["config.5.0.json"]}, "configuration_files"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "what Llama does.*hf_overrides"),
        ({**ENCODER, "architectures": ["BertModel"], "is_causal": True}, "is_causal True"),
        (
            {**config_of("gemma 4 unified"), "architectures": None}
            | {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}},
            "rms_norm_eps in .* per_layer_config",
        ),
    ],
)
def test_a_key_of_the_config_that_is_refused(changes, cause):
    with refused(cause, ModelError):
        read_spec(CONFIG | changes)


@pytest.mark.parametrize(
    ("saved", "meant"),
    [
        ("FSDPLlamaForCausalLM", "LlamaForCausalLM"),
        ("FSDPLlamaForSequenceClassification", "LlamaForSequenceClassification"),
        ("OptimizedModule", "LlamaForCausalLM"),
        ("AutoModelForCausalLMWithValueHead", "LlamaForCausalLM"),
        ("PeftModelForSequenceClassification", "LlamaForSequenceClassification"),
    ],
)
def test_an_architecture_that_names_a_trainers_wrapper(saved, meant):
    assert read_spec(CONFIG | {"architectures": [saved]}) == read_spec(
        CONFIG | {"architectures": [meant]}
    )


def test_the_model_type_wins_over_the_architecture_but_not_over_an_override(tmp_path):
    files = {"config.json": CONFIG | {"model_type": "mistral", "sliding_window": 9}}
    for overrides, window in [({}, 9), ({"architectures": ["LlamaForCausalLM"]}, None)]:
        spec = source_of(tmp_path, files, hf_overrides=overrides).description.spec
        assert spec.layers[0].window == window


def test_an_unknown_model_type_is_named(tmp_path, caplog):
    source_of(tmp_path, {"config.json": CONFIG | {"model_type": "llama_bidirec"}})
    assert "'llama_bidirec' is unknown, so it is read as LlamaForCausalLM" in caplog.text


def test_a_checkpoint_from_within_a_trainer(llm, tmp_path, caplog):
    def edit(tensors):
        tensors["model.layers.0.mlp._extra_state"] = np.ones(3, np.uint8)
        for name in list(tensors):
            inner = name.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp.")
            tensors[f"module.pretrained_model.{inner}"] = tensors.pop(name)
        tensors["module.v_head.summary.weight"] = np.ones((1, 72), np.float32)

    changes = {
        "architectures": ["FSDPLlamaForCausalLM"],
        "transformers_weights": "last.safetensors",
    }
    folder = edit_tensors(write_model(tmp_path / "model", **changes), edit)
    (folder / "model.safetensors").rename(folder / "last.safetensors")
    (folder / "model.safetensors").write_text("an earlier one")
    (folder / "adapter_config.json").write_text("{}")
    with small_llm(folder) as own, small_llm(convert(folder, tmp_path / "out")) as converted:
        assert_same_weights(own, llm)
        assert_same_weights(converted, llm)
        own.update_weights(folder)
        assert_same_weights(own, llm)
    assert "the new weights' v_head is left out" in caplog.text
    assert "the checkpoint's v_head is left out" in caplog.text
    assert "adapter (adapter_config.json) beside the weights" in caplog.text
    edit_json(folder / "config.json", transformers_weights="../last.safetensors")
    with refused("outside the model's folder", ModelError):
        small_llm(folder)


def test_what_a_trainer_has_yet_to_join_is_explained(tmp_path):
    def as_peft_holds_it(tensors):
        module = "model.layers.0.self_attn.q_proj"
        tensors[f"{module}.base_layer.weight"] = tensors.pop(f"{module}.weight")

    with refused("an adapter within .*merge_and_unload", ModelError):
        small_llm(edit_tensors(write_model(tmp_path), as_peft_holds_it))
    (tmp_path / "model.safetensors").rename(tmp_path / "__0_0.distcp")
    with refused("trainer's shards.*merge-weights", ModelError):
        small_llm(tmp_path)


def test_quantizers_that_write_no_quantization_config(tmp_path):
    def scheme(algorithm):
        settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
        return source_of(
            tmp_path, {"hf_quant_config.json": {"quantization": settings}}
        ).description.scheme

    assert scheme("NVFP4").method == "modelopt"
    with refused("quant_algo 'W4A8_AWQ' in hf_quant_config.json is not supported", ModelError):
        scheme("W4A8_AWQ")
    assert scheme(None) is None
    source = source_of(tmp_path, {"config.json": CONFIG | {"quantization": {"bits": 4}}})
    with refused("'mlx' in config.json is not supported", ModelError):
        _ = source.description.scheme


def test_a_generation_config_is_applied_or_named_when_it_is_used(tmp_path, caplog):
    write_model(tmp_path)
    settings = {"stop_strings": ["\n\n"], "suppress_tokens": [7, 9999], "max_length": 256}
    settings |= {"num_beams": 4, "do_sample": False, "typical_p": 1.0, "bad_words_ids": []}
    source = source_of(tmp_path, {"generation_config.json": settings}, skip_tokenizer_init=False)
    defaults = source.generation_defaults()
    assert not caplog.text
    assert defaults.sampling_params() == SamplingParams(stop=["\n\n"], logit_bias={7: -100})
    assert caplog.text.endswith("not applied: do_sample=False, num_beams=4\n")


def test_without_a_generation_config_the_config_has_the_defaults(tmp_path, caplog):
    older = {"temperature": 0.5, "top_k": 50, "do_sample": False, "max_length": 20, "num_beams": 1}
    defaults = source_of(tmp_path, {"config.json": CONFIG | older}).generation_defaults()
    assert defaults.sampling_params() == SamplingParams(temperature=0.5)
    assert not caplog.text


@pytest.mark.oracle
def test_no_key_of_transformers_generation_config_or_pefts_is_unknown():
    """If this fails, the library has a new key: honour it, name it, or list it here."""
    import dataclasses

    from peft import LoraConfig
    from transformers import GenerationConfig

    from jax_engine.loaders import lora
    from jax_engine.requests.generation import defaults

    generation = [
        "eos_token_id",
        "stop_strings",
        "suppress_tokens",
        "bos_token_id",
        "pad_token_id",
        "decoder_start_token_id",
        "transformers_version",
        "early_stopping",
        "length_penalty",
        "diversity_penalty",
        "num_beam_groups",
        "low_memory",
        "renormalize_logits",
        "remove_invalid_values",
        "return_dict_in_generate",
        "use_cache",
        "cache_config",
        "cache_implementation",
        "max_cache_len",
        "compile_config",
        "disable_compile",
        "continuous_batching_config",
        "prefill_chunk_size",
        "use_mtp",
        "is_assistant",
        "speculation_type",
        "num_assistant_tokens",
        "num_assistant_tokens_schedule",
        "prompt_lookup_num_tokens",
        "max_matching_ngram_size",
        "target_lookbehind",
    ]
    keys = {k for k in vars(GenerationConfig()) if not k.startswith(("_", "output_", "assistant_"))}
    assert keys <= {*defaults._FIELDS, *defaults._UNAPPLIED, *generation}
    adapter = [
        "peft_type",
        "task_type",
        "base_model_name_or_path",
        "revision",
        "init_lora_weights",
        "lora_alpha",
        "alpha_pattern",
        "use_rslora",
        "modules_to_save",
        "ensure_weight_tying",
        "r",
        "rank_pattern",
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "bias",
        "lora_bias",
        "use_dora",
        "fan_in_fan_out",
        "auto_mapping",
        "peft_version",
        "inference_mode",
        "lora_dropout",
        "megatron_config",
        "megatron_core",
        "runtime_config",
        "qalora_group_size",
        "loftq_config",
        "eva_config",
        "corda_config",
        "astra_config",
        "lora_ga_config",
    ]
    assert {each.name for each in dataclasses.fields(LoraConfig)} <= {*lora._UNSUPPORTED, *adapter}


def modules_of(*kinds):
    classes = (kind if "." in kind else f"sentence_transformers.models.{kind}" for kind in kinds)
    return [{"type": name, "path": f"{i}_M" if i else ""} for i, name in enumerate(classes)]


EMBEDDER = {"modules.json": modules_of("Transformer", "Pooling"), "1_M/config.json": {}}
TEXT, GENERAL = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": modules_of("MLMTransformer", "SpladePooling")}, "SpladePooling"),
        ({"modules.json": modules_of("Transformer", "pylate.Dense")}, "pylate.Dense"),
        ({"modules.json": modules_of("custom.Transformer", "Pooling")}, "custom.Transformer"),
        ({"1_M/config.json": {"pooling_mode": ["mean", "median"]}}, "median"),
        ({TEXT: {"config_args": {"is_causal": False}}}, "is_causal in config_args"),
        ({TEXT: {"tokenizer_name_or_path": "other"}}, "tokenizer_name_or_path"),
        ({TEXT: {"transformer_task": "fill-mask"}}, "transformer_task fill-mask"),
        ({TEXT: {"modality_config": {"text": {"method_output_name": "x"}}}}, "method_output_name"),
        ({GENERAL: {"prompts": ["a"]}}, f"'prompts' in {GENERAL} must be an object"),
        (
            {
                "modules.json": modules_of("Transformer", "Pooling", "Normalize"),
                "2_M/config.json": {"module_input_name": "token_embeddings"},
            },
            "Normalize module's module_input_name",
        ),
    ],
)
def test_a_key_of_sentence_transformers_that_is_refused(tmp_path, files, cause):
    with refused(cause, ModelError):
        source_of(tmp_path, EMBEDDER | files)
    assert source_of(tmp_path, runner="generate").description.spec.pooler is None


def test_keys_of_sentence_transformers_that_are_read_or_named(tmp_path, caplog):
    arguments = {"tokenizer_args": {"model_max_length": 9}, "model_args": {"dtype": "float32"}}
    files = EMBEDDER | {TEXT: {"max_seq_length": 30, **arguments}}
    spec = source_of(tmp_path, files).description.spec
    assert (spec.pooler.pooling, spec.usual_length, caplog.text) == ("MEAN", 9, "")
    pooling = {"pooling_mode": "cls", "pooling_mode_max_tokens": True, "include_prompt": False}
    general = {"similarity_fn_name": "dot", "prompts": {"query": "q: "}}
    source = source_of(tmp_path, {"1_M/config.json": pooling, GENERAL: general})
    assert source.description.spec.pooler.pooling == "CLS"
    assert "similarity_fn_name is dot" in caplog.text
    assert "include_prompt is false" in caplog.text


@pytest.mark.parametrize(
    ("fourth", "settings", "pieces"),
    [("[INST]", {}, 3), ("[INST]", {"fix_mistral_regex": False}, 1), ("$", {}, 1)],
)
def test_mistrals_regex_is_mended_in_its_own_vocabulary_alone(tmp_path, fourth, settings, pieces):
    """Mistral's takes digits one at a time. Its first files had GPT-4's, which takes three."""
    words = ["<unk>", "<s>", "</s>", fourth, *map(str, range(100_001))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for name, content in {
        "config.json": {"model_type": "mistral", "transformers_version": "4.50.0"},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **settings},
        "chat_template.json": {"chat_template": "the processor's"},
    }.items():
        (tmp_path / name).write_text(json.dumps(content))
    loaded = load_tokenizer(ModelFiles(str(tmp_path)))
    assert (len(loaded.tokenize("123")), loaded.chat_template) == (pieces, "the processor's")


@pytest.mark.parametrize(
    "make", [tiny_models.byte_level_tokenizer, tiny_models.sentencepiece_tokenizer]
)
def test_a_saved_tokenizer_answers_as_transformers_does(tmp_path, monkeypatch, make):
    backend = make()
    backend.enable_truncation(3)
    backend.enable_padding(length=99)
    files = ModelFiles(str(tiny_models.write_tokenizer(tmp_path, backend)))
    whole = LazyTokenizer(files).whole()
    with monkeypatch.context() as patch:
        patch.setattr(lazy_tokenizer, "load_tokenizer", None)
        saved, plain = LazyTokenizer(files), {"clean_up_tokenization_spaces": False}
        for text, adds in itertools.product(
            [*tiny_models.CORPUS[:3], " a .</s> b", ""], [True, False]
        ):
            assert (ids := saved.encode(text, adds)) == whole.encode(text, add_special_tokens=adds)
            assert saved.decode(ids, **plain) == whole.decode(ids, **plain)
        for name in ("eos_token_id", "all_special_ids", "added_tokens_decoder"):
            assert getattr(saved, name) == getattr(whole, name)
        assert saved.get_vocab() == whole.get_vocab()
        assert [*map(saved.convert_ids_to_tokens, range(410))] == whole.convert_ids_to_tokens(
            range(410)
        )
    saved.add_tokens(["brown fox"])  # A user's change counts at once, and so does a new file.
    assert saved.encode("brown fox", add_special_tokens=False) == [len(whole)]
    backend.add_tokens(["lazy dog"])
    tiny_models.write_tokenizer(tmp_path, backend)
    assert LazyTokenizer(files).encode("lazy dog", add_special_tokens=False) == [
        backend.token_to_id("lazy dog")
    ]


def test_a_second_start_from_a_folder_imports_neither_transformers_nor_the_hub(tiny_model, llm):
    script = f"""
import sys
import jax_engine.serving.cli
from jax_engine import LLM, SamplingParams
llm = LLM({str(tiny_model)!r}, **{SMALL_LIMITS})
print(ascii(llm.generate("The dog", SamplingParams(temperature=0, stop="?!"))[0].outputs[0].text))
assert "transformers" not in sys.modules and "huggingface_hub" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == ascii(first_output(llm, "The dog", greedy(ignore_eos=False)).text)
