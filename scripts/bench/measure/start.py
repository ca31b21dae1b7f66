"""Times a whole process that loads a model and makes one token, beside transformers.

scripts/compare makes the peer's environment. Our first start has an empty cache of programs.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.bench.peers.engines import ENVIRONMENT, local_folder

OURS = """
import sys, time
from jax_engine import LLM, SamplingParams
LLM(sys.argv[1]).generate("The capital of France is", SamplingParams(max_tokens=1), use_tqdm=False)
print(time.time())
"""
THEIRS = """
import sys, time
from transformers import AutoModelForCausalLM, AutoTokenizer
inputs = AutoTokenizer.from_pretrained(sys.argv[1])("The capital of France is", return_tensors="pt")
AutoModelForCausalLM.from_pretrained(sys.argv[1]).generate(**inputs, max_new_tokens=1)
print(time.time())
"""


def seconds(python: str | os.PathLike[str], code: str) -> float:
    environment, start = {**ENVIRONMENT, "JAX_ENGINE_CACHE_DIR": cache}, time.time()
    done = subprocess.run(
        [python, "-c", code, model], env=environment, capture_output=True, check=True
    )
    return float(done.stdout) - start


model = local_folder(*sys.argv[1:] or ["HuggingFaceTB/SmolLM2-360M-Instruct"])
peer = Path(__file__).parents[3] / ".venvs/transformers/bin/python"
with tempfile.TemporaryDirectory() as cache:
    first, *later = [(seconds(sys.executable, OURS), seconds(peer, THEIRS)) for _ in range(6)]
ours, theirs = map(statistics.median, zip(*later, strict=True))
print(f"first start {first[0]:.2f} s; later {ours:.2f} s; transformers {theirs:.2f} s")
print(f"ratio {theirs / ours:.2f}")
