"""Compiled programs outlive a process, and a cache that is stale or broken changes no output."""

import dataclasses
import errno
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jax_engine import JaxEngineError
from jax_engine.console import notice
from jax_engine.programs.base import ProgramKey
from jax_engine.runner import program_cache
from jax_engine.runner.compiler import Compiler
from jax_engine.utils import disk_cache
from tests.support.helpers import (
    generate,
    random_prompts,
    recorded_compiles,
    refused,
    seeded,
    small_llm,
)
from tests.support.internals import engine_config_of, param_specs_of, runner_of
from tests.support.tiny_models import write_model

PROGRAMS = 3  # The state's zeros, a forward pass and a sampler.
WARM_UP = """
import sys, jax
from jax_engine import LLM
from tests.support.helpers import recorded_compiles
settings, sizes = dict(jax.config.values), {"max_num_seqs": 1, "max_num_batched_tokens": 1}
with recorded_compiles() as compiles, LLM(sys.argv[1], **sizes) as llm:
    llm.warmup()
    print(len(compiles), llm.generate("a b", use_tqdm=False)[0].outputs[0].token_ids)
assert settings.items() <= jax.config.values.items()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path / "cache"))
    notice.cache_clear()
    return tmp_path / "cache/programs"


def run(model, **options):
    """How many programs were compiled, and the output."""
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 1, "skip_tokenizer_init": True}
    with recorded_compiles() as compiles, small_llm(model, **sizes, **options) as llm:
        output = generate(llm, random_prompts(3), seeded(0, 3, logprobs=2))
    return len(compiles), output


@pytest.mark.both_versions
def test_a_second_process_compiles_nothing(tiny_model, folder):
    command = [sys.executable, "-c", WARM_UP, tiny_model]
    first, second = (subprocess.check_output(command, text=True).split(" ", 1) for _ in range(2))
    assert int(first[0]) == len(list(folder.glob("*.program"))) > 0
    assert second == ["0", first[1]]
    assert folder.stat().st_mode & 0o077 == 0


@pytest.fixture
def jax_cache(tmp_path):
    """Turns JAX's own cache on, and lists its events."""
    settings = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": str(tmp_path / "jax"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before, events = {name: jax.config.values[name] for name in settings}, []

    def update(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    def listen(event, **_):
        events.append(event.rpartition("/")[2])

    update(settings)
    jax.monitoring.register_event_listener(listen)
    yield events
    jax.monitoring.unregister_event_listener(listen)
    update(before)


@pytest.mark.both_versions
def test_jaxs_own_cache_serves_beside_ours_or_alone_as_in_the_chart(
    tiny_model, folder, jax_cache, monkeypatch
):
    def hits_and_misses():
        jax_cache.clear()
        assert run(tiny_model)[1] == expected
        return jax_cache.count("cache_hits"), jax_cache.count("cache_misses")

    _, expected = run(tiny_model)
    assert hits_and_misses() == (0, 0)
    shutil.rmtree(folder)
    assert [hits_and_misses(), hits_and_misses()] == [(PROGRAMS, 0)] * 2
    monkeypatch.setenv(disk_cache.VARIABLE, "")
    assert hits_and_misses() == (PROGRAMS, 0)


@pytest.mark.both_versions
def test_a_change_never_loads_a_stale_program(tiny_model, folder, tmp_path, monkeypatch):
    count, expected = run(tiny_model)
    assert (count, run(tiny_model)) == (PROGRAMS, (0, expected))
    # Neither of these changes any array's shape.
    for changed in (
        run(tiny_model, hf_overrides={"rms_norm_eps": 0.5}),
        run(tiny_model, logprobs_mode="raw_logits"),
    ):
        assert changed[0] == 1
        assert changed[1] != expected
    assert run(write_model(tmp_path / "wider", intermediate_size=96))[0] == 1
    granite = {"architectures": ["GraniteForCausalLM"], "attention_multiplier": 0.25}
    scaled = [run(tiny_model, hf_overrides=granite | {"logits_scaling": x}) for x in (1, 4)]
    assert scaled[1][0] == 1
    assert scaled[1][1] != scaled[0][1]
    # The sampler does not depend on the cache's size.
    assert run(tiny_model, kv_cache_memory_bytes=2**22) == (PROGRAMS - 1, expected)


@pytest.mark.both_versions
def test_a_second_start_traces_only_if_the_source_or_a_setting_changed(
    tiny_model, folder, monkeypatch
):
    lower, traced = Compiler.lower, []
    monkeypatch.setattr(Compiler, "lower", lambda *given: traced.append(1) or lower(*given))

    def traces():
        traced.clear()
        assert run(tiny_model) == (0, expected)
        return len(traced)

    _, expected = run(tiny_model)
    assert traces() == 0
    with jax.threefry_partitionable(False):
        assert traces() == 2
    for path in folder.glob("*.trace"):
        path.write_bytes(path.read_bytes()[:-1])
    assert (traces(), traces()) == (2, 0)
    monkeypatch.setattr(program_cache, "_SOURCE", "edited")
    assert traces() == 2


def test_an_edit_to_any_part_of_the_engine_is_a_change_of_source(llm, monkeypatch):
    loaded = [each for name, each in sys.modules.copy().items() if name.startswith("jax_engine")]
    files = sorted(Path(module.__file__).resolve() for module in loaded)
    samples = {(path.parent, path.suffix): path for path in files}.values()
    read, edited = functools.cache(Path.read_bytes), None
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: read(path) + b"#" * (path.resolve() == edited)
    )
    before, missed = program_cache._digest_source(), []
    for edited in samples:
        if program_cache._digest_source() == before:
            missed.append(edited)
    assert len(samples) > 10
    assert missed == []


