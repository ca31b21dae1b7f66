"""`jax-engine convert`."""

import argparse
import contextlib
import signal
from collections.abc import Iterator

import jax_engine
from jax_engine.serving.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", help="A new or empty folder for the checkpoint")


def run(arguments: argparse.Namespace) -> None:
    options = flags.engine_options(arguments)
    with _unwinding_on(signal.SIGTERM, signal.SIGHUP):
        print(jax_engine.convert(arguments.model, arguments.output, **options))


@contextlib.contextmanager
def _unwinding_on(*numbers: signal.Signals) -> Iterator[None]:
    """By default these end the process at once, which would leave the unfinished folder."""
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]

    def stop(number: int, _frame: object) -> None:
        for each in fatal:  # A second one must not cut the removal short.
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    for number in fatal:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
