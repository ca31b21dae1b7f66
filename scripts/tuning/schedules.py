"""Compiles for a described TPU, and reads each kernel's schedule from the compiler's dump.

A bundle is what the core issues in one cycle. Stalls are not in the schedule, so a count of bundles
ranks kernels, and is no timing. Import this before JAX: libtpu reads its settings once.
"""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_DUMP = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, _DUMP, ignore_errors=True)
os.environ.update(
    LIBTPU_INIT_ARGS=f"--xla_jf_dump_to={_DUMP} --xla_jf_dump_llo_text=true "
    "--xla_jf_dump_llo_pass_label_regex=final|post-delay",
    # Or libtpu would ask a cloud metadata server.
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)

_BUNDLE = re.compile(r"\s*(0x[0-9a-f]+|\d+)\s+\w*:[\s>]*\{(.*)")
_BRANCH = re.compile(r"sbr\.rel.*?target = \$region(\d+)")
_DELAY_SLOTS = 4
_ALLOCATION = re.compile(r"space=vmem, size = (\w+), offset = (\w+)")


class Bundle(NamedTuple):
    address: int
    text: str


class Loop(NamedTuple):
    """One turn of the loop that waits for a block and multiplies it, with every branch taken."""

    bundles: int
    arithmetic: int  # From its first load of the matrix unit to its last result.
    spills: int  # Vector registers stored and loaded again.
    matrix_use: float  # The share of the matrix units' slots that push weights or multiply.
    vmem_bytes: int  # Of the whole kernel.


def compile_for(chip: str, function: Callable[..., Any], arguments: Any) -> None:
    """`arguments` is a tree of shapes and dtypes."""
    import jax
    from jax.experimental import topologies

    device = topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices[0]
    mesh = jax.sharding.Mesh([device], "model")
    sharding = jax.NamedSharding(mesh, jax.P())
    placed = jax.tree.map(
        lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding), arguments
    )
    for old in _DUMP.iterdir():
        old.unlink()
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jax.jit(function).lower(*placed).compile()


def read_loops(kernel: str) -> list[Loop]:
    """Of the last compile, in the order of the code. A loop inside one of them counts once."""

    def dump(stage: str) -> str:
        paths = _DUMP.glob(f"*-{kernel}*-[0-9][0-9]-{stage}.txt")
        return max(paths, key=lambda path: path.stat().st_size).read_text()

    matches = filter(None, map(_BUNDLE.match, dump("final_bundles").splitlines()))
    bundles = [Bundle(int(m[1], 0), m[2]) for m in matches]
    _, names, capacities, _, *rows = dump("final_hlo-static-per-bundle-utilization").splitlines()
    places = _ALLOCATION.findall(dump("post-delay-converter"))
    vmem_bytes = max((int(size, 0) + int(offset, 0) for size, offset in places), default=0)

    def describe(loop: list[Bundle]) -> Loop:
        working = [each for each in loop if re.search(r"vmatpush|vmatmul|vpop\S*\.mr", each.text)]
        own = [list(map(int, row.split())) for row in rows[loop[0].address : loop[-1].address + 1]]
        used = dict(zip(names.split(", "), map(sum, zip(*own, strict=True)), strict=True))
        matrix_slots = sum(count for name, count in used.items() if name[:3] in ("MAT", "MXU"))
        return Loop(
            bundles=_length(loop),
            arithmetic=_length(working),
            spills=used["VSTORE:SPILL"] + used["VLOAD:FILL"],
            matrix_use=matrix_slots / int(capacities.split()[0]) / _length(loop),
            vmem_bytes=vmem_bytes,
        )

    loops = [each for each in _loops(bundles) if _has(each, "vmatmul") and _has(each, "dma.done")]
    innermost = [
        loop
        for loop in loops
        if not any(loop[0] < other[0] and other[-1] < loop[-1] for other in loops)
    ]
    return list(map(describe, innermost))


def _loops(bundles: list[Bundle]) -> list[list[Bundle]]:
    """A loop is a branch back to a region that has already started."""
    starts, loops = {}, []
    for index, bundle in enumerate(bundles):
        starts |= dict.fromkeys(re.findall(r"Start region (\d+)", bundle.text), index)
        if (branch := _BRANCH.search(bundle.text)) and branch[1] in starts:
            loops.append(bundles[starts[branch[1]] : index + 1 + _DELAY_SLOTS])
    return loops


def _has(bundles: list[Bundle], operation: str) -> bool:
    return any(operation in each.text for each in bundles)


def _length(bundles: list[Bundle]) -> int:
    return bundles[-1].address - bundles[0].address + 1
