"""Times the engine on dummy weights, and prints JSON: each workload's step and its kernels.

Usage: python -m tpu_tests.speed.engine MODEL [engine flags]
"""

import argparse
import collections
import json
import random
import re
import statistics
import sys
import tempfile
from pathlib import Path

import jax

from jax_engine import LLM
from jax_engine.serving.bench.measure import time_requests
from jax_engine.serving.bench.workloads import GREEDY, BenchRequest, uniform
from jax_engine.serving.cli import flags
from tpu_tests.speed.workloads import RUNS, WORKLOADS

DECODES, PROFILED_DECODES = 32, 8  # A profile takes far longer to read than to record.
# These hold other operations, whose time would count twice.
_CONTROL_FLOW = ("while", "conditional", "cond", "call")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    flags.add_engine_flags(parser)
    arguments = flags.parse(parser, sys.argv[1:])
    longest = max(each.context for each in WORKLOADS.values()) + DECODES + 1
    options = {"max_model_len": longest, "max_num_seqs": 256, **flags.engine_options(arguments)}
    options |= {"load_format": "dummy", "skip_tokenizer_init": True}
    results = {}
    for quantization in (None, "int4"):
        with LLM(arguments.model, **{"quantization": quantization, **options}) as llm:
            own = (name for name, each in WORKLOADS.items() if each.quantization == quantization)
            results |= {name: measure(llm, WORKLOADS[name]) for name in own}
    print(json.dumps({"info": vars(llm.info), "results": results}, default=str))


def measure(llm, workload):
    rng, vocab = random.Random(0), llm.info.vocab_size
    params = GREEDY if workload.top_p is None else {"temperature": 1, "top_p": workload.top_p}
    draw = uniform(workload.requests, workload.context, 1, params)
    if workload.is_prompt:
        times = [time_requests(llm, draw(rng, vocab)) for _ in range(1 + RUNS)]
        kernels = profile(lambda: time_requests(llm, draw(rng, vocab)))
        return {"step_seconds": statistics.median(times[1:]), "kernels": kernels}

    # Once the prompts are in the prefix cache, the two calls differ only by the decodes.
    short = draw(rng, vocab)

    def with_decodes(count):
        return [BenchRequest(job.prompt, job.params | {"max_tokens": 1 + count}) for job in short]

    long = with_decodes(DECODES)
    times = [time_requests(llm, long) - time_requests(llm, short) for _ in range(2 + RUNS)]
    kernels = profile(lambda: time_requests(llm, with_decodes(PROFILED_DECODES)))
    kernels.subtract(profile(lambda: time_requests(llm, short)))
    return {
        "step_seconds": statistics.median(times[2:]) / DECODES,
        "kernels": {name: seconds / PROFILED_DECODES for name, seconds in (+kernels).items()},
    }


def profile(work):
    """Seconds by kernel, on the first device."""
    settings = jax.profiler.ProfileOptions()
    settings.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=settings):
            work()
        [file] = Path(folder).rglob("*.xplane.pb")
        trace = jax.profiler.ProfileData.from_file(str(file))
    seconds = collections.Counter()
    for event in kernel_events(trace):
        name = re.sub(r"[._]\d+$", "", event.name.partition(" = ")[0].lstrip("%"))
        if name not in _CONTROL_FLOW:
            seconds[name] += event.duration_ns / 1e9
    return seconds


def kernel_events(trace):
    if plane := next((each for each in trace.planes if re.search("[GT]PU:0$", each.name)), None):
        lines = (line for line in plane.lines if line.name.startswith(("Stream", "XLA Ops")))
        return [event for line in lines for event in line.events]
    events = (event for plane in trace.planes for line in plane.lines for event in line.events)
    return [event for event in events if "hlo_op" in dict(event.stats)]


if __name__ == "__main__":
    main()
