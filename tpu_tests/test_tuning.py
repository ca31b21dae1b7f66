"""The schedule report and the block tuner."""

import json
import subprocess
import sys

import pytest

from jax_engine.pallas_kernels.attention import tpu_blocks
from jax_engine.pallas_kernels.attention.tpu_blocks import Tuning
from jax_engine.pallas_kernels.tpu_generations import GENERATIONS
from scripts.tuning import attention_kernels, tune

pytestmark = pytest.mark.newest_only


@pytest.mark.tpu_compiler
def test_decode_needs_fewer_bundles_than_jaxs_kernel_and_waits_for_its_dma():
    command = [sys.executable, "-m", "scripts.tuning.report", "--chip=v5e", "--phase=decode"]
    command += ["--model=Llama 3.1 8B", "--kernel=jax-engine", "--kernel=JAX"]
    heading, _, *rows = subprocess.check_output(command, text=True).splitlines()
    names = heading.split(" | ")
    ours, theirs = (dict(zip(names, row.split(" | "), strict=True)) for row in rows)
    assert 0 < float(ours["Bundles a token"]) < float(theirs["Bundles a token"])
    assert float(ours["Loop µs"]) < float(ours["DMA µs |"].rstrip("|"))


def test_the_kernel_reads_what_the_tuner_writes(tmp_path, monkeypatch):
    best = {64: Tuning(512, 1024, 512), 128: Tuning(1024, 256, 1024)}

    def cost(chip, head_dim, phase, tuning):
        own = slice(1) if phase == "decode" else slice(1, None)
        return float(tuning[own] != best[head_dim][own])

    table = tmp_path / "blocks.json"
    table.write_text(json.dumps({"another chip": {}}))
    tune.tune("v5p", "time", cost, table)
    assert "another chip" in json.loads(table.read_text())
    monkeypatch.setattr(tpu_blocks, "TABLE", table)
    for head_dim, tuning in best.items():
        assert tpu_blocks.tuning_for.__wrapped__(GENERATIONS["v5p"], head_dim) == tuning


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_the_timed_workload_runs_in_the_interpreter(monkeypatch, phase):
    sizes = {"CONTEXT": 128, "DECODES": 2, "PAGES": 1, "HEADS": 1, "KV_HEADS": 1}
    for name, size in sizes.items():
        monkeypatch.setattr(attention_kernels, name, size)
    assert tune.seconds("v5e", 64, phase, Tuning(), interpret=True) > 0
