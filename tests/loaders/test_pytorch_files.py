"""PyTorch pickles, and `pt_load_map_location`."""

import json
import os
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from jax_engine import LLM, EngineOptions, ModelError
from jax_engine.loaders.containers import pytorch
from jax_engine.serving.cli import main
from tests.support.helpers import first_output, greedy, refused, small_llm
from tests.support.internals import weights_of
from tests.support.pytorch_files import as_shards, state_of
from tests.support.tiny_models import write_model

needs_torch = pytest.mark.oracle


def save(folder, state, name="pytorch_model.bin", device="cpu", **settings):
    import torch

    with mock.patch("torch.serialization.location_tag", return_value=device):
        torch.save(state, folder / name, **settings)
    return folder


def assert_same_weights(folder, llm, **options):
    with small_llm(folder, **options) as other:
        pairs = zip(weights_of(other), weights_of(llm), strict=True)
        for ours, expected in pairs:
            np.testing.assert_array_equal(ours, expected)


def as_a_training_checkpoint(folder, state):
    import torch

    wrapped = {f"module.{name}": torch.nn.Parameter(each) for name, each in state.items()}
    save(folder, {"epoch": 3, "model_state_dict": wrapped, "optimizer": {"lr": 1.0}}, "last.pt")
    for name in ("optimizer.pt", "training_args.bin", "rng_state_0.pth"):
        (folder / name).write_text("not weights")


def as_unindexed_parts(folder, state):
    for part in range(2):
        save(folder, dict(list(state.items())[part::2]), f"part{part}.pth")


def as_views_of_one_storage(folder, state):
    import torch

    flat, views = torch.cat([each.t().flatten() for each in state.values()]), {}
    for (name, each), own in zip(
        state.items(), flat.split([*map(torch.numel, state.values())]), strict=True
    ):
        views[name] = own.view(each.t().shape).t()
    save(folder, views)


def in_the_format_before_zip(folder, state):
    save(folder, state, _use_new_zipfile_serialization=False)


@needs_torch
@pytest.mark.parametrize(
    "write",
    [
        save,
        as_shards,
        as_a_training_checkpoint,
        as_unindexed_parts,
        as_views_of_one_storage,
        in_the_format_before_zip,
    ],
)
def test_the_ways_that_people_save_a_model(llm, tmp_path, write, monkeypatch):
    monkeypatch.setattr(pytorch, "_MAPPED_BYTES", 100_000)
    write(tmp_path, state_of(write_model(tmp_path)))
    assert_same_weights(tmp_path, llm)


@needs_torch
def test_bfloat16_and_the_choice_of_format(tmp_path):
    folder = write_model(tmp_path / "model", torch_dtype="bfloat16")
    with small_llm(folder) as llm:
        save(folder, state_of(folder))
        with refused("no weights in safetensors format", ModelError):
            LLM(folder, load_format="safetensors")
        (folder / "model.safetensors").write_text("damaged")
        assert_same_weights(folder, llm, load_format="pt")


@needs_torch
@pytest.mark.parametrize(
    "location",
    ["cpu", {"cuda:1": "cpu"}, {"cuda": "cpu"}, {"": "cpu"}, '{"cuda:1": "cpu"}'],
    ids=str,
)
def test_a_file_saved_from_cuda_loads_without_it(llm, tmp_path, location):
    save(tmp_path, state_of(write_model(tmp_path)), device="cuda:1")
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin") as archive:
        assert b"cuda:1" in archive.read("pytorch_model/data.pkl")
    assert_same_weights(tmp_path, llm, pt_load_map_location=location)


@needs_torch
@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("cuda:63", "names 'cuda:63', but torch sees . cuda"),
        ("xla:63", "names 'xla:63'"),
        ("meta", "names 'meta'"),
        ({"": "cuda:63"}, "names 'cuda:63'"),
        ({"cuda:0": "cpu"}, "leaves tensors on 'cuda:62'.*use 'cpu'"),
    ],
    ids=str,
)
def test_a_device_that_is_absent(tmp_path, location, cause):
    save(tmp_path, state_of(write_model(tmp_path)), device="cuda:62")
    with refused(f"pt_load_map_location {cause}"):
        LLM(tmp_path, pt_load_map_location=location)


