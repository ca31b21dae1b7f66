"""`jax-engine plan`, from a config alone."""

import json
import subprocess
import sys

import jax
import pytest

import jax_engine
from jax_engine.serving.cli import main
from jax_engine.tools.plan.targets import find_target
from tests.support.configs import DEEPSEEK_V3, LLAMA_8B, LLAMA_70B, QWEN3_8B, QWEN_32B_AWQ
from tests.support.helpers import refused, small_llm
from tests.support.internals import kv_caches_of, runner_of, weights_of

GIB = 2**30
PARAMETERS_8B = 8_030_261_248  # As the hub lists it.


@pytest.fixture
def folder_of(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return write


def test_the_figures_of_llama_8b(folder_of):
    report = jax_engine.plan(folder_of(LLAMA_8B), "v6e-4", max_model_len=8192)
    memory, limits = report.memory, report.speed_limits
    assert (report.fits, report.tensor_parallel_size, report.max_model_len) == (True, 4, 8192)
    assert memory.weight_bytes == pytest.approx(2 * PARAMETERS_8B / 4, rel=1e-3)
    assert memory.kv_pool_bytes == memory.kv_pool_tokens * 32 * 8 * 2 * 128 * 2 // 4
    assert memory.full_length_requests == memory.kv_pool_tokens // 8192
    assert memory.total_bytes + memory.headroom_bytes == memory.device_bytes == int(31.24 * GIB)
    assert memory.headroom_bytes == pytest.approx(0.1 * memory.device_bytes, rel=0.01)
    multiplied = PARAMETERS_8B - 128_256 * 4096  # The embedding is only looked up.
    assert limits.one_request == pytest.approx(4 * 1638e9 / (2 * multiplied), rel=1e-3)
    assert limits.any_batch == pytest.approx(4 * 918e12 / (2 * multiplied), rel=1e-3)


def test_the_cache_and_the_speed_double_with_the_replicas(folder_of):
    half, whole = (
        jax_engine.plan(folder_of(QWEN3_8B), f"v6e-{n}", data_parallel_size=n) for n in (4, 8)
    )
    assert (whole.tensor_parallel_size, whole.memory) == (1, half.memory)
    assert whole.splits[0].kv_pool_tokens == 2 * half.splits[0].kv_pool_tokens
    assert whole.splits[0].kv_pool_tokens == 8 * whole.memory.kv_pool_tokens
    assert whole.speed_limits.any_batch == 2 * half.speed_limits.any_batch


@pytest.mark.parametrize(
    ("config", "target", "flags"),
    [
        (QWEN3_8B, "v6e-8", "--data-parallel-size 4 --tensor-parallel-size 2"),
        (LLAMA_70B, "v6e-16", "--data-parallel-size 2 --tensor-parallel-size 8"),
        (DEEPSEEK_V3, "v7x-16", "--data-parallel-size 16 --tensor-parallel-size 1 --enable-expert"),
    ],
    ids=["8B", "70B", "DeepSeek"],
)
def test_a_split_is_recommended(folder_of, config, target, flags):
    report = jax_engine.plan(folder_of(config), target, max_model_len=32768)
    assert f"Recommended: {flags}" in str(report)


def test_only_the_chosen_experts_limit_the_speed(folder_of):
    def limit(experts):
        config = {**LLAMA_8B, "architectures": ["MixtralForCausalLM"], "num_local_experts": experts}
        return jax_engine.plan(folder_of(config), "v5p-32").speed_limits.one_request

    assert limit(16) == pytest.approx(limit(2), rel=0.01)


@pytest.mark.parametrize(
    ("config", "target", "options", "expected"),
    [
        (LLAMA_8B, "v5e-1", {}, {"quantization", "cpu_offload_gb", "target"}),
        (LLAMA_8B, "v5e-4", {"tensor_parallel_size": 1}, {"quantization", "tensor_parallel_size"}),
        (LLAMA_8B, "v6e-1", {"max_model_len": 131_072}, {"max_model_len", "kv_cache_dtype"}),
        (LLAMA_8B, "l4", {}, {"quantization", "target"}),
        (LLAMA_8B, "v6e-1", {"gpu_memory_utilization": 0.4}, {"gpu_memory_utilization"}),
        (LLAMA_8B, "v6e-1", {"dtype": "float32"}, {"dtype"}),
        (LLAMA_70B, "h100", {"kv_cache_memory_bytes": 2**33}, {"quantization", "cpu_offload_gb"}),
        (
            LLAMA_8B,
            "v5p-8",
            {"kv_cache_memory_bytes": 2**37, "max_model_len": 9},
            {"kv_cache_memory_bytes"},
        ),
        (
            {**LLAMA_70B, "architectures": ["BertModel"]},
            "v6e-4",
            {"max_model_len": 2048},
            {"quantization"},
        ),
        (QWEN_32B_AWQ, "v5e-1", {}, {"cpu_offload_gb", "target"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_advised_change_makes_it_fit(folder_of, config, target, options, expected):
    folder = folder_of(config)
    report = jax_engine.plan(folder, target, **options)
    assert not report.fits
    assert {name for change in report.changes for name in change} >= expected
    for change in report.changes:
        assert jax_engine.plan(folder, **{"target": target, **options, **change}).fits
    if config is QWEN_32B_AWQ:
        assert not any("quantization" in change for change in report.changes)


def test_the_advised_change_is_the_smallest(folder_of):
    folder = folder_of(LLAMA_8B)
    changes = jax_engine.plan(folder, "v5e-1").changes
    assert changes == [
        {"quantization": "int8"},
        {"cpu_offload_gb": 3},
        {"target": "v5e-4", "tensor_parallel_size": 4},
    ]
    assert not jax_engine.plan(folder, "v5e-1", cpu_offload_gb=2).fits


def test_the_plan_for_this_machine_is_the_engines(tiny_model):
    options = {"tensor_parallel_size": 2, "quantization": "int8", "max_num_seqs": 4}
    report = jax_engine.plan(tiny_model, max_num_batched_tokens=32, block_size=16, **options)
    assert report.speed_limits.is_measured
    with small_llm(tiny_model, **options) as llm:
        plan, state = llm.memory_plan, runner_of(llm).state
        assert plan == report.memory

        def on_one_device(arrays):
            return sum(each.addressable_shards[0].data.nbytes for each in jax.tree.leaves(arrays))

        assert on_one_device(weights_of(llm)) == plan.weight_bytes
        assert on_one_device(kv_caches_of(llm)) == plan.kv_pool_bytes
        assert on_one_device(state) - plan.kv_pool_bytes <= plan.step_bytes - plan.temporary_bytes


def test_the_command(folder_of, capsys):
    folder = folder_of(LLAMA_8B)
    assert main(["plan", folder, "--target", "v5e-1"]) == 1
    text = capsys.readouterr().out
    assert "14.96 GiB" in text
    assert "Upper limits" in text
    assert "\n  --cpu-offload-gb 3\n" in text
    assert main(["plan", folder, "--target=V5E-1", "--quantization", "int4", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["fits"], report["changes"]) == (True, [])
    assert report["max_model_len"] == report["memory"]["kv_pool_tokens"] < 131_072


def test_a_named_target_starts_no_back_end(folder_of):
    """On a laptop with libtpu, starting one would ask a cloud metadata server."""
    code = f"import jax, jax_engine; jax_engine.plan({folder_of(LLAMA_8B)!r}, 'v5e-1')\n"
    code += "jax.config.update('jax_num_cpu_devices', 7); assert jax.device_count() == 7"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "devices", "gib"),
    [
        ("v4-8", 4, 30.75),
        ("v5litepod-8", 8, 15.75),
        ("v5p-16", 8, 95.73),
        ("v7x-8", 8, 94.74),
        ("a100-80gb", 1, 0.75 * 79.2),
        ("t4-2", 2, 0.75 * 14.6),
    ],
)
def test_targets(name, devices, gib, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    hardware = find_target(name, 1).hardware
    assert (hardware.devices, hardware.memory_bytes) == (devices, int(gib * GIB))


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        ("v6e-3", {}, "no target 'v6e-3'; these are: v6e-1, v6e-4"),
        ("gtx", {}, "these are: local, v4-N.*h100"),
        ("v6e-4", {"tensor_parallel_size": 8}, "v6e-4 has 4 device"),
        ("local", {"compile": True}, "compile needs a target such as v6e-4 or h100"),
    ],
)
def test_a_question_that_cannot_be_answered(folder_of, target, options, cause):
    with refused(cause):
        jax_engine.plan(folder_of(LLAMA_8B), target, **options)
