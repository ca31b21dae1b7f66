"""`update_weights`, `sleep` and `wake_up`. The oracle is a fresh engine on the same weights."""

import asyncio
import contextlib
import functools
import shutil
import threading
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

from jax_engine import (
    AsyncLLM,
    EngineDeadError,
    JaxEngineError,
    ModelError,
    OutOfMemoryError,
    convert,
)
from jax_engine.loaders.containers.tensors import Tensor
from jax_engine.loaders.placement import blocks, placer
from jax_engine.utils import disk_cache
from tests.support import families, pooling, quantized
from tests.support.helpers import (
    SMALL_LIMITS,
    assert_same_weights,
    generate,
    greedy,
    live_bytes,
    random_prompts,
    recorded_compiles,
    refused,
    small_llm,
    tokens_of,
)
from tests.support.internals import weights_of
from tests.support.tiny_models import edit_tensors, write_model

[PROMPT] = random_prompts(20)
QUERY, NORM = "model.layers.1.self_attn.q_proj.weight", "model.norm.weight"
bare_llm = functools.partial(small_llm, skip_tokenizer_init=True)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def answer(llm):
    return tokens_of(generate(llm, PROMPT, greedy(8)))


@contextlib.contextmanager
def compiles_with_no_cache():
    """A program that was discarded would come back from the disk without a compile."""
    with pytest.MonkeyPatch.context() as patch, recorded_compiles() as compiles:
        patch.setenv(disk_cache.VARIABLE, "")
        yield compiles


def assert_equals_fresh(llm, folder, **options):
    with bare_llm(folder, **options) as fresh:
        assert_same_weights(llm, fresh)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    def train(tensors):
        for values in tensors.values():
            values += np.random.default_rng(1).normal(0, 0.1, values.shape)

    return edit_tensors(write_model(tmp_path_factory.mktemp("trained")), train)


@pytest.fixture(scope="module")
def answers(tiny_model, trained):
    with bare_llm(tiny_model) as old, bare_llm(trained) as new:
        assert answer(old) != answer(new)
        return answer(old), answer(new)


@pytest.fixture
def engine(tiny_model):
    with bare_llm(tiny_model) as llm:
        yield llm


@pytest.fixture(params=["cpu", "accelerator"])
def device_kind(request, monkeypatch):
    """An accelerator's stacks are written by programs that they are donated to."""
    if request.param == "accelerator":
        monkeypatch.setattr(placer, "adopts_host_arrays", lambda device: False)


@pytest.mark.both_versions
def test_an_update_clears_the_prefix_cache_and_compiles_no_step(engine, trained, answers):
    assert answer(engine) == answers[0]
    with compiles_with_no_cache() as compiles:
        engine.update_weights(tensors_of(trained))
        [result] = generate(engine, PROMPT, greedy(8))
    assert (tokens_of([result]), result.num_cached_tokens, compiles) == (answers[1], 0, [])


@pytest.mark.usefixtures("device_kind")
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16", "tensor_parallel_size": 2},
        {"matmul_backend": "xla", "cpu_offload_gb": 1e-9},
        {"quantization": "int4", "tensor_parallel_size": 4},
    ],
    ids=str,
)
@pytest.mark.both_versions
def test_jax_and_numpy_arrays_give_a_fresh_engines_bits(tiny_model, trained, options, monkeypatch):
    monkeypatch.setattr(blocks, "PIECE_WEIGHTS", 1)
    with bare_llm(tiny_model, **options) as llm:
        llm.update_weights(jax.tree.map(jnp.asarray, tensors_of(trained)))
        assert_equals_fresh(llm, trained, **options)
        llm.update_weights(tensors_of(tiny_model))
        assert_equals_fresh(llm, tiny_model, **options)


