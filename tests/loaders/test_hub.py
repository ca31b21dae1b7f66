"""Models by hub name. The hub's client reads its address at import, so each case is a process."""

import functools
import os
import subprocess
import sys
from errno import ENOSPC

import pytest
from huggingface_hub import snapshot_download

from jax_engine import LLM, ModelError
from jax_engine.loaders.hub import model_files, repository
from tests.support import fake_hub
from tests.support.helpers import SMALL_LIMITS, first_output, greedy, refused
from tests.support.pytorch_files import as_shards, state_of
from tests.support.tiny_models import CONFIG, write_model

pytestmark = pytest.mark.hub


def run_generate(address, home, *words):
    kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment = {
        **kept,
        "HF_ENDPOINT": address,
        "HF_HOME": str(home),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "-m", "jax_engine", "generate", *words]
    command += [f"--{name}={value}" for name, value in SMALL_LIMITS.items()]
    return subprocess.run(command, env=environment, capture_output=True, timeout=200)


def test_only_the_named_weights_are_downloaded_and_the_cache_then_serves_alone(llm, tmp_path):
    folder = write_model(tmp_path / "model", shards=2)
    (folder / "consolidated.safetensors").write_text("a second copy of the weights")
    words = ["tiny/llama", "The dog", "--temperature=0", "--max-tokens=8", "--ignore-eos"]
    words += ["--download-dir", str(tmp_path / "cache")]
    with fake_hub.serving(folder) as (address, downloaded):
        online = run_generate(address, tmp_path, *words)
    offline = run_generate(address, tmp_path, *words)
    expected = first_output(llm, "The dog", greedy(8)).text + "\n"
    assert online.stdout.decode() == offline.stdout.decode() == expected
    assert set(downloaded) == {path.name for path in folder.iterdir()} - {
        "consolidated.safetensors"
    }
    assert (tmp_path / "cache/models--tiny--llama").is_dir()


@pytest.mark.oracle
def test_pytorch_shards_are_downloaded_when_there_are_no_safetensors(llm, tmp_path):
    folder = write_model(tmp_path / "model")
    as_shards(folder, state_of(folder))
    (folder / "optimizer.pt").write_text("not weights")
    words = ["tiny/llama", "The dog", "--temperature=0", "--max-tokens=8", "--ignore-eos"]
    with fake_hub.serving(folder) as (address, downloaded):
        online = run_generate(address, tmp_path, *words)
    offline = run_generate(address, tmp_path, *words)
    expected = first_output(llm, "The dog", greedy(8)).text + "\n"
    assert online.stdout.decode() == offline.stdout.decode() == expected
    assert set(downloaded) == {path.name for path in folder.iterdir()} - {"optimizer.pt"}
    assert b"Retrying" not in offline.stderr


def test_a_busy_hub_is_asked_again_but_not_for_ever(tiny_model, tmp_path, monkeypatch):
    def fetch(*faults):
        with fake_hub.serving(tiny_model, faults) as (address, _):
            download = functools.partial(snapshot_download, endpoint=address)
            monkeypatch.setattr(repository, "snapshot_download", download)
            return model_files.ModelFiles("tiny/llama", token=False, cache_dir=tmp_path).config()

    with refused("could not be fetched.*503", ModelError):
        fetch(*[503] * 6)
    with refused("could not be fetched.*Bad request", ModelError):
        fetch(400)
    assert fetch(429, 500, 503) == CONFIG


def test_a_full_disk_is_named(monkeypatch, tmp_path):
    def download(*_, **__):
        raise RuntimeError("data processing error") from OSError(ENOSPC, os.strerror(ENOSPC))

    monkeypatch.setattr(repository, "snapshot_download", download)
    with refused(f"disk is full at {tmp_path}.*set download_dir", ModelError):
        LLM("tiny/llama", download_dir=tmp_path)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["tiny/lama"], "'tiny/lama' is neither a folder nor a model"),
        (["not a/model/name"], "is neither a folder nor a model"),
        (["tiny/gated"], "tiny/gated is gated"),
        (["tiny/llama", "--revision", "v9"], "has no revision 'v9'"),
        (["tiny/llama", "--hf-overrides", '{"architectures": ["X"]}'], "'X' is not supported"),
    ],
    ids=str,
)
def test_a_model_that_cannot_be_had_costs_one_line_and_no_weights(
    tiny_model, tmp_path, words, cause
):
    with fake_hub.serving(tiny_model) as (address, downloaded):
        result = run_generate(address, tmp_path, *words, "Hello")
    [line] = result.stderr.decode().splitlines()
    assert cause in line
    assert result.returncode == 2
    assert "model.safetensors" not in downloaded
