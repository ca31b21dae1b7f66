"""Orbax checkpoints: those that `convert` writes, and those that Orbax's own users do."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jax_engine
from jax_engine import LLM, JaxEngineError, ModelError
from jax_engine.loaders import conversion
from jax_engine.serving.cli import main
from tests.support import quantized
from tests.support.helpers import first_output, refused, seeded, small_llm
from tests.support.internals import weights_of
from tests.support.quantized import FOLDER, expected_of, logits_llm, logits_of
from tests.support.tiny_models import write_model

STORED = Path(__file__).parents[1] / "fixtures/converted"
# One for each layout of weights, and for each quirk that conversion must carry over.
SOURCES = [
    *("gptq-experts-desc-act", "gptq-dynamic", "gptq-2bit", "awq-fused-projections"),
    *("bnb-nf4-gpt2", "ct-fp8-tensor-kv", "ct-24-bitmask", "torchao-int4", "ct-w8a16"),
    *("mxfp4-gpt-oss", "modelopt-mixed"),
]


def assert_identical_arrays(first, second, **options):
    """The same programs then run on the same bytes."""
    with small_llm(first, **options) as one, small_llm(second, **options) as other:
        assert (one.info, one.memory_plan) == (other.info, other.memory_plan)
        pairs = zip(weights_of(one), weights_of(other), strict=True)
        for left, right in pairs:
            assert (left.shape, np.asarray(left).tobytes()) == (
                right.shape,
                np.asarray(right).tobytes(),
            )


@pytest.mark.parametrize("name", quantized.cases(*SOURCES, "torchao-old-int8-pickled"))
def test_a_quantized_checkpoint_restores_identically_on_any_mesh(tmp_path, name, monkeypatch):
    monkeypatch.setattr(conversion, "BATCH_BYTES", 30_000)
    output = jax_engine.convert(FOLDER / name, tmp_path / "out", skip_tokenizer_init=True)
    for devices in (1, 2, 3):
        options = {"tensor_parallel_size": devices, "skip_tokenizer_init": True}
        assert_identical_arrays(FOLDER / name, output, **options)


@pytest.mark.parametrize("quantization", [None, "int8", "int4", "fp8"])
def test_quantizing_once_equals_quantizing_at_each_load(tiny_model, tmp_path, quantization):
    output = jax_engine.convert(tiny_model, tmp_path / "out", quantization=quantization)
    for devices in (1, 4):
        options = {"tensor_parallel_size": devices, "quantization": quantization}
        assert_identical_arrays(tiny_model, output, **options)


@pytest.mark.both_versions
def test_the_command_writes_a_folder_that_stands_alone(llm, tmp_path, capsys):
    source = write_model(tmp_path / "source", rope_theta=5.0)
    (source / "generation_config.json").write_text('{"temperature": 0.25}')
    overrides = ["--hf-overrides", '{"rope_theta": 1000.0}']
    assert main(["convert", str(source), str(tmp_path / "a/b [1]"), *overrides]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'a/b [1]'}\n"
    shutil.rmtree(source)
    with small_llm((tmp_path / "a/b [1]").rename(tmp_path / "moved")) as restored:
        assert restored.get_default_sampling_params().temperature == 0.25
        params = seeded(logprobs=2)
        assert first_output(restored, "The dog", params) == first_output(llm, "The dog", params)
    assert not list((tmp_path / "a").iterdir())


@pytest.mark.both_versions
def test_orbax_itself_restores_it(tiny_model, tmp_path):
    from orbax.checkpoint import v1 as orbax

    output = jax_engine.convert(tiny_model, tmp_path / "out", dtype="bfloat16")
    restored, original = orbax.load(output / "weights"), load_file(tiny_model / "model.safetensors")
    assert restored.keys() == original.keys()
    for name, values in original.items():
        dtype = "bfloat16" if values.ndim == 2 else "float32"
        np.testing.assert_array_equal(restored[name], values.astype(dtype), strict=True)
    on_disk = sum(path.stat().st_size for path in (output / "weights").rglob("*") if path.is_file())
    assert on_disk < 1.25 * sum(values.nbytes for values in restored.values())
    assert LLM(output).info.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("version", "name"), sorted(path.parts[-2:] for path in STORED.glob("*/*"))
)
@pytest.mark.both_versions
def test_what_each_release_wrote_still_opens(version, name):
    ids, expected = expected_of(name)
    with logits_llm(STORED / version / name) as llm:
        np.testing.assert_allclose(logits_of(llm, ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.both_versions
def test_a_tree_that_orbax_saved_under_the_usual_names(tiny_model, tmp_path, use_ocdbt):
    import orbax.checkpoint as orbax

    tree = {}
    for name, values in load_file(write_model(tmp_path) / "model.safetensors").items():
        *parents, leaf = name.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = values
    (tmp_path / "model.safetensors").unlink()
    saver = orbax.Checkpointer(orbax.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt))
    saver.save(tmp_path / "checkpoint", {"params": tree, "step": 7})
    assert_identical_arrays(tiny_model, tmp_path)


@pytest.mark.parametrize(
    ("failure", "kind", "cause"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), JaxEngineError, "disk is full at .*out"),
        (KeyboardInterrupt("pressed"), KeyboardInterrupt, "pressed"),
    ],
)
def test_a_conversion_that_breaks_off_leaves_nothing(
    tiny_model, tmp_path, monkeypatch, failure, kind, cause
):
    def fail(path):
        assert not (tmp_path / "out").exists()
        raise failure

    monkeypatch.setattr(conversion, "_sync", fail)
    with refused(cause, kind):
        jax_engine.convert(tiny_model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_conversion_that_is_told_to_stop_leaves_nothing(
    tiny_model, tmp_path, monkeypatch, request, number
):
    def stop(*_):
        assert list(tmp_path.glob(".*.unfinished"))
        assert signal.getsignal(number) != signal.SIG_DFL  # Or this would end the tests.
        signal.raise_signal(number)

    before = signal.signal(number, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(number, before))
    monkeypatch.setattr(conversion, "_encode", stop)
    with pytest.raises(SystemExit, match=str(128 + number)):
        main(["convert", str(tiny_model), str(tmp_path / "out")])
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(number) == signal.SIG_DFL


def test_nothing_is_overwritten_and_no_option_is_ignored(tiny_model, tmp_path):
    with refused("already exists"):
        jax_engine.convert(tiny_model, tiny_model)
    with refused("cannot write"):
        jax_engine.convert(tiny_model, tiny_model / "config.json/out")
    with refused("max_model_len is not stored"):
        jax_engine.convert(tiny_model, tmp_path, max_model_len=8)
    config = json.loads((jax_engine.convert(tiny_model, tmp_path) / "config.json").read_text())
    assert config["jax_engine_format"] == 1


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 1000)])
@pytest.mark.both_versions
def test_a_damaged_checkpoint(tiny_model, tmp_path, damage):
    for path in jax_engine.convert(tiny_model, tmp_path).glob("weights/state/ocdbt*/d/*"):
        damage(path)
    with refused("weights/state is truncated or damaged", ModelError):
        LLM(tmp_path)
