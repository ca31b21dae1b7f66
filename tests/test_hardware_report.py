"""The command for a machine with an accelerator, pointed at the CPU."""

import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.newest_only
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


def test_the_report_has_the_tests_the_speed_and_the_share_of_bandwidth(tiny_model, tmp_path):
    flags = "--engine-flags=--max-num-seqs 1 --max-num-batched-tokens 8"
    tests = "tpu_tests/test_kernels.py::test_grouped_products"
    status, report = accept(tmp_path, "--model", tiny_model, flags, "--workload=single", tests)
    assert status == 0
    assert report.startswith("# jax-engine hardware report: passed")
    assert "| tpu_tests.test_kernels | 2 | 0 | 0 |" in report
    assert re.search(r"on 1 x cpu. Attention: cpu(.|\n)*\| single \| \d", report)
    assert re.search(r"\d% of the memory bandwidth\*\* \(\d+ GB/s a device, measured here", report)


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
