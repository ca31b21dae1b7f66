"""`jax-engine plan`."""

import argparse
import dataclasses
import json

import jax_engine
from jax_engine.serving.cli import flags

DOES_NOT_FIT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        default="local",
        help="A TPU slice (v6e-4), NVIDIA cards (h100, l4-2), or local, the default",
    )
    parser.add_argument("--compile", action="store_true", help="Prove it with the real compiler")
    parser.add_argument("--json", action="store_true", help="Print JSON")


def run(arguments: argparse.Namespace) -> int:
    options = flags.engine_options(arguments)
    report = jax_engine.plan(
        arguments.model, arguments.target, compile=arguments.compile, **options
    )
    print(json.dumps(dataclasses.asdict(report), indent=2) if arguments.json else report)
    return 0 if report.fits else DOES_NOT_FIT
