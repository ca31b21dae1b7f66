"""Against the real Tunix, and MaxText's own conversion rules. `scripts/test tunix` runs these."""

import functools
import importlib
import json
import runpy
import sys
from importlib import metadata
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jax_engine import ModelError
from tests.support.families import EXPERTS, SIZES
from tests.support.helpers import assert_same_weights, recorded_compiles, refused, small_llm
from tests.support.tiny_models import byte_level_tokenizer, write_any_model, write_tokenizer

pytestmark = pytest.mark.tunix

BARE = {"skip_tokenizer_init": True}
TINY = {**SIZES, "vocab_size": 400, "num_hidden_layers": 2, "head_dim": 16}
OWN_SIZES = {"num_layers": 2, "embed_dim": 48, "hidden_dim": 76, "num_heads": 6, "head_dim": 16}
PLAIN = {**OWN_SIZES, "vocab_size": 400, "num_kv_heads": 2, "rope_theta": 500, "norm_eps": 1e-5}
GEMMA = {"num_layers": 6, "num_embed": 400, "num_kv_heads": 2, "sliding_window_size": 7}
# For each: Tunix's package, its config, and the config.json of the same shapes.
MODELS = {
    "llama": ("llama3", PLAIN, {"model_type": "llama"}),
    "qwen2": (
        "qwen2",
        {**PLAIN, "use_tied_embedding": True},
        {"model_type": "qwen2", "tie_word_embeddings": True},
    ),
    "qwen3": ("qwen3", PLAIN, {"model_type": "qwen3"}),
    "qwen3 moe": (
        "qwen3",
        {**PLAIN, "hidden_dim": 20, "num_experts": 6, "num_experts_per_tok": 3},
        {"model_type": "qwen3_moe", **EXPERTS},
    ),
    "gemma3": (
        "gemma3",
        {**OWN_SIZES, **GEMMA, "global_scale_factor": 4.0, "param_dtype": jnp.float32},
        {"model_type": "gemma3_text", "num_hidden_layers": 6},
    ),
}


@pytest.fixture
def mesh():
    with jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("fsdp", "tp")) as mesh:
        yield mesh


@pytest.fixture
def tokenizer(tmp_path):
    from transformers import AutoTokenizer

    folder = write_tokenizer(tmp_path / "tokenizer", byte_level_tokenizer())
    return AutoTokenizer.from_pretrained(folder, pad_token="<tool>")


def load_actor(folder, case, mesh):
    """Tunix's own loader lays the weights out."""
    package, own, changes = MODELS[case]
    write_any_model(folder, TINY | changes)
    config = importlib.import_module(f"tunix.models.{package}.model").ModelConfig(**own)
    loader = "params_safetensors" if package == "gemma3" else "params"
    params = importlib.import_module(f"tunix.models.{package}.{loader}")
    return params.create_model_from_safe_tensors(str(folder), config, mesh, dtype=jnp.float32)


def with_lora(actor):
    import qwix

    paths = r".*(_proj|_einsum)"
    provider = qwix.LoraProvider(module_path=paths, rank=4, alpha=6.0)
    return qwix.apply_lora_to_model(actor, provider, **actor.get_model_input(), rngs=nnx.Rngs(0))


def gap_to_actor(rollout, actor, output):
    """The largest, of the log-probabilities from sampling and of those from scoring."""
    from tunix.rl import common

    pad, prompts = rollout.pad_id(), jnp.asarray(output.left_padded_prompt_tokens)
    rows = np.array([[*each, *[pad] * (8 - len(each))] for each in output.tokens], np.int32)
    sampled = np.array([[*each, *[0] * (8 - len(each))] for each in output.logprobs])
    ids = {"pad_id": pad, "eos_id": rollout.eos_id()}
    expected = common.compute_per_token_logps(*nnx.split(actor), prompts, rows, **ids)
    scored = rollout.get_per_token_logps(prompts, rows)
    is_real = np.cumprod(rows != pad, axis=1).astype(bool)  # Tunix hides a sampled pad token.
    return max(abs(np.asarray(expected) - np.asarray(x))[is_real].max() for x in (sampled, scored))


