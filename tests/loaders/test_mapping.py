"""A trainer's own names and layouts. tests/test_tunix.py checks Tunix's and MaxText's."""

import json
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from safetensors.numpy import load_file

from jax_engine import InvalidInputError, ModelError, WeightRule, convert
from jax_engine.loaders.containers.arrays import open_arrays
from jax_engine.loaders.mapping import Mapper
from jax_engine.models_flax.registry import read_spec
from tests.support.families import config_of
from tests.support.helpers import assert_same_weights, recorded_compiles, refused, small_llm
from tests.support.tiny_models import CONFIG, write_any_model

RECIPE = runpy.run_path(str(Path(__file__).parents[2] / "docs/rl_loop.py"))
BARE = {"skip_tokenizer_init": True}


def policy_of(folder):
    return RECIPE["load_policy"](CONFIG, folder / "model.safetensors")


def blank(folder, **options):
    return small_llm(folder, load_format="dummy", **options)


class Block(linen.Module):
    """Only its parameters matter: those of Linen's layers, under a scan."""

    @linen.compact
    def __call__(self, x, _):
        def part(name, body):
            return type("Part", (linen.Module,), {"__call__": linen.compact(body)})(name=name)(x)

        def attention(_, x):
            for name, heads in {"q": 9, "k": 3, "v": 3}.items():
                linen.DenseGeneral((heads, 8), use_bias=False, name=f"{name}_proj")(x)
            return linen.DenseGeneral(72, (-2, -1), use_bias=False, name="o_proj")(x.reshape(9, 8))

        def mlp(_, x):
            init = linen.with_partitioning(linen.initializers.zeros, (None, None))
            for name in ("gate", "up"):
                inner = linen.Dense(107, use_bias=False, kernel_init=init, name=f"{name}_proj")(x)
            return linen.Dense(72, use_bias=False, name="down_proj")(inner)

        for name in ("input_layernorm", "post_attention_layernorm"):
            linen.RMSNorm(name=name)(x)
        return part("self_attn", attention) + part("mlp", mlp), None


def scanned_linen_params(tensors):
    stack = linen.scan(
        Block,
        variable_axes={"params": 0},
        split_rngs={"params": True},
        length=3,
        metadata_params={linen.PARTITION_NAME: None},
    )
    shapes = jax.eval_shape(stack().init, jax.random.key(0), jnp.zeros(72), None)

    def fill(path, shape):
        module = ".".join([each.key for each in path if hasattr(each, "key")][:-1])
        layers = [tensors[f"model.layers.{n}.{module}.weight"].T for n in range(3)]
        return jnp.asarray(np.stack(layers).reshape(shape.shape))

    body = {
        "layers": jax.tree.map_with_path(fill, shapes["params"]),
        "embed_tokens": {"embedding": tensors["model.embed_tokens.weight"]},
        "norm": {"scale": tensors["model.norm.weight"]},
    }
    return {"params": {"model": body, "lm_head": {"kernel": tensors["lm_head.weight"].T}}}


@pytest.mark.parametrize(
    "options", [{}, {"tensor_parallel_size": 2, "dtype": "bfloat16"}, {"quantization": "int4"}]
)
@pytest.mark.all_buckets
def test_nnx_and_scanned_linen_give_the_weights_of_safetensors(tiny_model, options):
    expected = small_llm(tiny_model, **options)
    for source in (
        policy_of(tiny_model),
        scanned_linen_params(load_file(tiny_model / "model.safetensors")),
    ):
        with blank(tiny_model, **options) as llm:
            llm.update_weights(source, mapping="flax")
            assert_same_weights(llm, expected)
            with recorded_compiles() as compiles:
                llm.update_weights(source, mapping="flax")
            assert not compiles


def test_mapped_arrays_stay_on_the_device(tiny_model):
    named = open_arrays(nnx.state(policy_of(tiny_model)))
    rules = [WeightRule("{name}.o_proj.kernel", "{name}.o_proj.weight", "iio")]
    tensor = Mapper(read_spec(CONFIG), rules)(named).find("model.layers.1.self_attn.o_proj.weight")
    part = tensor.part(slice(3, 50), slice(13, 29))
    assert tensor.is_on_device
    assert isinstance(part, jax.Array)
    whole = load_file(tiny_model / "model.safetensors")["model.layers.1.self_attn.o_proj.weight"]
    np.testing.assert_array_equal(part, whole[3:50, 13:29])


def test_a_trainers_orbax_checkpoint_loads_converts_and_updates(tiny_model, tmp_path, llm):
    state = nnx.state(policy_of(tiny_model))
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "run/7", {"params": state, "opt_state": [state], "step": np.ones(())})
    with blank(tiny_model) as updated:
        updated.update_weights(tmp_path / "run", mapping="flax")
        assert_same_weights(updated, llm)
    (tmp_path / "run/config.json").write_text(json.dumps(CONFIG))
    assert_same_weights(small_llm(tmp_path / "run", weight_mapping="flax", **BARE), llm)
    converted = convert(tmp_path / "run", tmp_path / "out", weight_mapping="flax", **BARE)
    assert_same_weights(small_llm(converted, **BARE), llm)