@pytest.mark.usefixtures("device_kind")
@pytest.mark.both_versions
def test_sharded_arrays_stay_on_devices_and_may_then_be_donated(tiny_model, trained, monkeypatch):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)

    def shard(values):
        axes = zip(values.shape, mesh.axis_names, strict=False)
        spec = PartitionSpec(*(None if size % 2 else axis for size, axis in axes))
        return jax.device_put(values, NamedSharding(mesh, spec))

    own = {"mesh": jax.make_mesh((2,), ("x",), devices=jax.devices()[2:])}
    arrays = jax.tree.map(shard, tensors_of(trained))
    with bare_llm(tiny_model, **own) as llm:
        with monkeypatch.context() as patch, jax.set_mesh(mesh):
            patch.setattr(Tensor, "__getitem__", None)  # The only way to the host.
            patch.setattr(blocks, "packed_rows", None)
            llm.update_weights(arrays)
            with compiles_with_no_cache() as compiles:
                llm.update_weights(arrays)
        jax.jit(lambda old: jax.tree.map(jnp.negative, old), donate_argnums=0)(arrays)
        assert all(array.is_deleted() for array in arrays.values())
        assert compiles == []
        assert_equals_fresh(llm, trained, **own)


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_one_tensor_leaves_those_fused_with_it_alone(tmp_path, kind):
    folder = write_model(tmp_path, attention_bias=True)
    names = [f"model.layers.1.self_attn.k_proj.{part}" for part in ("weight", "bias")]
    with bare_llm(folder) as llm:
        edit_tensors(folder, lambda tensors: [tensors[name].fill(0.5) for name in names])
        for name in names:
            llm.update_weights({name: kind(tensors_of(folder)[name])})
        assert_equals_fresh(llm, folder)


def test_pieces_from_an_iterator_are_let_go_one_by_one(engine, trained):
    def pieces():
        for name, values in tensors_of(trained).items():
            watched = weakref.ref(array := values.copy())
            yield f"module._orig_mod.{name}", array
            del array
            assert watched() is None

    engine.update_weights(pieces())
    assert_equals_fresh(engine, trained)


@pytest.mark.both_versions
def test_no_second_copy_of_the_model_is_held(tmp_path):
    sizes = {"hidden_size": 288, "intermediate_size": 512, "num_hidden_layers": 16}
    tensors = tensors_of(write_model(tmp_path, **sizes))
    with bare_llm(tmp_path) as llm:
        places = [each.unsafe_buffer_pointer() for each in weights_of(llm)]
        tracemalloc.start()
        llm.update_weights(tensors)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert [each.unsafe_buffer_pointer() for each in weights_of(llm)] == places
        assert peak < llm.memory_plan.weight_bytes / 8


@pytest.mark.both_versions
def test_folders_and_orbax_checkpoints(engine, tiny_model, trained, tmp_path):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "step_7", {"params": tensors_of(tiny_model)})
    converted = convert(trained, tmp_path / "converted")
    for source, same in (
        (trained, trained),
        (tmp_path / "step_7", tiny_model),
        (converted, trained),
    ):
        engine.update_weights(source)
        assert_equals_fresh(engine, same)


def test_a_quantized_checkpoint_takes_its_own_format_only():
    folder = quantized.FOLDER / "gptq-experts-desc-act"
    with bare_llm(folder, tensor_parallel_size=2) as llm:
        llm.sleep(level=2)
        with refused("q_proj is dense in the new weights"):
            llm.update_weights({QUERY: np.zeros((1, 1))})
        llm.update_weights(folder)
        llm.wake_up()
        assert_equals_fresh(llm, folder, tensor_parallel_size=2)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("gpt-2", {}),
        ("phi-3", {"tensor_parallel_size": 2}),
        ("qwen3", {"dtype": "bfloat16"}),
        ("mixtral", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("qwen3 moe", {"matmul_backend": "tpu_interpret"}),
        ("gemma 4, shared keys", {}),
    ],
)
def test_a_live_torch_module(case, options, tmp_path):
    import torch

    network = families.random_network(families.config_of(case))
    network.to(getattr(torch, options.get("dtype", "float32"))).save_pretrained(tmp_path)
    sources = [torch.nn.DataParallel(network)]
    if case in ("gpt-2", "qwen3 moe"):  # Transposed and fused tensors, on the device too.
        sources.append({name: jnp.array(each) for name, each in network.state_dict().items()})
    for source in sources:
        with bare_llm(tmp_path, load_format="dummy", **options) as llm:
            llm.update_weights(source)
            assert_equals_fresh(llm, tmp_path, **options)


