"""Times the loading of generated checkpoints of about 0.6 and 6 GB, and reports peak memory."""

import statistics
import tempfile
from pathlib import Path

import jax_engine
from tests.support.big_checkpoints import measure_load, write_checkpoint


def report(label: str, folder: Path, size: int, **options: str) -> None:
    runs = [measure_load(folder, **options) for _ in range(3)]
    seconds = statistics.median(run["seconds"] for run in runs)
    weights, peak = runs[0]["weight_bytes"], max(run["peak_bytes"] for run in runs)
    sizes = f"{weights / 2**30:.2f} | {(peak - weights) / 2**30:.2f}"
    print(f"| {label} | {size / 1e9:.2f} | {seconds:.2f} | {sizes} |", flush=True)


print("| Files | GB | Seconds | Placed GiB | Peak GiB beyond that |\n|---|---|---|---|---|")
for kind in ("safetensors", "pt"):
    for layers in (12, 120):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary, "model")
            folder.mkdir()
            size = write_checkpoint(folder, layers=layers, kind=kind)
            report(kind, folder, size)
            if kind == "safetensors":
                report("safetensors to int4", folder, size, quantization="int4")
                output = Path(temporary, "converted")
                report("Orbax", jax_engine.convert(folder, output, skip_tokenizer_init=True), size)
