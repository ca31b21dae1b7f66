import dataclasses
import io
import json
import random
import subprocess
import sys

import pytest

from jax_engine import EngineOptions
from jax_engine.serving.bench.workloads import WORKLOADS
from jax_engine.serving.cli import main
from tests.support.helpers import first_output, greedy

GREEDY = ["--temperature", "0", "--max_tokens=6", "--ignore-eos"]
SMALL = ["--max-num-seqs", "2", "--max_num_batched_tokens", "2"]


@pytest.fixture
def run(capsys, monkeypatch, tiny_model):
    def run(command, *words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        try:
            status = main([command, str(tiny_model), *words])
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return run


def test_generate(llm, run):
    expected = (0, first_output(llm, "The dog", greedy(6)).text + "\n", "")
    assert run("generate", *GREEDY, "The dog", "--pipeline-parallel-size", "1") == expected
    assert run("generate", "-", *GREEDY, *SMALL, stdin="The dog".encode("utf-8-sig")) == expected


def test_chat_keeps_the_history(llm, run):
    messages, answers = [{"role": "system", "content": "Be brief"}], []
    for question in ("Hello", "Why?"):
        messages.append({"role": "user", "content": question})
        answers.append(llm.chat(messages, greedy(6), use_tqdm=False)[0].outputs[0].text)
        messages.append({"role": "assistant", "content": answers[-1]})
    result = run("chat", "--system", "Be brief", *GREEDY, *SMALL, stdin=b"Hello\r\n\r\nWhy?\r\n")
    assert result == (0, "\n".join([*answers, ""]), "")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([""], "the prompt is empty"),
        (["z" * 300], "max_model_len is 256"),
        (["a", "--top-p", "7"], "top_p must be"),
        (["a", "--top-k", "many"], "--top-k"),
        (["a", "--pipeline-parallel-size", "4"], "pipeline_parallel_size=4 is not supported"),
        (["a", "--max-model-length", "4"], "did you mean max_model_len"),
        (["a", "--hf-overrides", "{"], "hf_overrides must be a dictionary"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_error_is_one_line(run, words, cause):
    status, out, err = run("generate", *words)
    [line] = err.splitlines()
    assert (status, out) == (2, "")
    assert line.startswith("jax-engine: error: ")
    assert cause in line


def test_every_option_is_a_flag(run):
    _, out, _ = run("generate", "--help")
    for option in dataclasses.fields(EngineOptions):
        assert "--" + option.name.replace("_", "-") in out


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jax_engine", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "jax_engine.serving.cli" in imports
    assert not {"jax", "transformers"} & set(imports)


def test_bench_reports_throughput(run):
    status, out, _ = run("bench", "--workload", "single", "--runs", "2", "--json", *SMALL)
    [row] = json.loads(out)["results"]
    assert (status, row["tokens_in"], row["tokens_out"], len(row["runs"])) == (0, 128, 128, 2)
    assert row["output_tokens_per_s"] == pytest.approx(128 / (sum(row["runs"]) / 2))


def test_bench_reports_latency_percentiles(run):
    status, out, _ = run(
        "bench", "--input-len", "5", "--output-len", "4", "--batch-size", "2", *SMALL
    )
    header, *rows = out.splitlines()[2:6]
    assert (status, header.split()[-2:]) == (0, ["p99", "ms"])
    assert [row.split()[0] for row in rows] == ["first_token", "between_tokens", "request"]


def test_bench_refuses_a_workload_that_would_be_cut_short(run):
    status, _, err = run("bench", "--workload", "prefill", "--enforce-eager")
    assert status == 2
    assert "needs 2049 tokens, but max_model_len is 256" in err


def test_the_mixed_workload_has_fixed_lengths_and_fresh_prompts():
    rng = random.Random(0)
    first, second = (WORKLOADS["mixed"](rng, 50_000) for _ in range(2))
    assert [(len(job.prompt), job.params) for job in first] == [
        (len(job.prompt), job.params) for job in second
    ]
    assert all(
        16 <= len(job.prompt) <= 768 and 8 <= job.params["max_tokens"] <= 192 for job in first
    )
    prefix = first[1].prompt[:256]
    assert [sum(job.prompt[:256] == prefix for job in jobs) for jobs in (first, second)] == [24, 0]
