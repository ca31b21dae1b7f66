"""`jax-engine convert`."""

import argparse

import jax_engine
from jax_engine.serving import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", help="A new or empty folder for the checkpoint")


def run(arguments: argparse.Namespace) -> None:
    print(jax_engine.convert(arguments.model, arguments.output, **flags.engine_options(arguments)))
