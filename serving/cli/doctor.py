"""`jax-engine doctor`."""

import argparse

import jax_engine
from jax_engine.serving.cli import flags

FOUND_FAULTS = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.make_optional(parser, "model")


def run(arguments: argparse.Namespace) -> int:
    report = jax_engine.doctor(arguments.model, **flags.engine_options(arguments))
    print(report)
    return FOUND_FAULTS if report.faults else 0
