"""Failed allocations are explained, and leave nothing behind."""

import errno
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from jax_engine import OutOfMemoryError
from jax_engine.loaders.containers import safetensors
from jax_engine.loaders.placement import placer
from jax_engine.platforms import hardware
from jax_engine.runner import compiler, oom, runner
from tests.support.helpers import first_output, greedy, live_bytes, refused, small_llm
from tests.support.internals import runner_of

XLA_ERROR = "RESOURCE_EXHAUSTED: Out of memory allocating 3221225472 bytes."
AMOUNTS = r"with [\d.]+ GiB of [\d.]+ GiB in use, of which [\d.]+ GiB was held before the engine"


def fail(monkeypatch, owner, name, error, when=lambda *_: True):
    original = getattr(owner, name)

    def failing(*arguments, **keywords):
        if when(*arguments):
            raise error
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, failing)


def placing(part):
    return placer.Placer, "_read", lambda _, param, *__: part in param.sources[0].names[0]


@pytest.mark.parametrize(
    ("place", "options", "stage", "cure"),
    [
        (
            placing("gate_proj"),
            {},
            "loading the weights model.layers.0.mlp.gate_proj to model.layers.2.mlp.up_proj",
            "dtype='bfloat16' or quantization='int8'",
        ),
        (
            placing("0.mlp.down"),
            {"cpu_offload_gb": 1},
            "down_proj into host memory",
            r"cpu_offload_gb=0.0",
        ),
        (
            placing("k_scale"),
            {"kv_cache_dtype": "fp8"},
            "the attention constants .*k_scale to .*v_scale",
            "int4",
        ),
        (
            (runner, "compile_new_state", lambda *_: True),
            {"kv_cache_memory_bytes": 2 * 36_864},
            "allocating the KV pool",
            "kv_cache_memory_bytes=36864 or max_num_seqs=2",
        ),
    ],
    ids=["weights", "offloaded weights", "attention constants", "pool"],
)
def test_a_failure_while_the_engine_is_built(tiny_model, monkeypatch, place, options, stage, cure):
    error, before = jax.errors.JaxRuntimeError(XLA_ERROR), live_bytes()
    fail(monkeypatch, *place[:2], error, place[2])
    message = f"on .*(cpu|CPU).* while .*{stage}: it asked for 3.00 GiB {AMOUNTS}.*{cure}"
    with pytest.raises(OutOfMemoryError, match=message) as caught:
        small_llm(tiny_model, **options)
    assert caught.value.__cause__ is error
    assert live_bytes() == before  # Though the traceback is still held, as a notebook holds it.


@pytest.mark.parametrize(
    ("place", "stage"),
    [
        ((compiler, "compile_or_load"), "compiling the forward program of size 8"),
        ((runner.ModelRunner, "run"), "running a step"),
        ((runner.ModelRunner, "_zeros_for"), "running a step"),
    ],
)
@pytest.mark.both_versions
@pytest.mark.all_buckets
def test_a_failure_in_a_call_frees_the_pool_and_the_next_call_works(
    llm, tiny_model, monkeypatch, place, stage
):
    expected = first_output(llm, "The dog", greedy(4))
    with small_llm(tiny_model) as fresh:
        before = live_bytes()
        with monkeypatch.context() as patch:
            fail(patch, *place, jax.errors.JaxRuntimeError(XLA_ERROR))
            with refused(
                f"while {stage}: .*{AMOUNTS}.*max_num_batched_tokens=16", OutOfMemoryError
            ):
                first_output(fresh, "The dog", greedy(4))
        assert live_bytes() < before - 0.99 * fresh.memory_plan.kv_pool_bytes
        assert first_output(fresh, "The dog", greedy(4)) == expected


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory")])
def test_the_hosts_own_failures_are_not_blamed_on_the_file(tiny_model, monkeypatch, error):
    fail(monkeypatch, safetensors.np, "memmap", error)
    with refused(
        r"while loading the weights model.embed_tokens: it asked for 0.0001 GiB", OutOfMemoryError
    ):
        small_llm(tiny_model)