@pytest.mark.oracle
def test_a_classifier(tmp_path):
    config = {"model_type": "bert", **pooling.ENCODER}
    network = pooling.write_network(tmp_path, config, "AutoModelForSequenceClassification")
    with bare_llm(tmp_path, load_format="dummy", max_model_len=32) as llm:
        llm.update_weights(network.named_parameters())
        assert_equals_fresh(llm, tmp_path, max_model_len=32)


def deleted():
    (array := jnp.ones(72)).delete()
    return array


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (lambda: {QUERY: np.ones((72, 71))}, r"q_proj.weight has shape \[72, 71\].*\[72, 72\]"),
        (lambda: {QUERY: np.ones((72, 72), np.int8)}, "unsupported type int8"),
        (
            lambda: {"model.layers.3.input_layernorm.weight": np.ones(72)},
            "layers.3.input_layernorm",
        ),
        (lambda: {"critic.norm.weight": np.ones(72)}, "critic.norm.weight"),
        (lambda: {"norm.weight": np.ones(72)}, "model.norm.weight is in both"),
        (lambda: {NORM: [1.0] * 72}, "must be a JAX, NumPy or PyTorch array, not list"),
        (lambda: {NORM: deleted()}, "deleted, or donated"),
        (lambda: {"q_proj.lora_A.default.weight": np.ones(1)}, "merge_and_unload"),
    ],
)
def test_nothing_changes_if_any_tensor_is_wrong(llm, tiny_model, trained, wrong, cause):
    with refused(cause, ModelError):
        llm.update_weights(tensors_of(trained) | wrong())
    assert_equals_fresh(llm, tiny_model)


def test_wrong_sources(llm, tiny_model, tmp_path):
    partial = edit_tensors(shutil.copytree(tiny_model, tmp_path / "a"), lambda all: all.pop(NORM))
    for source, cause in [
        (None, "source must be a mapping"),
        (np.ones(3), "source must be a mapping"),
        ([np.ones(3)], "a piece of the weights must be"),
        ({}, "empty"),
        (iter([]), "used up"),
        (tmp_path / "absent", "there is no folder"),
        (partial, f"lacks tensor {NORM}"),
        (write_model(tmp_path / "b", rms_norm_eps=0.1), "another model.*in its norm"),
    ]:
        with refused(cause):
            llm.update_weights(source)
    assert answer(llm)
    with refused("level must be 1"):
        llm.sleep(3)


def test_a_tied_head_cannot_be_untied(trained, tmp_path):
    with bare_llm(write_model(tmp_path, tie_word_embeddings=True)) as llm, refused("one table"):
        llm.update_weights(tensors_of(trained))


def test_after_an_update_that_broke_off_no_request_runs_until_it_is_redone(
    engine, trained, answers
):
    def pieces():
        yield {NORM: np.zeros(72)}
        raise ConnectionError

    with pytest.raises(ConnectionError):
        engine.update_weights(pieces())
    engine.update_weights({QUERY: tensors_of(trained)[QUERY]})
    with refused(f"1 tensors, such as {NORM}", JaxEngineError):
        answer(engine)
    engine.update_weights(trained)
    assert answer(engine) == answers[1]


