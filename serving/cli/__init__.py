"""The `jax-engine` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax_engine
from jax_engine.serving.cli import bench, exits, flags, serve, text, tools

_COMMANDS = {
    "generate": (
        "Stream a completion, or run a file of prompts",
        text.add_generate_arguments,
        text.generate,
    ),
    "chat": ("Talk with a model", text.add_chat_arguments, text.chat),
    "serve": ("Serve a model over gRPC and HTTP", flags.add_server_flags, serve.run),
    "plan": (
        "Tell whether a model fits, and how fast it could be",
        tools.add_plan_arguments,
        tools.plan,
    ),
    "convert": ("Write a model as an Orbax checkpoint", tools.add_convert_arguments, tools.convert),
    "bench": ("Measure throughput or latency", bench.add_arguments, bench.run),
    "doctor": (
        "Show versions, devices and kernels, and the cure for each fault",
        tools.add_doctor_arguments,
        tools.doctor,
    ),
}


class _Parser(argparse.ArgumentParser):
    """An argument parser that reports an error in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jax-engine: error: {message} (see `{self.prog} --help`)\n")


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="jax-engine", description="LLM inference on JAX.")
    parser.add_argument("--version", action="version", version=jax_engine.__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (summary, add_arguments, run) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("model", help="A Hugging Face hub name or a folder")
        command.set_defaults(run=run)
        add_arguments(command)
        flags.add_engine_flags(command)
    chosen = commands.choices.get(words[0]) if words else None
    return parser.parse_args(words) if chosen is None else flags.parse(chosen, words[1:])


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        return arguments.run(arguments) or 0
    except jax_engine.JaxEngineError as error:
        return exits.report(error)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
