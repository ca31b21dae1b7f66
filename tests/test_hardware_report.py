"""The command for a machine with an accelerator, pointed at the CPU."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.tiny_models import CONFIG

MIXED_RESULTS = """
import pytest
def test_sound(): pass
def test_faulty(): raise ArithmeticError("<b>off by 3")
def test_absent(): pytest.skip("needs 8 devices")
"""


def accept(tmp_path, *arguments):
    report = tmp_path / "report.md"
    command = [sys.executable, "-m", "tpu_tests", "--report", report, *arguments]
    return subprocess.run(command, capture_output=True).returncode, report.read_text()


@pytest.mark.newest_only
def test_the_report_has_the_tests_the_speed_and_the_share_of_bandwidth(tiny_model, tmp_path):
    flags = "--engine-flags=--max-num-seqs 1 --max-num-batched-tokens 8"
    tests = "tpu_tests/test_kernels.py::test_grouped_products"
    status, report = accept(tmp_path, "--model", tiny_model, flags, "--workload=single", tests)
    assert status == 0
    assert report.startswith("# jax-engine hardware report: passed")
    assert "| tpu_tests.test_kernels | 2 | 0 | 0 |" in report
    assert re.search(r"on 1 x cpu. Attention: cpu(.|\n)*\| single \| \d", report)
    assert re.search(r"\d% of the memory bandwidth\*\* \(\d+ GB/s a device, measured here", report)


@pytest.mark.oracle
def test_dummy_weights_are_timed_beside_pytorch_and_profiled(tmp_path):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 20_000, "num_attention_heads": 3}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | sizes))
    flags = "--engine-flags=--max-num-batched-tokens 256"
    tests = "tpu_tests/test_kernels.py::test_grouped_products"
    arguments = "--dummy-weights", "--model", tmp_path, flags, "--minutes=0.001", tests
    status, report = accept(tmp_path, *arguments)
    assert status == 0
    assert "2 skipped: time ran out" in report
    assert re.search(r"\| 64 requests at 1k context( \| -?[\d.]+){4} \|", report)
    assert re.search(r"\| One request, 4-bit( \| -?[\d.]+){2} \|  \|", report)
    assert re.search(r"\| A 2,048-token prompt \| µs a step \|\n.*\n\| `\w+.* \| [1-9]", report)


@pytest.mark.newest_only
def test_failures_are_reported_with_their_causes(tmp_path):
    (tmp_path / "test_mixed.py").write_text(MIXED_RESULTS)
    (tmp_path / "model").mkdir()
    status, report = accept(tmp_path, "--model", tmp_path / "model", tmp_path / "test_mixed.py")
    assert status == 1
    assert report.startswith("# jax-engine hardware report: FAILED")
    assert "| 1 | 1 | 1 |" in report
    assert "1 skipped: needs 8 devices" in report
    assert re.search(r"\n    E +ArithmeticError: <b>off by 3", report)
    assert re.search(r"The benchmark failed:\n\n    .*config.json", report)