def rollout_config():
    from tunix.rl.rollout.base_rollout import RolloutConfig

    sizes = {"max_tokens_to_generate": 8, "max_prompt_length": 12, "kv_cache_size": 64}
    return RolloutConfig(temperature=1, return_logprobs=True, **sizes)


def rollout_class():
    from jax_engine.tunix import JaxEngineRollout

    return functools.partial(JaxEngineRollout, max_num_seqs=8, max_num_batched_tokens=8)


@pytest.mark.parametrize("case", MODELS)
def test_tunixs_weights_are_those_of_safetensors(tmp_path, case, mesh):
    actor = load_actor(tmp_path, case, mesh)
    with small_llm(tmp_path, load_format="dummy", **BARE) as llm:
        llm.update_weights(actor, mapping="tunix")
        assert_same_weights(llm, small_llm(tmp_path, **BARE))


@pytest.mark.parametrize("case", ["qwen2", "qwen3 moe", "gemma3"])
def test_the_rollout_computes_what_the_actor_does(tmp_path, case, mesh, tokenizer):
    from tunix.rl.rollout.base_rollout import CacheConfig
    from tunix.rl.rollout.vanilla_rollout import VanillaRollout

    actor, config = load_actor(tmp_path, case, mesh), rollout_config()
    if case == "gemma3":  # Its keys and values share one adapter.
        actor, rng = with_lora(actor), np.random.default_rng(0)
        factors = nnx.state(actor, nnx.LoRAParam)
        nnx.update(
            actor, jax.tree.map(lambda x: x + np.float32(rng.normal(0, 0.05, x.shape)), factors)
        )
    rollout = rollout_class()(actor, tokenizer, mesh, config)
    nnx.update(
        actor, jax.tree.map(lambda x: x * 1.1, nnx.state(actor, nnx.Param))
    )  # A resumed run.
    prompts = ["The quick brown fox", "dog"]
    assert gap_to_actor(rollout, actor, rollout.generate(prompts, config)) < 1e-4
    if case == "qwen2":
        config.top_p = None  # Greedy.
        config.eos_tokens = [int(rollout.generate(prompts, config).tokens[0][5])]
        vanilla = VanillaRollout(actor, tokenizer, CacheConfig(64, 2, 2, 16))
        ours, theirs = (each.generate(prompts, config) for each in (rollout, vanilla))
        assert ours.text == theirs.text
        assert [x.tolist() for x in ours.tokens] == [x.tolist() for x in theirs.tokens]
        assert len(ours.tokens[0]) <= 5
        np.testing.assert_array_equal(*(x.left_padded_prompt_tokens for x in (ours, theirs)))


@pytest.mark.parametrize(("case", "has_lora"), [("llama", False), ("qwen3", True)])
def test_grpo_stays_on_policy_and_compiles_nothing_again(tmp_path, case, has_lora, mesh, tokenizer):
    import optax
    from tunix.rl import rl_cluster
    from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner

    reference, config = load_actor(tmp_path, case, mesh), rollout_config()
    actor = with_lora(reference) if has_lora else load_actor(tmp_path, case, mesh)
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.adam(1e-2), eval_every_n_steps=99, max_steps=6
    )
    settings = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=rollout_class(),
        training_config=training,
        rollout_config=config,
    )
    cluster = rl_cluster.RLCluster(
        actor=actor, reference=reference, tokenizer=tokenizer, cluster_config=settings
    )
    rollout, gaps, compiled, scores = cluster.rollout, [], [], []
    update = rollout.update_params

    def update_and_check(*arguments):
        with recorded_compiles() as compiles:
            update(*arguments)
            with jax.transfer_guard("allow"):
                output = rollout.generate(["The dog", "What is"], config)
                scores.append(rollout.get_per_token_logps(*np.array([[[5, 6]], [[7, 8]]])).sum())
        compiled.append(len(compiles))
        with jax.transfer_guard("allow"):
            gaps.append(gap_to_actor(rollout, cluster.actor_trainer.model, output))

    def reward(prompts, completions, **_):
        return [float(sum(map(str.isalpha, each))) for each in completions]

    rollout.generate(["Before any update"], config)
    rollout.update_params = update_and_check
    algorithm = GRPOConfig(num_generations=4, num_iterations=2, beta=0)
    learner = GRPOLearner(rl_cluster=cluster, algo_config=algorithm, reward_fns=[reward])
    learner.train([{"prompts": np.array(["The quick", "user: What"])}] * 3)
    assert len(gaps) >= 3
    assert max(gaps) < 1e-4
    assert not any(compiled[1:])
    assert len({float(each) for each in scores}) >= 3