def test_fused_projections_are_split_and_split_ones_are_joined(tiny_model, tmp_path, llm):
    tensors, layer = load_file(tiny_model / "model.safetensors"), "layers.{layer}."
    qkv = tuple(f"{layer}self_attn.{x}_proj.weight" for x in "qkv")
    gate_up = tuple(f"{layer}mlp.{x}_proj.weight" for x in ("gate", "up"))
    for n in range(3):
        parts = [tensors.pop("model." + each.format(layer=n)) for each in (*qkv, *gate_up)]
        tensors[f"blocks.{n}.qkv"] = jnp.asarray(np.concatenate(parts[:3]).T.reshape(72, 15, 8))
        tensors[f"blocks.{n}.wi"] = -np.stack(parts[3:], axis=2)
    rules = [
        WeightRule("blocks.{layer}.qkv", qkv, "ioo"),
        WeightRule("blocks.{layer}.wi", gate_up, "ois", np.negative),
    ]
    with blank(tiny_model, weight_mapping=rules) as split:
        split.update_weights(tensors)
        assert_same_weights(split, llm)

    phi = write_any_model(tmp_path, config_of("phi-3"))
    tensors, stacked = load_file(phi / "model.safetensors"), {}
    fused = np.stack([tensors.pop(f"model.layers.{n}.mlp.gate_up_proj.weight") for n in range(3)])
    stacked["gate"], stacked["up"] = map(jnp.asarray, np.split(fused, 2, axis=1))
    rule = WeightRule(("gate", "up"), f"{layer}mlp.gate_up_proj.weight", "loi")
    with blank(phi, **BARE) as joined:
        with refused("gate_up_proj.weight is joined from several arrays", ModelError):
            joined.update_weights({"up": stacked["up"]}, mapping=[rule])
        joined.update_weights(tensors | stacked, mapping=[rule])
        assert_same_weights(joined, small_llm(phi, **BARE))


@pytest.mark.parametrize("case", ["gpt-2", "qwen3 moe"])
def test_flax_conventions_for_transposed_matrices_and_for_experts(tmp_path, case):
    folder, params, experts = write_any_model(tmp_path, config_of(case)), {}, {}
    for name, values in load_file(folder / "model.safetensors").items():
        module, _, kind = name.rpartition(".")
        if ".experts." in name:
            layer, _, rest = module.partition(".experts.")
            number, own = rest.split(".")
            experts.setdefault(f"{layer}.experts.{own}.kernel", {})[int(number)] = values.T
        elif module.endswith(("wte", "wpe", "embed_tokens")):
            params[f"{module}.embedding"] = values
        elif values.ndim == 2:
            params[f"{module}.kernel"] = values if case == "gpt-2" else values.T
        else:
            params[f"{module}.{'bias' if kind == 'bias' else 'scale'}"] = values
    params |= {name: np.stack([own[n] for n in sorted(own)]) for name, own in experts.items()}
    with blank(folder, **BARE) as llm:
        llm.update_weights(
            {k.replace("layers.", "layers_"): v for k, v in params.items()}, mapping="flax"
        )
        assert_same_weights(llm, small_llm(folder, **BARE))


def test_an_unknown_name_shows_the_nearest_names_and_shapes(tiny_model, llm):
    nearest = r"model.layers.1.mlp.up_proj.weight \[107, 72\].*give `mapping`"
    for name, mapping in {"mlp.up_proj.kernel": None, "mlp.upproj.kernel": "flax"}.items():
        with refused(rf"no tensor model.layers.1.mlp.up.*; the nearest are {nearest}", ModelError):
            llm.update_weights({f"layers.1.{name}": np.ones((72, 107))}, mapping=mapping)
    with refused(r"has shape \[72, 107\], but config.json calls for \[107, 72\]", ModelError):
        llm.update_weights({"layers.1.mlp.up_proj.kernel": np.ones((107, 72))}, mapping="flax")
    with refused("mapping is for Qwen 2, Qwen 3 and Llama 3.1", ModelError):
        llm.update_weights({}, mapping="maxtext")
    with refused(r"mapping\[0\] must be.*'flax'"):
        llm.update_weights({}, mapping="haiku")
    assert_same_weights(llm, small_llm(tiny_model))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("a", "b", "ix"), "axes must be"),
        (("a", "b", "llo"), "axes must be"),
        (("a", "b.{layer}", "io"), "must have the fields"),
        (("a.{layer}", "b.{layer}", "lio"), "none that `axes` has"),
        (("a.{head}", "b.{head}", "io"), "may have"),
        ((("a", "b"), ("c", "d"), "io"), "not both"),
        (("a", (), "io"), "target must be"),
    ],
)
def test_a_wrong_rule_is_refused(arguments, cause):
    with refused(cause, InvalidInputError):
        WeightRule(*arguments)
