"""How a request samples and when it stops. docs/sampling.md describes each field."""

import math
from dataclasses import InitVar, dataclass
from typing import Any

from jax_engine.errors import InvalidInputError
from jax_engine.utils import checks
from jax_engine.utils.checks import Check, integer, list_of, number, optional

_MAX_SAMPLES = 16_384
_MIN_TEMPERATURE = 0.01
_MIN_TOP_P = 1e-30  # It keeps only the likeliest token, and a float32 holds it.
_MAX_BIAS = 100.0


@dataclass
class StructuredOutputsParams:
    """Holds the output to one of `json`, `regex`, `choice`, `grammar` and `json_object`."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    # A thought in free text comes first. It may be left out, unless the prompt has opened it,
    # which is said by giving only its end.
    thinking_start: str | None = None
    thinking_end: str | None = None

    def __post_init__(self) -> None:
        _apply(_STRUCTURE_CHECKS, self)
        kinds = (self.json, self.regex, self.choice, self.grammar, self.json_object or None)
        if sum(kind is not None for kind in kinds) != 1:
            raise InvalidInputError(
                "structured_outputs needs exactly one of json, regex, choice, grammar, json_object"
            )
        if self.thinking_start is not None and self.thinking_end is None:
            raise InvalidInputError("thinking_start needs thinking_end")
        if self.choice == []:
            raise InvalidInputError("choice must not be empty")
        whitespace_options = self.disable_any_whitespace + (self.whitespace_pattern is not None)
        if whitespace_options > (self.json is not None or bool(self.json_object)):
            raise InvalidInputError(
                "disable_any_whitespace and whitespace_pattern apply to JSON, and one at a time"
            )


@dataclass(kw_only=True)
class SamplingParams:
    """The names and defaults are vLLM's."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    # Programs written for vLLM pass these along, even when they are empty.
    logits_processors: InitVar[None] = None
    extra_args: InitVar[None] = None

    def __post_init__(self, logits_processors: object, extra_args: object) -> None:
        if logits_processors or extra_args:
            name = "logits_processors" if logits_processors else "extra_args"
            raise InvalidInputError(f"{name} is not supported")
        _apply(_SAMPLING_CHECKS, self)
        if self.n > _MAX_SAMPLES:
            checks.refuse("n", f"at most {_MAX_SAMPLES}", self.n)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            checks.refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if self.stop and not self.detokenize:
            raise InvalidInputError("stop needs detokenize=True")
        if self.allowed_token_ids == []:
            raise InvalidInputError("allowed_token_ids must not be empty")
        if self.seed == -1:
            self.seed = None
        if self.temperature > 0:
            self.temperature = max(self.temperature, _MIN_TEMPERATURE)
            self.top_p = max(self.top_p, _MIN_TOP_P)
        else:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0


def _apply(table: dict[str, Check[Any]], params: object) -> None:
    for name, check in table.items():
        setattr(params, name, check(name, getattr(params, name)))


def _stop_strings(name: str, value: Any) -> list[str]:
    return list_of(checks.nonempty_text)(name, [value] if isinstance(value, str) else value)


def _distinct_ids(name: str, value: Any) -> list[int]:
    return list(dict.fromkeys(checks.token_ids(name, value)))


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    given, biases = checks.mapping(name, value), {}
    is_plain = set(map(type, given)) <= {int} and set(map(type, given.values())) <= {float}
    if is_plain and all(map(_MAX_BIAS.__ge__, map(abs, given.values()))):  # Spares naming each.
        return given
    for key, sent in given.items():
        # JSON has only string keys.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        # An integer may be too large for a float.
        bias = max(-_MAX_BIAS, min(sent, _MAX_BIAS)) if type(sent) is int else sent
        amount = number(-math.inf, math.inf)(f"{name}[{key!r}]", bias)
        biases[integer()(f"a key of {name}", token)] = max(-_MAX_BIAS, min(amount, _MAX_BIAS))
    return biases


def _schema(name: str, value: Any) -> str | dict[str, Any]:
    return checks.text(name, value) if isinstance(value, str) else checks.mapping(name, value)


def _structure(name: str, value: Any) -> StructuredOutputsParams:
    if not isinstance(value, StructuredOutputsParams):
        checks.refuse(name, "a StructuredOutputsParams", value)
    return StructuredOutputsParams(**vars(value))


_STRUCTURE_CHECKS: dict[str, Check[Any]] = {
    "json": optional(_schema),
    "regex": optional(checks.text),
    "choice": optional(list_of(checks.text)),
    "grammar": optional(checks.nonempty_text),
    "json_object": optional(checks.flag),
    "disable_any_whitespace": checks.flag,
    "whitespace_pattern": optional(checks.text),
    "thinking_start": optional(checks.nonempty_text),
    "thinking_end": optional(checks.nonempty_text),
}
_SAMPLING_CHECKS: dict[str, Check[Any]] = {
    "n": integer(1),
    "temperature": number(0, 2),
    "top_p": number(0, 1),
    "top_k": integer(-1),
    "min_p": number(0, 1),
    "presence_penalty": number(-2, 2),
    "frequency_penalty": number(-2, 2),
    # Within these bounds a penalized logit stays finite in float32.
    "repetition_penalty": number(1e-20, 1e20),
    "seed": optional(integer()),
    "max_tokens": optional(integer(1)),
    "min_tokens": integer(0),
    "stop": optional(_stop_strings),
    "stop_token_ids": optional(checks.token_ids),
    "ignore_eos": checks.flag,
    "include_stop_str_in_output": checks.flag,
    "logprobs": optional(integer(-1)),
    "prompt_logprobs": optional(integer(-1)),
    "logit_bias": optional(_logit_bias),
    "allowed_token_ids": optional(_distinct_ids),
    "bad_words": optional(list_of(checks.nonempty_text)),
    "structured_outputs": optional(_structure),
    "detokenize": checks.flag,
    "skip_special_tokens": checks.flag,
    "spaces_between_special_tokens": checks.flag,
}