@needs_torch
def test_the_flag_takes_json(llm, tmp_path, capsys):
    save(tmp_path, state_of(write_model(tmp_path)), device="cuda:1")
    words = ["generate", str(tmp_path), "The dog", "--temperature=0", "--max-tokens=4"]
    assert main([*words, "--pt-load-map-location", json.dumps({"cuda:1": "cpu"})]) == 0
    assert capsys.readouterr().out == first_output(llm, "The dog", greedy(4)).text + "\n"


@pytest.mark.parametrize("location", [0, "", "cuda:", "{", {"cpu": 1}, ["cpu"], None], ids=repr)
def test_a_location_that_is_no_device(location):
    with refused("pt_load_map_location must be a device"):
        EngineOptions(pt_load_map_location=location)


@needs_torch
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_that_would_run_code_is_refused(tmp_path, is_zip):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    state = {**state_of(write_model(tmp_path)), "extra": MakesAFolder()}
    save(tmp_path, state, _use_new_zipfile_serialization=is_zip)
    with refused(r"pytorch_model.bin would run code to load \(posix.mkdir\)", ModelError):
        LLM(tmp_path)
    assert not (tmp_path / "made").exists()


@needs_torch
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-999], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_a_damaged_file(tmp_path, damage, cause):
    path = save(tmp_path, state_of(write_model(tmp_path))) / "pytorch_model.bin"
    path.write_bytes(damage(path.read_bytes()))
    with refused(f"pytorch_model.bin {cause}", ModelError):
        LLM(tmp_path)


@needs_torch
def test_a_missing_shard(tmp_path):
    as_shards(tmp_path, state_of(write_model(tmp_path)))
    shard = sorted(tmp_path.glob("*.bin"))[1]
    shard.unlink()
    with refused(f"{shard.name} is missing", ModelError):
        LLM(tmp_path)


def test_without_torch_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(pytorch, "find_spec", lambda name: None)
    (write_model(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with refused(r"needs torch: install jax-engine's \[torch\] extra", ModelError):
        LLM(tmp_path)


@needs_torch
def test_a_file_that_torch_xla_saved_loads_without_it():
    path = Path(__file__).parents[1] / "fixtures/torch-xla/tensors.pt"
    for location in ("cpu", {"": "cpu"}, {"xla": "cpu"}, {"xla:0": "cpu"}):
        [(name, tensor)] = pytorch.open_pytorch([path], location)
        assert (name, tensor.dtype, tensor[()].tolist()) == (
            "w",
            "bfloat16",
            [[0, 1, 2], [3, 4, 5]],
        )


SAVE_FROM_XLA = """
import sys, torch, torch_xla
from safetensors.torch import load_file
state = {name: each.to(torch_xla.device()) for name, each in load_file(sys.argv[1]).items()}
torch.save(state, sys.argv[2])
"""


@pytest.mark.torch_xla
@pytest.mark.skipif(not find_spec("torch_xla"), reason="scripts/test torch_xla installs it")
def test_real_torch_xla_on_its_cpu_device(llm, tmp_path):
    source, target = write_model(tmp_path) / "model.safetensors", tmp_path / "pytorch_model.bin"
    subprocess.run([sys.executable, "-c", SAVE_FROM_XLA, source, target], check=True)
    source.unlink()
    with zipfile.ZipFile(target) as archive:
        assert b"xla:0" in archive.read("pytorch_model/data.pkl")
    for location in ("cpu", {"xla:0": "cpu"}, "xla:0", {"cuda": "cpu"}):
        assert_same_weights(tmp_path, llm, pt_load_map_location=location)


UPDATE_FROM_XLA = """
import sys, torch_xla
from safetensors.torch import load_file
from tests.support.helpers import assert_same_weights, small_llm
state = load_file(sys.argv[1] + "/model.safetensors")
llm = small_llm(sys.argv[1], load_format="dummy")
llm.update_weights({name: each.to(torch_xla.device()) * 1 for name, each in state.items()})
assert_same_weights(llm, small_llm(sys.argv[1]))
"""


@pytest.mark.torch_xla
@pytest.mark.skipif(not find_spec("torch_xla"), reason="scripts/test torch_xla installs it")
def test_live_torch_xla_tensors_replace_the_weights(tmp_path):
    model = write_model(tmp_path, torch_dtype="bfloat16")
    subprocess.run([sys.executable, "-c", UPDATE_FROM_XLA, model], check=True)
