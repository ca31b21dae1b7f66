"""The arguments and the report of `jax-engine bench`."""

import argparse
import asyncio
import dataclasses
import json
import resource
import sys
from typing import Any

import jax_engine
from jax_engine import InvalidInputError
from jax_engine.serving.bench import measure
from jax_engine.serving.bench.measure import Row
from jax_engine.serving.bench.workloads import GREEDY, TEXT_COUNTS, WORKLOADS, Workload, uniform
from jax_engine.serving.cli import exits, flags
from jax_engine.serving.core.options import read_keys

_GIB = 2**30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workload",
        action="append",
        choices=[*WORKLOADS, *TEXT_COUNTS],
        help="May be repeated; by default all that generate, or embed for a pooling model",
    )
    parser.add_argument("--runs", type=_count, default=3, help="Runs of each workload (3)")
    parser.add_argument("--json", action="store_true", help="Print JSON in place of a table")
    group = parser.add_argument_group("latency (any of these reports percentiles for one shape)")
    group.add_argument("--input-len", type=_count, metavar="INT", help="Prompt tokens (128)")
    group.add_argument("--output-len", type=_count, metavar="INT", help="Output tokens (128)")
    group.add_argument("--batch-size", type=_count, metavar="INT", help="Requests at once (1)")
    group = parser.add_argument_group("a running server")
    group.add_argument("--server", metavar="URL", help="http, https, grpc or grpcs://HOST:PORT")
    group.add_argument("--api-key", metavar="STR", help="By default from the environment")
    group.add_argument("--ca-file", metavar="FILE", help="The PEM certificates to trust")
    group.add_argument("--max-concurrency", type=_count, metavar="INT", help="By default no limit")


def run(arguments: argparse.Namespace) -> None:
    custom = None  # One shape, whose latency is wanted.
    if arguments.input_len or arguments.output_len or arguments.batch_size:
        if arguments.workload:
            raise InvalidInputError(
                "--workload excludes --input-len, --output-len and --batch-size"
            )
        shape = arguments.batch_size or 1, arguments.input_len or 128, arguments.output_len or 128
        custom = uniform(*shape, GREEDY)
    if arguments.server is not None:
        rows = asyncio.run(_measure_server(arguments, custom))
        served = {"model": arguments.model, "server": arguments.server, "results": rows}
        print(json.dumps(served, indent=2) if arguments.json else "\n".join(_table(rows)))
        return
    if arguments.api_key or arguments.ca_file or arguments.max_concurrency:
        raise InvalidInputError("--api-key, --ca-file and --max-concurrency need --server")
    with jax_engine.LLM(arguments.model, **flags.engine_options(arguments)) as llm:
        results = _measure(llm, arguments, custom)
        report = {
            "model": arguments.model,
            **dataclasses.asdict(llm.info),
            "weight_bytes": llm.memory_plan.weight_bytes,
            "kv_pool_bytes": llm.memory_plan.kv_pool_bytes,
            "peak_host_bytes": _peak_host_bytes(),
            "results": results,
        }
    print(json.dumps(report, indent=2) if arguments.json else _format(report))


def _measure(
    llm: "jax_engine.LLM", arguments: argparse.Namespace, custom: Workload | None
) -> list[Row]:
    pools = "generate" not in llm.supported_tasks
    offered = TEXT_COUNTS if pools else WORKLOADS
    if (pools and custom) or not set(arguments.workload or ()) <= offered.keys():
        raise InvalidInputError(f"this model's workloads are: {', '.join(offered)}")
    llm.warmup()
    if pools:
        return measure.pooling_throughput(llm, arguments.workload or ["embed"], arguments.runs)
    measure.throughput(llm, {"warm-up": uniform(2, 1, 1, GREEDY)}, runs=1)
    if custom is not None:
        return measure.latency(llm, custom, arguments.runs)
    chosen = {name: WORKLOADS[name] for name in arguments.workload or WORKLOADS}
    return measure.throughput(llm, chosen, arguments.runs)


async def _measure_server(arguments: argparse.Namespace, custom: Workload | None) -> list[Row]:
    with exits.needing_serve_extra():
        from jax_engine.serving.bench import remote
    if given := flags.engine_options(arguments):
        raise InvalidInputError(f"{min(given)} is for the server to set, so --server excludes it")
    if not set(arguments.workload or ()) <= WORKLOADS.keys():
        raise InvalidInputError(f"a server's workloads are: {', '.join(WORKLOADS)}")
    chosen = {name: WORKLOADS[name] for name in arguments.workload or WORKLOADS}
    if custom is not None:
        chosen = {"custom": custom}
    keys = read_keys(arguments.api_key and [arguments.api_key])
    key = keys[0] if keys else None
    async with remote.connect(arguments.server, arguments.model, key, arguments.ca_file) as server:
        return await remote.measure(server, chosen, arguments.runs, arguments.max_concurrency)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _peak_host_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _table(results: list[Row]) -> list[str]:
    def cell(value: object) -> str:
        return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    columns = [name for name in results[0] if name != "runs"]
    rows = [[name.replace("_per_", "/").replace("_", " ") for name in columns]]
    rows += [[cell(result[name]) for name in columns] for result in results]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    ]


def _format(report: dict[str, Any]) -> str:
    heading = "{model} in {dtype} on {num_devices} x {device}; attention: {attention_kernel}"
    memory = (
        f"weights {report['weight_bytes'] / _GIB:.2f} GiB and KV pool "
        f"{report['kv_pool_bytes'] / _GIB:.2f} GiB on each device; "
        f"peak host memory {report['peak_host_bytes'] / _GIB:.2f} GiB"
    )
    return "\n".join([heading.format(**report), "", *_table(report["results"]), "", memory])
