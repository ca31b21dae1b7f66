"""Structured output, through llguidance."""

import functools
import json
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import llguidance
from llguidance import LLMatcher

from jax_engine.errors import InvalidInputError, first_line
from jax_engine.sampling_params import StructuredOutputsParams

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Room for any usual layout, but not for a model that has lost its way to pad without end.
_JSON_WHITESPACE = r"[ \t]?|(\r?\n){1,2}[ \t]{0,32}"


class GrammarCompiler:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = sorted(eos_ids)
        self._latest: tuple[str, LLMatcher] | None = None  # A batch usually shares one grammar.

    def compile(self, params: StructuredOutputsParams) -> LLMatcher:
        """A matcher at the grammar's start. Copy it before use."""
        try:
            grammar = _grammar(params)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInputError(
                f"structured_outputs is invalid: {first_line(error)}"
            ) from error
        if params.thinking_end is not None:
            grammar = self._after_thought(grammar, params.thinking_start, params.thinking_end)
        latest = self._latest
        if latest is None or latest[0] != grammar:
            limits = llguidance.LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._guidance_tokenizer, grammar, log_level=0, limits=limits)
            if matcher.is_error():
                raise InvalidInputError(f"structured_outputs is invalid: {describe_error(matcher)}")
            latest = self._latest = grammar, matcher
        return latest[1]

    def _after_thought(self, grammar: str, start: str | None, end: str) -> str:
        is_lark = not grammar.lstrip().startswith("{")
        answer, *others = (
            [{"lark_grammar": grammar}] if is_lark else json.loads(grammar)["grammars"]
        )
        opening, closing = self._marker(start) if start else "", self._marker(end)
        rules = (
            f"start: ({opening} thought /\\n{{1,2}}/?){'?' if start else ''} @answer",
            # A lazy rule ends at the first match. A special token is no text, and needs no help.
            f"thought{'' if closing.startswith('<') else '[lazy]'}: TEXT {closing}",
            "TEXT: /(.|\\n)*/",
        )
        whole = [{"lark_grammar": "\n".join(rules)}, {**answer, "name": "answer"}, *others]
        return json.dumps({"grammars": whole})

    def _marker(self, text: str) -> str:
        token = self._tokenizer.get_added_vocab().get(text)
        is_special = token is not None and self._guidance_tokenizer.is_special_token(token)
        return f"<[{token}]>" if is_special else json.dumps(text, ensure_ascii=False)

    @functools.cached_property
    def _guidance_tokenizer(self) -> llguidance.LLTokenizer:
        from llguidance import hf  # Imports transformers.

        if not self._eos_ids:
            raise InvalidInputError("structured_outputs needs a model with an end-of-text token")
        size = max(self._vocab_size, len(self._tokenizer))
        tokenizer: Any = self._tokenizer
        try:
            return hf.from_tokenizer(tokenizer, size, self._eos_ids)
        except ValueError as error:
            raise InvalidInputError(
                f"structured_outputs does not support this tokenizer: {first_line(error)}"
            ) from error


def describe_error(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().split())[:300]


def _grammar(params: StructuredOutputsParams) -> str:
    if params.regex is not None:
        return llguidance.grammar_from("regex", params.regex)
    if params.choice is not None:
        choices = (json.dumps(choice, ensure_ascii=False) for choice in params.choice)
        return llguidance.grammar_from("lark", "start: " + " | ".join(choices))
    if params.grammar is not None:
        return llguidance.grammar_from("grammar", params.grammar)
    schema = {"type": "object"} if params.json is None else params.json
    layout: Any = {"whitespace_flexible": False}
    if not params.disable_any_whitespace:
        pattern = params.whitespace_pattern
        layout = {"whitespace_pattern": _JSON_WHITESPACE if pattern is None else pattern}
    text = schema if isinstance(schema, str) else json.dumps(schema)
    return LLMatcher.grammar_from_json_schema(text, defaults=layout)
