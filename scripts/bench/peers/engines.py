"""The engines of the comparison, each behind the same two methods."""

import contextlib
import json
import os
import select
import signal
import subprocess
from pathlib import Path
from typing import IO, Any

from jax_engine.loaders.containers.weight_files import open_tensors
from jax_engine.loaders.hub.model_files import ModelFiles
from jax_engine.serving.bench.workloads import BenchRequest

CORES = sorted(os.sched_getaffinity(0))
# Every peer works from local files and stays on loopback.
ENVIRONMENT = {
    **os.environ,
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "86400",  # It counts the time that it is suspended.
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
}


def local_folder(model: str) -> Path:
    files = ModelFiles(model, show_progress=True)
    open_tensors(files, "safetensors", "cpu")  # Downloads them.
    return files.folder.resolve()


def gguf_of(envs: Path, model: Path, kind: str, log: IO[str]) -> Path:
    """Made by llama.cpp's own converter and quantizer, with their defaults."""
    env = envs / "llama.cpp"
    gguf = env / f"{model.name}-{kind}.gguf"
    if not gguf.exists():
        partial = gguf.with_suffix(".partial")
        converter = env / "src/vendor/llama.cpp/convert_hf_to_gguf.py"
        command = [envs / "transformers/bin/python", converter, model, "--outtype", "bf16"]
        command += ["--outfile", partial]
        if kind != "BF16":
            whole = gguf_of(envs, model, "BF16", log)
            command = [env / "build/bin/llama-quantize", whole, partial, kind]
        subprocess.run(command, stdout=log, stderr=log, env=ENVIRONMENT, check=True)
        partial.rename(gguf)
    return gguf


class Worker:
    """An engine in a process of its own, which is stopped while the others are timed."""

    def __init__(self, name: str, env: Path, model: Path, setting: str, log: IO[str]) -> None:
        self.facts: dict[str, Any] = {}
        self._log_name = log.name
        self._process = subprocess.Popen(
            [env / "bin/python", Path(__file__).with_name("worker.py"), name, model, setting],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**ENVIRONMENT, "PATH": f"{env / 'bin'}:{os.environ['PATH']}"},
            start_new_session=True,
        )

    def time(self, jobs: list[BenchRequest], limit: float) -> float:
        """Seconds for the jobs. Past `limit` it raises TimeoutError, and the engine is spent."""
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        os.killpg(process.pid, signal.SIGCONT)
        print(json.dumps(jobs), file=process.stdin, flush=True)
        if not select.select([process.stdout], [], [], limit)[0]:
            self.close()
            raise TimeoutError
        if not (line := process.stdout.readline()):
            raise SystemExit(f"an engine stopped; see {self._log_name}")
        os.killpg(process.pid, signal.SIGSTOP)
        self.facts = json.loads(line)
        if self.facts.pop("tokens") != sum(job.params["max_tokens"] for job in jobs):
            raise SystemExit("an engine made the wrong number of tokens")
        return self.facts.pop("seconds")

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class LlamaCpp:
    """llama.cpp's own batched benchmark, which draws its own prompts and does no sampling."""

    def __init__(self, envs: Path, model: Path, setting: str, log: IO[str]) -> None:
        kind, _, flash_attention = setting.partition(", ")
        env, gguf = envs / "llama.cpp", gguf_of(envs, model, kind, log)
        self.facts = {"version": next((env / "src").glob("*.tar.gz")).name.removesuffix(".tar.gz")}
        self._log = log
        self._command = [
            env / "build/bin/llama-batched-bench",
            "--model",
            gguf,
            "--output-format",
            "jsonl",
        ]
        self._command += [
            "--threads",
            len(CORES),
            "--flash-attn",
            "on" if flash_attention else "off",
        ]

    def time(self, jobs: list[BenchRequest], limit: float) -> float:
        tokens_in, tokens_out = len(jobs[0].prompt), jobs[0].params["max_tokens"]
        # The first token comes from the prompt's pass, and each decode step makes one more.
        steps = tokens_out - 1
        shape = ["-npp", tokens_in, "-ntg", max(steps, 1), "-npl", len(jobs)]
        command = [*self._command, *shape, "--ctx-size", len(jobs) * (tokens_in + tokens_out)]
        try:
            output = subprocess.check_output(
                list(map(str, command)), stderr=self._log, text=True, timeout=limit
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        result = json.loads(output[output.index("{") : output.rindex("}") + 1])
        return result["t_pp"] + (result["t_tg"] if steps else 0)

    def close(self) -> None:
        pass
