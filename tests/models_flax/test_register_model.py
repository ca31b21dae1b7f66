"""Families from outside the package, through the public interface."""

import json
import re
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest
from flax import nnx

import jax_engine
from jax_engine import ModelError, ModelFamily, register_model
from jax_engine.models_flax import plugins
from tests.support import oracle
from tests.support.families import SIZES, random_network
from tests.support.helpers import (
    assert_same_weights,
    first_output,
    generate,
    greedy,
    random_prompts,
    refused,
    small_llm,
)
from tests.support.quantized import logits_llm
from tests.support.tiny_models import edit_tensors, write_model

MANUAL = (Path(__file__).parents[2] / "docs/own-models.md").read_text()
[EXAMPLE] = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
MINE = {"hf_overrides": {"architectures": ["Mine"]}, "max_num_batched_tokens": 4}


@pytest.fixture(autouse=True)
def _nothing_registered(monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})


@pytest.mark.oracle
def test_the_manuals_example_matches_transformers_and_converts(tmp_path):
    network = random_network({"model_type": "arcee", **SIZES})
    network.save_pretrained(source := tmp_path / "source")
    with refused("'ArceeForCausalLM' is not supported.*register_model", ModelError):
        logits_llm(source)
    exec(EXAMPLE, {})
    converted = jax_engine.convert(source, tmp_path / "converted", skip_tokenizer_init=True)
    options = {"tensor_parallel_size": 3, "cpu_offload_gb": 1, "max_num_batched_tokens": 8}
    with logits_llm(source, **options) as llm, logits_llm(converted, **options) as restored:
        assert_same_weights(restored, llm)
        results = generate(llm, random_prompts(20, 3, vocab_size=100), greedy(8, logprobs=-1))
    assert max(oracle.largest_error(network, result) for result in results) < 1e-4


def test_the_command_finds_an_entry_point(tmp_path, monkeypatch, capsys):
    from jax_engine.serving.cli import main

    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    entries = "[jax_engine.models]\nMine = my_models:arcee\nBroken = my_models:nothing\n"
    (info / "entry_points.txt").write_text(entries)
    (tmp_path / "my_models.py").write_text(EXAMPLE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, status in (("Mine", 0), ("Broken", 2)):
        (tmp_path / "config.json").write_text(json.dumps({"architectures": [name], **SIZES}))
        assert main(["plan", str(tmp_path), "--target", "v5e-1"]) == status
    del sys.modules["my_models"]
    assert "the entry point my_models:nothing for Broken failed" in capsys.readouterr().err


def layer_with(forward):
    class Layer(nnx.Module):
        def __init__(self, config, build):
            self.attention, self.mlp = build.attention(), build.mlp()
            self.first, self.second = map(build.norm, ("input_layernorm", "ln2"))

        __call__ = forward

    return Layer


def test_other_names_and_changed_code(llm, tmp_path):
    def rename(tensors):
        for name in list(tensors):
            own = name.replace("layers.", "h.").replace("post_attention_layernorm", "ln2")
            tensors[own] = tensors.pop(name)
        tensors["model.h.0.spare"] = tensors["model.norm.weight"].copy()

    def tokens(layer=None):
        names = {"layer": "h.{}.", "mlp_norm": "ln2", "unused": r"\.spare$"}
        register_model("Mine", ModelFamily(base="LlamaForCausalLM", names=names, layer=layer))
        with small_llm(tmp_path, **MINE) as own:
            return first_output(own, "The dog", greedy(6)).token_ids

    def forward(self, x, context):
        x += self.attention(self.first(x), context)
        return x + gain * self.mlp(self.second(x), context)

    edit_tensors(write_model(tmp_path), rename)
    layer, gain = layer_with(forward), 1
    assert tokens() == tokens(layer) == first_output(llm, "The dog", greedy(6)).token_ids
    gain = -5  # No program of the earlier code may come from the cache.
    assert tokens(layer) != tokens()
    with refused("must call its attention exactly once", ModelError):
        tokens(layer_with(lambda self, x, context: x))


class WithOwnArray(nnx.Module):
    def __init__(self, config, build):
        self.attention, self.gain = build.attention(), nnx.Param(jnp.ones(3))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"base": "Llama"}, "the base of Mine, 'Llama', is no built-in architecture"),
        ({"layer": WithOwnArray}, "parameters all come from its LayerBuilder"),
        ({"layer": lambda config, build: build.norm("a")}, r"must keep one attention\(\)"),
        ({"layer": 3}, "layer must be a function or a class"),
        ({"config": lambda config: None}, "config returns must be a dictionary"),
        ({"names": {"body": "x."}}, "a key of names must be one of"),
        ({"names": {"layer": "h."}}, "must be like 'layers"),
        ({"names": {"qkv": ["a", "b"]}}, "must have 1 or 3 names"),
        ({"names": {"unused": ["("]}}, "must be regular expressions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_family_that_cannot_work(tiny_model, fields, cause):
    with refused(cause, jax_engine.JaxEngineError):
        register_model("Mine", ModelFamily(**{"base": "LlamaForCausalLM", **fields}))
        small_llm(tiny_model, **MINE)
