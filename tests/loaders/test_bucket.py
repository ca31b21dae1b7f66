"""Models under gs://, from a stand-in for Cloud Storage."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import jax_engine
from jax_engine import EngineOptions, ModelError
from jax_engine.loaders.containers.streamed import StreamedFile
from jax_engine.loaders.hub.bucket import Bucket
from jax_engine.serving.cli.files.model_digest import model_digest
from tests.support import quantized
from tests.support.fake_bucket import serving_buckets
from tests.support.helpers import assert_same_weights, refused, small_llm

URL = "gs://models/a model"


@pytest.fixture
def folder(tmp_path, tiny_model):
    return shutil.copytree(tiny_model, tmp_path / "buckets/models/a model")


@pytest.fixture
def reads(tmp_path, folder):
    with serving_buckets(tmp_path / "buckets") as reads:
        yield reads


def weight_bytes(reads):
    return sum(stop - start for name, start, stop in reads if name.endswith(".safetensors"))


def test_a_host_downloads_each_byte_once_and_keeps_none(tmp_path, folder, reads):
    options = {"tensor_parallel_size": 2, "data_parallel_size": 2}
    assert jax_engine.plan(URL).fits
    assert weight_bytes(reads) == 0
    with (
        small_llm(URL + "/", download_dir=tmp_path / "scratch", **options) as streamed,
        small_llm(folder, **options) as local,
    ):
        assert_same_weights(streamed, local)
        assert streamed.get_tokenizer()("a b") == local.get_tokenizer()("a b")
        size = (folder / "model.safetensors").stat().st_size
        assert weight_bytes(reads) == pytest.approx(size, rel=0.02)
        assert not list((tmp_path / "scratch").rglob("*.safetensors"))
        streamed.sleep(level=2)
        streamed.update_weights(URL)
        streamed.wake_up()
        assert_same_weights(streamed, local)


@pytest.mark.parametrize("kind", ["quantized", "converted"])
def test_other_kinds_of_checkpoint(tmp_path, reads, kind):
    folder, source = tmp_path / "buckets/models/other", quantized.FOLDER / "awq-experts"
    options = {"skip_tokenizer_init": True}
    if kind == "converted":
        jax_engine.convert(source, folder, **options)
    else:
        shutil.copytree(source, folder)
    options["tensor_parallel_size"] = 2
    with small_llm("gs://models/other", **options) as ours, small_llm(source, **options) as local:
        assert_same_weights(ours, local)


def test_a_slice_reads_only_the_rows_that_it_crosses(folder, reads):
    values = np.arange(3 * 40 * 8, dtype=np.float32).reshape(3, 40, 8)
    save_file({"stack": values, "scale": np.array(2, np.int8)}, folder / "x.safetensors")
    tensors = dict(StreamedFile(Bucket(URL, None), "x.safetensors").tensors())
    assert tensors["scale"][()] == 2
    for index, rows in [
        (np.s_[1:2, 10:20], 10),
        (np.s_[2:3, 0:20, 0:4], 20),
        (np.s_[2:3, 0:30, 4:8], 10),  # The others are here already.
        (np.s_[0:1, 5:5], 0),
    ]:
        reads.clear()
        np.testing.assert_array_equal(tensors["stack"][index], values[index])
        assert weight_bytes(reads) == rows * 8 * 4


def test_what_is_missing_damaged_or_replaced_is_named(folder, reads):
    path, digest = folder / "model.safetensors", model_digest(URL, EngineOptions())
    with refused("there is nothing under gs://models/a$", ModelError):
        small_llm("gs://models/a")
    with refused("cannot read gs://absent/", ModelError):
        small_llm("gs://absent")
    with refused("revision is for the Hugging Face hub", ModelError):
        small_llm(URL, revision="main")
    [(_, tensor), *_] = StreamedFile(Bucket(URL, None), path.name).tensors()
    os.truncate(path, path.stat().st_size - 1)
    with refused("model.safetensors changed while the model was loading", ModelError):
        tensor[()]
    with refused(f"{URL}/model.safetensors is truncated", ModelError):
        small_llm(URL)
    assert model_digest(URL, EngineOptions()) != digest
