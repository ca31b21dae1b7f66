"""`jax-engine plan`, `jax-engine doctor` and `jax-engine convert`."""

import argparse
import contextlib
import dataclasses
import json
import signal
from collections.abc import Iterator

import jax_engine
from jax_engine.serving.cli import flags

DOES_NOT_FIT = FOUND_FAULTS = 1  # Exit statuses.


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        default="local",
        help="A TPU slice (v6e-4), NVIDIA cards (h100, l4-2), or local, the default",
    )
    parser.add_argument("--compile", action="store_true", help="Prove it with the real compiler")
    parser.add_argument("--json", action="store_true", help="Print JSON")


def plan(arguments: argparse.Namespace) -> int:
    options = flags.engine_options(arguments)
    report = jax_engine.plan(
        arguments.model, arguments.target, compile=arguments.compile, **options
    )
    print(json.dumps(dataclasses.asdict(report), indent=2) if arguments.json else report)
    return 0 if report.fits else DOES_NOT_FIT


def add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    flags.make_optional(parser, "model")


def doctor(arguments: argparse.Namespace) -> int:
    report = jax_engine.doctor(arguments.model, **flags.engine_options(arguments))
    print(report)
    return FOUND_FAULTS if report.faults else 0


def add_convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", help="A new or empty folder for the checkpoint")


def convert(arguments: argparse.Namespace) -> None:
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