def test_an_open_stream_ends_on_the_old_weights_and_a_new_call_waits(engine, trained, answers):
    stream, later = engine.stream(PROMPT, greedy(8)), []
    tokens = next(stream).outputs[0].token_ids
    caller = threading.Thread(target=lambda: later.append(answer(engine)))

    def pieces():
        first, *rest = tensors_of(trained).items()
        yield first
        caller.start()
        caller.join(0.3)
        yield from rest

    engine.update_weights(pieces())
    caller.join()
    assert [tokens + [token for item in stream for token in item.outputs[0].token_ids]] == answers[
        0
    ]
    assert later == [answers[1]]


@pytest.mark.usefixtures("device_kind")
@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.both_versions
def test_sleep_frees_the_devices(tiny_model, trained, answers, level):
    before, tensors = live_bytes(), tensors_of(trained)
    with bare_llm(tiny_model, tensor_parallel_size=2) as llm:
        answer(llm)
        llm.sleep(level)
        llm.sleep(level)
        assert (llm.is_sleeping, live_bytes()) == (True, before)
        with refused("asleep: call wake_up", JaxEngineError):
            answer(llm)
        if level == 1:
            llm.wake_up()
            assert answer(llm) == answers[0]
            llm.sleep()
        last = {NORM: tensors.pop(NORM)}
        llm.update_weights(tensors)
        if level == 2:
            with refused(f"1 tensors, such as {NORM}", JaxEngineError):
                llm.wake_up()
        llm.update_weights(last)
        with compiles_with_no_cache() as compiles:
            llm.wake_up()
            llm.wake_up()
            assert (answer(llm), llm.is_sleeping) == (answers[1], False)
        assert compiles == []
    assert live_bytes() == before


def test_an_fp8_pools_scales_outlast_a_deep_sleep(tmp_path):
    tensors = tensors_of(write_model(tmp_path))
    scale = {"model.layers.1.self_attn.k_scale": np.array([0.25], np.float32)}
    with bare_llm(
        edit_tensors(tmp_path, lambda all: all.update(scale)), kv_cache_dtype="fp8"
    ) as llm:
        llm.sleep(level=2)
        llm.update_weights(tensors)
        llm.wake_up()
        assert_equals_fresh(llm, tmp_path, kv_cache_dtype="fp8")


def test_waking_on_a_full_device_can_be_tried_again(engine, answers, monkeypatch):
    def put(*arguments):
        if next(room) == 0:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return real(*arguments)

    real, room = placer.put, iter(range(3, -99, -1))
    monkeypatch.setattr(placer, "put", put)
    engine.sleep()
    with pytest.raises(OutOfMemoryError, match="while loading the weights"):
        engine.wake_up()
    assert engine.is_sleeping
    engine.wake_up()
    assert answer(engine) == answers[0]


def test_async_calls_keep_their_order_around_an_update(tiny_model, trained, answers):
    async def ask(llm):
        return tokens_of(await (await llm.submit(PROMPT, greedy(8))).finish())

    async def main():
        loop, began, go_on = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

        def pieces():
            loop.call_soon_threadsafe(began.set)
            go_on.wait()
            yield tensors_of(trained)

        async with AsyncLLM(tiny_model, skip_tokenizer_init=True, **SMALL_LIMITS) as llm:
            earlier = await llm.submit(PROMPT, greedy(8))
            update = asyncio.create_task(llm.update_weights(pieces()))
            await began.wait()
            later, aborted = [await llm.submit(PROMPT, greedy(8)) for _ in range(2)]
            aborted.abort()
            go_on.set()
            await update
            assert (tokens_of(await earlier.finish()), tokens_of(await later.finish())) == answers
            assert (await aborted.finish())[0].outputs[0].finish_reason == "abort"

            await llm.sleep(level=2)
            with refused("asleep", JaxEngineError):
                await ask(llm)
            with refused("dropped by sleep", JaxEngineError):
                await llm.wake_up()
            await llm.update_weights(tiny_model)
            await llm.wake_up()
            assert await ask(llm) == answers[0]
        with refused("closed", EngineDeadError):
            await llm.sleep()

    asyncio.run(main())
