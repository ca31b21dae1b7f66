"""`jax-engine doctor`, on made-up /sys, /proc and /dev trees."""

import os
import sys

import jax
import pytest

from jax_engine import diagnosis, doctor
from jax_engine.device import self_check
from jax_engine.machine import Machine
from jax_engine.pallas_kernels.cpu import library
from jax_engine.serving.cli import main

pytestmark = pytest.mark.main_only


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(files, *installed):
        for name, content in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(content) if "/fd/" in name else path.write_text(content)
        monkeypatch.setattr(diagnosis, "_versions", lambda: dict.fromkeys(installed, "1"))

    jax.devices()  # JAX has settled on the CPU, whatever a test then does to JAX_PLATFORMS.
    monkeypatch.setattr(diagnosis, "Machine", lambda: Machine(tmp_path))
    return make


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
        (card("0x006f"), ["libtpu"], "JAX_PLATFORMS leaves it out", "unset"),
        ({"dev/nvidiactl": ""}, [], "CUDA plugin is missing", "[cuda] extra"),
    ],
)
def test_an_accelerator_that_jax_does_not_use(machine, files, installed, problem, cure):
    machine(files, *installed)
    [fault] = doctor().faults
    assert problem in fault.problem
    assert cure in fault.cure


def test_googles_network_card_is_no_tpu(machine):
    machine(card("0x0042"))
    assert doctor().faults == []


def test_a_held_tpu_is_named_without_starting_jax(machine, monkeypatch, capsys):
    opened = {4242: "/dev/vfio/0", 7: "/dev/vfio/vfio", os.getpid(): "/dev/vfio/1"}
    files = {f"proc/{number}/fd/5": target for number, target in opened.items()}
    machine(card("0x0063") | files | {"proc/4242/comm": "python3\n"}, "libtpu")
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
    monkeypatch.setitem(sys.modules, "jax_engine.device.blueprint", None)
    [fault] = doctor().faults
    assert "does not suit this JAX: import of jax_engine.device.blueprint" in fault.problem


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
    monkeypatch.setattr(self_check, "find_faults", lambda _: {"attention_backend": "it is off"})
    report = doctor()
    assert report.faults[0].problem.endswith("attention kernel failed its check: it is off")
    assert report.kernels["attention"].startswith("xla")


@pytest.mark.usefixtures("machine")
def test_a_model_that_does_not_fit_is_a_fault(tiny_model):
    [fault] = doctor(tiny_model, kv_cache_memory_bytes=2**50).faults
    assert "do not fit" in fault.problem
