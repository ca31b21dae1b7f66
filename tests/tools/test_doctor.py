"""`jax-engine doctor`, on made-up /sys, /proc and /dev trees."""

import os
import re
import sys
from importlib import metadata

import jax
import pytest

from jax_engine import doctor
from jax_engine.console import notice
from jax_engine.engine import build
from jax_engine.pallas_kernels.cpu import library
from jax_engine.platforms import plugins
from jax_engine.platforms.machine import Machine
from jax_engine.runner import self_check
from jax_engine.serving.cli import main
from jax_engine.tools import doctor as diagnosis
from tests.support.helpers import small_llm

LIBTPU, CUDA_12 = ("libtpu", None), ("jax-cuda12-plugin", None)
NVIDIA = {"dev/nvidiactl": ""}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(files, *installed):
        for name, content in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(content) if "/fd/" in name else path.write_text(content)
        versions = {name: version or suitable(name) for name, version in installed}
        monkeypatch.setattr(plugins, "version_of", {"jax": jax.__version__, **versions}.get)

    jax.devices()  # JAX has settled on the CPU, whatever a test then does to JAX_PLATFORMS.
    for module in (diagnosis, build):
        monkeypatch.setattr(module, "Machine", lambda: Machine(tmp_path))
    monkeypatch.setattr(diagnosis, "_START_JAX", "pass")  # The real one would look for a TPU.
    return make


def suitable(plugin):
    """The first version that JAX's own requirements name."""
    [line, *_] = (each for each in metadata.requires("jax") if each.startswith(plugin))
    return re.search(r"=([0-9.]+)", line)[1].rstrip(".")


def card(device):
    return {
        f"sys/bus/pci/devices/{device}/{k}": f"{v}\n"
        for k, v in {"vendor": "0x1ae0", "device": device}.items()
    }


@pytest.mark.usefixtures("machine")
def test_a_sound_installation(capsys):
    assert main(["doctor"]) == 0
    out, kernel = capsys.readouterr().out, f"cpu ({library.instruction_sets()[0]}), because"
    assert all(each in out for each in (jax.__version__, "4 x cpu", kernel, "Faults\n  none"))


@pytest.mark.usefixtures("machine")
def test_it_says_why_a_model_gets_its_kernels(tiny_model, capsys):
    assert main(["doctor", "--block-size", "24", str(tiny_model), "--matmul-backend", "xla"]) == 0
    out = capsys.readouterr().out
    assert "xla, because block_size 24 is no multiple of 16" in out
    assert "xla, because matmul_backend says so" in out


@pytest.mark.parametrize(
    ("files", "installed", "problem", "cure"),
    [
        (card("0x0063"), [], "libtpu is missing", "[tpu] extra"),
        (card("0x006f"), [LIBTPU], "JAX_PLATFORMS leaves it out", "unset"),
        (NVIDIA, [], "CUDA plugin is missing", "[cuda] extra"),
        (NVIDIA, [CUDA_12], "JAX_PLATFORMS leaves it out", "unset"),
    ],
)
def test_an_accelerator_that_jax_does_not_use(machine, files, installed, problem, cure):
    machine(files, *installed)
    [fault] = doctor().faults
    assert problem in fault.problem
    assert cure in fault.cure


@pytest.mark.parametrize(
    ("files", "plugin", "extra"),
    [
        (card("0x0063"), ("libtpu", "0.0.21"), "tpu"),
        (NVIDIA, ("jax-cuda12-plugin", "0.7.2"), "cuda12"),
    ],
)
def test_a_plugin_that_pip_left_behind(machine, files, plugin, extra):
    machine(files, plugin)
    fault = doctor().faults[0]
    assert fault.problem.startswith("{} is {}, and JAX {} needs".format(*plugin, jax.__version__))
    assert f"[{extra}] extra" in fault.cure