def test_an_actor_that_differs_is_reported_and_an_unknown_one_refused(
    tmp_path, mesh, tokenizer, caplog, capsys
):
    actor = load_actor(tmp_path, "qwen2", mesh)
    actor.config.norm_eps = 10  # Its layers have their own copies.
    rollout_class()(actor, tokenizer, mesh, rollout_config())
    assert "the rollouts are off-policy" in caplog.text + capsys.readouterr().err
    with refused("the actor is a Linear, and only Tunix's Llama3", ModelError):
        rollout_class()(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), tokenizer, mesh, rollout_config())


@functools.cache
def maxtexts_rules():
    """One file of MaxText's, without the package that it would import."""
    path = "maxtext/checkpoint_conversion/utils/param_mapping.py"
    file = metadata.distribution("maxtext").locate_file(path)
    lines = (line.split() for line in file.read_text().splitlines())
    modules = {x[1]: mock.MagicMock() for x in lines if x[:1] == ["from"] and "maxtext." in x[1]}
    with mock.patch.dict(sys.modules, modules):
        return runpy.run_path(str(file))


LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "LLAMA31",
            {
                "model_type": "llama",
                "rope_scaling": {**LLAMA3_ROPE, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
            },
        ),
        ("QWEN", {"model_type": "qwen2"}),
        ("QWEN", {"model_type": "qwen3_moe", **EXPERTS}),
    ],
)
def test_maxtexts_weights_are_those_of_safetensors(tmp_path, family, changes, is_scanned):
    import orbax.checkpoint as ocp

    config, rules = TINY | changes, maxtexts_rules()
    tensors = load_file(write_any_model(tmp_path / "hf", config) / "model.safetensors")
    names = rules[f"{family}_MAXTEXT_TO_HF_PARAM_MAPPING"](config, None, is_scanned)
    hooks = rules[f"{family}_MAXTEXT_TO_HF_PARAM_HOOK_FN"](config, None, is_scanned, False)

    def convert(own, name):
        if isinstance(name, list):  # Experts are outermost, and layers are on the second axis.
            is_by_layer = is_scanned and not isinstance(name[0], list)
            parts = [convert(own, each) for each in name]
            is_inner = is_by_layer and "experts" in name[0]
            return np.stack(parts, axis=int(is_by_layer and not is_inner))
        values = tensors[name]
        shape = values.shape if "embed" in name else values.shape[::-1]
        if name.endswith("o_proj.weight"):
            shape = -1, 16, shape[1]
        elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj"):
            shape = *shape[:-1], -1, 16
        shape = np.empty(values.size).reshape(shape).shape
        own_hooks = hooks.get(own, [])
        for hook in own_hooks if isinstance(own_hooks, list) else [own_hooks]:
            values = hook(values, shape)
        return np.asarray(values)

    flat = {
        tuple(own.split("-")): convert(own, name)
        for own, name in names.items()
        if np.ravel(name)[0] in tensors
    }
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "run/items", {"params": nnx.traversals.unflatten_mapping(flat)})
    (tmp_path / "run/config.json").write_text(json.dumps(config))
    loaded = small_llm(tmp_path / "run", weight_mapping="maxtext", **BARE)
    assert_same_weights(loaded, small_llm(tmp_path / "hf", **BARE))
