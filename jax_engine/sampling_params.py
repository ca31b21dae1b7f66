"""The parameters of generation. docs/sampling.md describes each field."""

# ruff: noqa: RUF009 (`checked` returns a dataclasses.field.)

import math
from dataclasses import InitVar, dataclass
from typing import Any

from jax_engine.errors import InvalidInputError
from jax_engine.utils import checks
from jax_engine.utils.checks import checked, integer, list_of, number, optional

_MAX_SAMPLES = 16_384
_MIN_TEMPERATURE = 0.01
_MIN_TOP_P = 1e-30  # It keeps only the likeliest token, and a float32 holds it.
_MAX_BIAS = 100.0
_LONGEST_TAG = 128
_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


def _stop_strings(name: str, value: Any) -> list[str]:
    return list_of(checks.nonempty_text)(name, [value] if isinstance(value, str) else value)


def _distinct_ids(name: str, value: Any) -> list[int]:
    return list(dict.fromkeys(checks.token_ids(name, value)))


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    given, biases = checks.mapping(name, value), {}
    is_plain = set(map(type, given)) <= {int} and set(map(type, given.values())) <= {float}
    if is_plain and all(map(_MAX_BIAS.__ge__, map(abs, given.values()))):  # The fast path.
        return given
    for key, sent in given.items():
        # JSON has only string keys.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        # An integer may be too large for a float.
        bias = max(-_MAX_BIAS, min(sent, _MAX_BIAS)) if type(sent) is int else sent
        amount = number(-math.inf, math.inf)(f"{name}[{key!r}]", bias)
        biases[integer()(f"a key of {name}", token)] = max(-_MAX_BIAS, min(amount, _MAX_BIAS))
    return biases


def _tag(name: str, value: Any) -> str:
    if not checks.text(name, value).strip() or len(value) > _LONGEST_TAG:
        checks.refuse(name, f"a tag of at most {_LONGEST_TAG} characters", value)
    return value


def _schema(name: str, value: Any) -> str | dict[str, Any]:
    return checks.text(name, value) if isinstance(value, str) else checks.mapping(name, value)


@dataclass
class StructuredOutputsParams:
    """Constrains the output by a JSON schema, a regex, choices, a grammar or a structural tag."""

    json: str | dict[str, Any] | None = checked(None, _schema)
    regex: str | None = checked(None, checks.text)
    choice: list[str] | None = checked(None, list_of(checks.text))
    grammar: str | None = checked(None, checks.nonempty_text)
    json_object: bool | None = checked(None, checks.flag)
    disable_any_whitespace: bool = checked(False, checks.flag)
    whitespace_pattern: str | None = checked(None, checks.text)
    # Free-text reasoning between these tags may come first. If the prompt has already opened the
    # reasoning, give only thinking_end.
    thinking_start: str | None = checked(None, checks.nonempty_text)
    thinking_end: str | None = checked(None, checks.nonempty_text)
    structural_tag: str | None = checked(None, checks.nonempty_text)  # JSON, as XGrammar has it.

    def __post_init__(self) -> None:
        checks.check_fields(self)
        if sum(getattr(self, name) not in (None, False) for name in _KINDS) != 1:
            raise InvalidInputError(f"structured_outputs needs exactly one of {', '.join(_KINDS)}")
        if self.thinking_start is not None and self.thinking_end is None:
            raise InvalidInputError("thinking_start needs thinking_end")
        if self.choice == []:
            raise InvalidInputError("choice must not be empty")
        whitespace_options = self.disable_any_whitespace + (self.whitespace_pattern is not None)
        if whitespace_options > (self.json is not None or bool(self.json_object)):
            raise InvalidInputError(
                "disable_any_whitespace and whitespace_pattern apply to JSON, and one at a time"
            )


def _structure(name: str, value: Any) -> StructuredOutputsParams:
    if not isinstance(value, StructuredOutputsParams):
        checks.refuse(name, "a StructuredOutputsParams", value)
    return StructuredOutputsParams(**vars(value))


@dataclass(kw_only=True)
class SamplingParams:
    """How a request samples and when it stops. The names and defaults are vLLM's."""

    n: int = checked(1, integer(1))
    temperature: float = checked(1.0, number(0, 2))
    top_p: float = checked(1.0, number(0, 1))
    top_k: int = checked(0, integer(-1))
    min_p: float = checked(0.0, number(0, 1))
    presence_penalty: float = checked(0.0, number(-2, 2))
    frequency_penalty: float = checked(0.0, number(-2, 2))
    # Within these bounds a penalized logit stays finite in float32.
    repetition_penalty: float = checked(1.0, number(1e-20, 1e20))
    seed: int | None = checked(None, integer())
    max_tokens: int | None = checked(16, optional(integer(1)))
    min_tokens: int = checked(0, integer(0))
    stop: str | list[str] | None = checked(None, _stop_strings)
    stop_token_ids: list[int] | None = checked(None, checks.token_ids)
    ignore_eos: bool = checked(False, checks.flag)
    include_stop_str_in_output: bool = checked(False, checks.flag)
    logprobs: int | None = checked(None, integer(-1))
    prompt_logprobs: int | None = checked(None, integer(-1))
    logit_bias: dict[int, float] | None = checked(None, _logit_bias)
    allowed_token_ids: list[int] | None = checked(None, _distinct_ids)
    bad_words: list[str] | None = checked(None, list_of(checks.nonempty_text))
    structured_outputs: StructuredOutputsParams | None = checked(None, _structure)
    detokenize: bool = checked(True, checks.flag)
    skip_special_tokens: bool = checked(True, checks.flag)
    spaces_between_special_tokens: bool = checked(True, checks.flag)
    # After this many tokens between the two tags, the second is forced.
    thinking_token_budget: int | None = checked(None, integer(0))
    thinking_start: str = checked("<think>", _tag)
    thinking_end: str = checked("</think>", _tag)
    # Programs written for vLLM pass these along, even when they are empty.
    logits_processors: InitVar[None] = None
    extra_args: InitVar[None] = None

    def __post_init__(self, logits_processors: object, extra_args: object) -> None:
        if logits_processors or extra_args:
            name = "logits_processors" if logits_processors else "extra_args"
            raise InvalidInputError(f"{name} is not supported")
        checks.check_fields(self)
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
