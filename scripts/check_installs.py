"""Installs the last commit in each way that users do, beside Colab's JAX and without torch.

Usage: check_installs.py PYTHON, where PYTHON is 3.12 or later.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COLAB_JAX = "0.11.2"
GENERATE = f"""
import importlib.util, sys, jax, jaxlib, jax_engine
assert jax.__version__ == jaxlib.__version__ == "{COLAB_JAX}", "JAX was replaced"
assert importlib.util.find_spec("torch") is None, "torch was installed"
assert jax_engine.__file__.startswith(sys.prefix), "it is not the installed copy"
with jax_engine.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    params = jax_engine.SamplingParams(temperature=0, max_tokens=4)
    text = llm.generate("The capital of France is", params, use_tqdm=False)[0].outputs[0].text
    kernels = llm.info.attention_kernel, llm.info.matmul_kernel
assert "Paris" in text and all(each.startswith("cpu (") for each in kernels), (text, kernels)
print(f"Python {{sys.version.split()[0]}}, JAX {{jax.__version__}}, {{kernels[0]}}: {{text!r}}")
"""

with tempfile.TemporaryDirectory() as folder:
    work = Path(folder).resolve()
    python = work / "env/bin/python"

    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=work, check=True)

    def pip(*words: str | Path) -> None:
        run(python, "-m", "pip", "--quiet", "--quiet", *words)

    run(sys.argv[1], "-m", "venv", "env")
    pip("install", f"jax=={COLAB_JAX}", f"jaxlib=={COLAB_JAX}")
    run("git", "clone", "--quiet", ROOT, "source")
    run(sys.executable, "-m", "build", "--quiet", "--sdist", "--outdir", "dist", "source")
    pip("wheel", "--no-deps", "--wheel-dir", "dist", *work.glob("dist/*"))  # For that Python.
    for source in (f"git+{(work / 'source').as_uri()}", *sorted(work.glob("dist/*"))):
        pip("install", source)
        print(f"From {Path(source).name}: ", end="", flush=True)
        run(python, "-c", GENERATE)
        run(work / "env/bin/jax-engine", "--version")
        pip("uninstall", "--yes", "jax-engine")
