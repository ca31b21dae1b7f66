"""Command-line flags, derived from the dataclasses that define the options."""

import argparse
import dataclasses
import json
import re
import typing
from collections.abc import Sequence
from typing import Any

from jax_engine import EngineOptions, SamplingParams
from jax_engine.serving.core.options import ServerOptions

_ENGINE, _SAMPLING, _SERVER = "engine.", "sampling.", "server."
_SAMPLING_FLAGS = {
    "max_tokens": "The most tokens to generate; 512 by default",
    "min_tokens": "Do not stop before this many",
    "temperature": "0 is greedy",
    "top_k": "Keep this many likeliest tokens",
    "top_p": "Keep the likeliest tokens, up to this total probability",
    "min_p": "Drop tokens below this share of the likeliest one's probability",
    "repetition_penalty": "Above 1, discourages the tokens of the prompt and the output",
    "frequency_penalty": "Subtracted for each time a token is in the output",
    "presence_penalty": "Subtracted if a token is in the output",
    "stop": "Stop at this text; may be repeated",
    "ignore_eos": "Go on past the end-of-text token",
}
_FLAG = re.compile(r"--[a-z][\w-]*(?==|\Z)")


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    _add_flags(parser, "engine options", EngineOptions, _ENGINE)


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    _add_flags(parser, "server options", ServerOptions, _SERVER)


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    title = "sampling (defaults come from the model's generation_config.json)"
    _add_flags(parser, title, SamplingParams, _SAMPLING, _SAMPLING_FLAGS)


def make_optional(parser: argparse.ArgumentParser, name: str) -> None:
    """With nargs="?", argparse would not find a positional argument that follows a flag."""
    next(action for action in parser._actions if action.dest == name).required = False


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Takes underscores for hyphens. Other flags go to the engine, to accept or refuse by name."""
    end = words.index("--") if "--" in words else len(words)
    spelled = list(words)
    for index, word in enumerate(words[:end]):
        if match := _FLAG.match(word):
            flag = match[0].replace("_", "-")
            spelled[index] = flag + word[match.end() :]
            name = flag[2:].replace("-", "_")
            try:
                parser.add_argument(
                    flag,
                    dest=_ENGINE + name.removeprefix("no_"),
                    nargs="?",
                    const=not name.startswith("no_"),
                    type=_json_or_text,
                    default=argparse.SUPPRESS,
                    help=argparse.SUPPRESS,
                )
            except argparse.ArgumentError:
                continue  # The parser has it already.
    return parser.parse_args(spelled)


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return _given(arguments, _ENGINE)


def sampling_fields(arguments: argparse.Namespace) -> dict[str, Any]:
    return _given(arguments, _SAMPLING)


def server_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return _given(arguments, _SERVER)


def _given(arguments: argparse.Namespace, prefix: str) -> dict[str, Any]:
    items = vars(arguments).items()
    return {name.removeprefix(prefix): value for name, value in items if name.startswith(prefix)}


def _add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    definition: Any,
    prefix: str,
    helps: dict[str, str] | None = None,
) -> None:
    """Without `helps`, every field gets a flag, with the help in its metadata."""
    helps = helps or {each.name: each.metadata["help"] for each in dataclasses.fields(definition)}
    group = parser.add_argument_group(title)
    hints = typing.get_type_hints(definition)
    for name, help_text in helps.items():
        kinds = [
            typing.get_origin(kind) or kind
            for kind in typing.get_args(hints[name]) or [hints[name]]
        ]
        settings: dict[str, Any] = {"type": kinds[0], "metavar": kinds[0].__name__.upper()}
        if kinds[0] is bool:
            settings = {"action": argparse.BooleanOptionalAction}
        elif kinds[0] is dict:
            settings = {"type": _json_or_text, "metavar": "JSON"}
        elif kinds[0] is list:
            item = int if list[int] in typing.get_args(hints[name]) else str
            settings = {
                "action": "extend",
                "nargs": "+",
                "type": item,
                "metavar": item.__name__.upper(),
            }
        elif list in kinds:
            settings["action"] = "append"
        flag = "--" + name.replace("_", "-")
        group.add_argument(
            flag, dest=prefix + name, default=argparse.SUPPRESS, help=help_text, **settings
        )


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