@pytest.mark.parametrize("program", [ProgramKey("forward", 3), ProgramKey("pool", 4)], ids=str)
def test_a_program_that_was_not_planned_is_never_compiled(llm, folder, program):
    assert program not in engine_config_of(llm).programs.keys
    with recorded_compiles() as compiles, refused("was not planned", JaxEngineError):
        runner_of(llm).table[program]
    assert compiles == []


def test_the_description_of_programs_leaves_nothing_out(llm):
    """A field that is hidden from `repr`, or an abridged array, could load a stale program."""

    def check(value):
        if dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                if field.name != "layouts":
                    assert field.repr, field
                    check(getattr(value, field.name))
        elif isinstance(value, tuple | list):
            for each in value:
                check(each)
        else:
            assert isinstance(value, str | int | float | range | np.dtype | type | None), value

    config = engine_config_of(llm)
    programs = list(config.programs.by_name.values())
    check([programs, config.batch_format, config.spec, config.context, param_specs_of(llm)])


@pytest.mark.parametrize("change", ["version", "processor", "flags", "device"])
@pytest.mark.both_versions
def test_another_compiler_or_machine_compiles_afresh(folder, monkeypatch, change):
    def compiles(device):
        array = jax.ShapeDtypeStruct(
            (), "float32", sharding=jax.sharding.make_single_device_sharding(device)
        )
        with recorded_compiles() as found:
            program_cache.compile_or_load(
                lambda: jax.jit(lambda x: x + 1).lower(array), [device], "+"
            )
        return len(found)

    first, second, *_ = jax.devices()
    assert (compiles(first), compiles(first)) == (1, 0)
    if change == "version":
        monkeypatch.setattr("jaxlib.version.__version__", "99")
    elif change == "processor":
        monkeypatch.setattr(program_cache, "_processor", lambda: ["flags: sse2"])
    elif change == "flags":
        monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert compiles(second if change == "device" else first) == 1


@pytest.mark.both_versions
def test_damaged_files_are_replaced(tiny_model, folder):
    _, expected = run(tiny_model)
    cut, flipped, swapped = sorted(folder.glob("*.program"))
    content = bytearray(flipped.read_bytes())
    swapped.write_bytes(content)
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    cut.write_bytes(b"")
    assert run(tiny_model) == (PROGRAMS, expected)
    assert run(tiny_model) == (0, expected)


def test_a_folder_that_cannot_be_used_costs_only_time(tiny_model, folder, monkeypatch, caplog):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "mkstemp", read_only)
        count, expected = run(tiny_model)
    assert (count, caplog.text.count("Read-only file system")) == (PROGRAMS, 1)

    assert run(tiny_model) == (PROGRAMS, expected)
    folder.chmod(0o777)
    assert run(tiny_model) == (PROGRAMS, expected)
    assert "other users can write to" in caplog.text


@pytest.mark.parametrize("value", ["", "/dev/null/cache"])
def test_without_a_folder_programs_are_compiled(monkeypatch, tmp_path, value):
    monkeypatch.setenv(disk_cache.VARIABLE, value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert program_cache.compile_or_load(jax.jit(lambda: 7).lower, jax.devices()[:1])() == 7
    assert list(tmp_path.iterdir()) == []


def test_the_least_recently_used_programs_go_first(folder, monkeypatch):
    def use(value):
        with recorded_compiles() as found:
            program_cache.compile_or_load(jax.jit(lambda: value).lower, jax.devices()[:1])
        return len(found)

    assert (use(1), use(2)) == (1, 1)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    size = sum(path.stat().st_size for path in folder.iterdir())
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 1.25 * size)
    assert [use(1), use(3), use(1), use(2)] == [0, 1, 0, 1]


def test_a_folder_is_pruned_by_the_first_write_and_then_by_each_hundredth(folder, monkeypatch):
    def write(name, size):
        disk_cache.write(folder / f"{name}{disk_cache.PROGRAM}", bytes(size))

    def is_pruned_by(size):
        write("old", 0)
        os.truncate(old := folder / f"old{disk_cache.PROGRAM}", disk_cache.MOST_BYTES)
        os.utime(old, (0, 0))
        write("new", size)
        return not old.exists()

    monkeypatch.setattr(disk_cache, "MOST_BYTES", 100_000)
    disk_cache.private_folder()
    (earlier := folder / f"earlier{disk_cache.PROGRAM}").write_bytes(bytes(100_001))
    write("new", 1)
    assert not earlier.exists()
    assert [is_pruned_by(400) for _ in range(4)] == [False, False, True, False]
