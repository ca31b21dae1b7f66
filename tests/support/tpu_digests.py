"""Which of the TPU kernels' lowered modules the TPU compiler has accepted.

Where there is no libtpu, a module that has not changed since then still counts as compiled.
"""

import base64
import collections
import functools
import hashlib
import json
import os
import re
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tpu_tests" / "compiled_kernels.json"
PROPERTY = "tpu_kernel"
_CALL = re.compile(r'@tpu_custom_call\(.*?backend_config = "(.*?)", .*?kernel_name = "(\w+)"')


def find(lowered_text):
    """The name and the digest of each kernel in a program. Source locations do not count."""
    from jaxlib.mlir import ir
    from jaxlib.mosaic.python import tpu

    for config, kernel in _CALL.findall(lowered_text):
        settings = json.loads(config.replace(r"\22", '"').replace(r"\0A", ""))
        settings["custom_call_config"].pop("debug_locations", None)  # They name files and lines.
        with ir.Context() as context:
            tpu.register_dialect(context)
            context.allow_unregistered_dialects = True
            module = ir.Module.parse(base64.b64decode(settings["custom_call_config"].pop("body")))
            text = module.operation.get_asm(enable_debug_info=False)
        yield kernel, hashlib.sha256(repr((settings, text)).encode()).hexdigest()[:12]


def assert_the_manual_is_true(kernel, digest):
    version = metadata.version("jax")
    claim = f"| `{kernel}` | Compiled, with JAX {version} |"
    assert digest in _accepted().get(kernel, ()) or claim not in _manual(), (
        f"the TPU compiler has not seen this form of {kernel}: undo the change, record it with "
        "libtpu (docs/development.md), or have docs/hardware.md say that it is only lowered"
    )


def pytest_terminal_summary(terminalreporter):
    seen, compiled = collections.defaultdict(set), collections.defaultdict(set)
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for kernel, digest, is_compiled in (v for k, v in report.user_properties if k == PROPERTY):
            seen[kernel].add(digest)
            compiled[kernel].update([digest] * is_compiled)
    for kernel, digests in sorted(seen.items()):
        now = compiled[kernel]
        before = digests.intersection(_accepted().get(kernel, ())) - now
        terminalreporter.write_line(
            f"TPU kernel {kernel}: {len(now)} forms compiled now, {len(before)} unchanged since "
            f"they were compiled, {len(digests - now - before)} only lowered"
        )
    if os.environ.get("RECORD_TPU_KERNELS") and compiled:
        kernels = {name: sorted(digests) for name, digests in sorted(compiled.items())}
        RECORD.write_text(json.dumps(kernels, indent=1) + "\n")


@functools.cache
def _accepted():
    return json.loads(RECORD.read_text())


@functools.cache
def _manual():
    return (ROOT / "docs" / "hardware.md").read_text()