@pytest.mark.parametrize(
    "error",
    [jax.errors.JaxRuntimeError("INTERNAL: no"), KeyError("Out of memory"), KeyboardInterrupt()],
    ids=repr,
)
def test_other_errors_keep_their_type_and_free_the_memory_too(tiny_model, monkeypatch, error):
    before = live_bytes()
    fail(monkeypatch, runner, "compile_new_state", error)
    with pytest.raises(type(error)) as caught:
        small_llm(tiny_model)
    assert (caught.value, live_bytes()) == (error, before)


@pytest.mark.parametrize(
    ("text", "gib"),
    [
        (
            "Error allocating device buffer: Attempting to allocate 1.50G. That was not possible.",
            1.5,
        ),
        ("Out of memory while trying to allocate 2147483648 bytes.", 2),
        ("Failed to allocate request for 4.00GiB (4294967296B) on device ordinal 0", 4),
        ("Unable to allocate 512. MiB for an array with shape (536870912,)", 0.5),
    ],
)
def test_the_amount_is_read_from_each_back_ends_message(text, gib):
    assert oom._amount_in(RuntimeError(text)) == gib * 2**30


UNDER_A_CAP = """
import re, resource, sys
from pathlib import Path
from jax_engine import LLM, OutOfMemoryError, SamplingParams

def answer(pool_bytes):
    options = dict(max_num_seqs=1, max_num_batched_tokens=1, skip_tokenizer_init=True)
    with LLM(sys.argv[1], kv_cache_memory_bytes=pool_bytes, **options) as llm:
        prompt, params = {"prompt_token_ids": [5]}, SamplingParams(temperature=0)
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids

expected = answer(2**20)
mapped = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30, resource.RLIM_INFINITY))
try:
    answer(2**31)
except OutOfMemoryError as error:
    print(error, "|", error.__cause__)
assert answer(2**20) == expected
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.both_versions
def test_a_real_allocation_fails_under_a_memory_cap(tiny_model):
    output = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, tiny_model], text=True)
    assert re.search(rf"the KV pool: it asked for 2.00 GiB {AMOUNTS}.*\| .*Out of memory", output)


@pytest.mark.parametrize(
    ("own", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/pods/ours", "pods/memory.max"),
        ("4:memory:/ours\n3:cpu:/", "memory/ours/memory.limit_in_bytes"),
    ],
)
def test_a_containers_limit_counts(tmp_path, own, file):
    (tmp_path / "own").write_text(own)
    (tmp_path / "memory.max").write_text("max\n")
    assert hardware.host_memory(tmp_path, tmp_path / "own") > 2**30
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("123456\n")
    assert hardware.host_memory(tmp_path, tmp_path / "own") == 123_456


def test_what_the_plan_foresees_is_refused_before_anything_is_allocated(tiny_model, monkeypatch):
    monkeypatch.setattr(hardware, "host_memory", lambda: 2**30)
    monkeypatch.setattr(hardware, "resident_bytes", lambda: 2**28)
    fail(monkeypatch, np, "memmap", AssertionError("a weight was read"))
    cause = (
        r"KV pool \(1.95 GiB\).*768.00 MiB that are free.*256.00 MiB was held before.*bytes=(\d+)"
    )
    with pytest.raises(OutOfMemoryError, match=cause) as caught:
        small_llm(tiny_model, kv_cache_memory_bytes=2000 * 2**20)
    assert 700 * 2**20 < int(re.search(cause, str(caught.value))[1]) < 768 * 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can be asked to populate memory")
@pytest.mark.both_versions
def test_a_cpus_pool_becomes_resident_at_warmup_and_keeps_its_pages(tiny_model):
    size, prompt = 2**28, {"prompt_token_ids": list(range(3, 43))}
    with small_llm(tiny_model, kv_cache_memory_bytes=size) as llm:
        runner_of(llm).table.compile_all()
        expected, before = first_output(llm, prompt, greedy(4)), hardware.resident_bytes()
        llm.warmup()
        assert hardware.resident_bytes() - before > 0.8 * size
        [result] = llm.generate(prompt, greedy(4))
    assert result.num_cached_tokens > 0
    assert result.outputs[0].token_ids == expected.token_ids