def test_an_engine_on_the_cpu_beside_an_accelerator_says_why(
    machine, tiny_model, monkeypatch, caplog
):
    machine(NVIDIA, ("jax-cuda12-plugin", "0.7.2"))
    notice.cache_clear()
    small_llm(tiny_model).close()
    assert "CUDA" not in caplog.text  # JAX_PLATFORMS asks for the CPU.
    monkeypatch.delenv("JAX_PLATFORMS")
    small_llm(tiny_model).close()
    assert "jax-cuda12-plugin is 0.7.2, and JAX" in caplog.text
    assert "this machine has a CUDA device, and JAX is on the CPU" in caplog.text


def test_one_host_of_a_slice_gets_a_deadline_and_the_cause(machine, monkeypatch):
    machine(card("0x0063"), LIBTPU)
    monkeypatch.setenv("JAX_PLATFORMS", "tpu,cpu")
    monkeypatch.setattr(diagnosis, "_START_JAX", "import time; time.sleep(600)")
    monkeypatch.setattr(diagnosis, "_START_SECONDS", 0.2)
    monkeypatch.setattr(jax, "local_devices", lambda: pytest.fail("JAX was started"))
    [fault] = doctor().faults
    assert "did not start in 0.2 s. On a slice of several hosts" in fault.problem


def test_a_notebook_may_hold_its_own_tpu(machine, monkeypatch):
    machine(card("0x0063") | {f"proc/{os.getpid()}/fd/5": "/dev/vfio/0"}, LIBTPU)
    monkeypatch.setenv("JAX_PLATFORMS", "tpu,cpu")
    report = doctor()
    assert report.devices
    assert not any("holds the TPU" in fault.problem for fault in report.faults)


def test_googles_network_card_is_no_tpu(machine):
    machine(card("0x0042"))
    assert doctor().faults == []


def test_a_held_tpu_is_named_without_starting_jax(machine, monkeypatch, capsys):
    opened = {4242: "/dev/vfio/0", 7: "/dev/vfio/vfio"}
    files = {f"proc/{number}/fd/5": target for number, target in opened.items()}
    machine(card("0x0063") | files | {"proc/4242/comm": "python3\n"}, LIBTPU)
    monkeypatch.setenv("JAX_PLATFORMS", "tpu,cpu")
    monkeypatch.setattr(jax, "local_devices", lambda: pytest.fail("JAX was started"))
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert (out.count("holds the TPU"), "4242 (python3)" in out, "kill 4242" in out) == (
        1,
        True,
        True,
    )


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    ("cause", "cure"),
    [("The TPU is already in use by process 9", "lsof"), ("No plugin", "reinstall")],
)
def test_jax_does_not_start(monkeypatch, cause, cure):
    def fail():
        raise RuntimeError(cause)

    monkeypatch.setattr(jax, "local_devices", fail)
    [fault] = doctor().faults
    assert (fault.problem, cure in fault.cure) == (f"JAX cannot start: {cause}", True)


@pytest.mark.usefixtures("machine")
def test_a_package_that_does_not_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_engine.config.engine_config", None)
    [fault] = doctor().faults
    assert "does not suit this JAX: import of jax_engine.config.engine_config" in fault.problem


@pytest.mark.usefixtures("machine")
def test_the_cpu_library_was_not_built(monkeypatch):
    monkeypatch.setattr(library, "_load", tuple)
    monkeypatch.setattr(library, "library_path", lambda: None)
    monkeypatch.setenv("PATH", "")
    report = doctor()
    assert "install a C++20 compiler" in report.faults[0].cure
    assert report.kernels["matmul"].startswith("xla, because the CPU kernels were not built")


@pytest.mark.usefixtures("machine")
def test_a_kernel_that_fails_its_check(monkeypatch):
    monkeypatch.setattr(self_check, "find_faults", lambda *_: {"attention_backend": "it is off"})
    report = doctor()
    assert report.faults[0].problem.endswith("attention kernel failed its check: it is off")
    assert report.kernels["attention"].startswith("xla")


@pytest.mark.usefixtures("machine")
def test_a_model_that_does_not_fit_is_a_fault(tiny_model):
    [fault] = doctor(tiny_model, kv_cache_memory_bytes=2**50).faults
    assert "do not fit" in fault.problem
