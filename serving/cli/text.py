"""`jax-engine generate` and `jax-engine chat`."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax_engine
from jax_engine import InvalidInputError, JaxEngineError, RequestOutput, SamplingParams
from jax_engine.serving.cli import exits, flags
from jax_engine.serving.cli.files import command as files

_DEFAULT_MAX_TOKENS = 512


def add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="The text to continue, or - to read it from standard input")
    flags.make_optional(parser, "prompt")
    parser.add_argument("--chat", action="store_true", help="Send the prompt as a user's message")
    parser.add_argument(
        "--input",
        metavar="FILE",
        help="In place of the prompt: JSONL or text, with one on each line",
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="For the results of --input, as JSONL; a second run resumes",
    )
    flags.add_sampling_flags(parser)


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="The system message")
    flags.add_sampling_flags(parser)


def generate(arguments: argparse.Namespace) -> int:
    if (arguments.prompt is None) == (arguments.input is None):
        raise InvalidInputError("give either a prompt or --input")
    if arguments.input is not None:
        return files.run(arguments, _sampling_fields(arguments))
    if arguments.output is not None:
        raise InvalidInputError("--output needs --input")
    prompt = _read_standard_input() if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        raise InvalidInputError("the prompt is empty")
    with _load(arguments) as (llm, params):
        request = [{"role": "user", "content": prompt}] if arguments.chat else prompt
        if not _print(llm.stream(request, params)) and not arguments.chat:
            print(
                "jax-engine: the model added no text; to ask it a question, add --chat",
                file=sys.stderr,
            )
    return 0


def chat(arguments: argparse.Namespace) -> None:
    history = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    with _load(arguments) as (llm, params):
        for line in _user_lines():
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = _print(llm.stream(asked, params))
                history = [*asked, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:
                continue  # Ends this answer, and not the conversation.
            except InvalidInputError as error:
                if not sys.stdin.isatty():
                    raise
                exits.report(error)


def _sampling_fields(arguments: argparse.Namespace) -> dict[str, Any]:
    fields = {"max_tokens": _DEFAULT_MAX_TOKENS, **flags.sampling_fields(arguments)}
    SamplingParams(**fields)  # A wrong flag is refused before the model loads.
    return fields


@contextlib.contextmanager
def _load(arguments: argparse.Namespace) -> Iterator[tuple["jax_engine.LLM", SamplingParams]]:
    fields = _sampling_fields(arguments)
    with jax_engine.LLM(arguments.model, **flags.engine_options(arguments)) as llm:
        yield llm, dataclasses.replace(llm.get_default_sampling_params(), **fields)


def _print(stream: Iterable[RequestOutput]) -> str:
    pieces = []
    try:
        for result in stream:
            [output] = result.outputs
            print(output.text, end="", flush=True)
            pieces.append(output.text)
            if output.error is not None:
                raise JaxEngineError(output.error)
    finally:
        print()
    return "".join(pieces)


def _read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"standard input is not UTF-8 (byte {error.start})") from None


def _user_lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if is_terminal else "").removeprefix("\ufeff").strip():
                yield line
