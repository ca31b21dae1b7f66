"""Request bodies. Each field is applied, or cannot affect the result, or is refused by name."""

import dataclasses
import json
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from jax_engine import PoolingParams, SamplingParams
from jax_engine.serving.core import limits
from jax_engine.serving.core.chat import ChatRequest
from jax_engine.serving.core.failures import invalid
from jax_engine.serving.core.service import RequestHandle

# Fields that do not affect generation.
_IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
)
# Accepted only at vLLM's default; any other value is an error.
_NEUTRAL: dict[str, Any] = {
    "background": False,
    "best_of": 1,
    "echo": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "suffix": "",
    "use_beam_search": False,
}
# vLLM's older names for the fields of structured_outputs.
_GUIDED = {f"guided_{name}": name for name in ("json", "regex", "choice", "grammar")}
SAMPLING = {field.name for field in dataclasses.fields(SamplingParams)} - {"detokenize"}
# The JSON parser holds the GIL except while it calls Python code, which these make it do.
_PYTHON_HOOKS: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
    "object_hook": lambda fields: fields,
}
_Texts = Annotated[list[str], pydantic.Field(fail_fast=True)]


class Body(pydantic.BaseModel):
    """The fields of every request. Those in `passed_on` are left to the engine to check."""

    model_config = pydantic.ConfigDict(extra="allow")
    passed_on: ClassVar[set[str]] = set()
    ignored: ClassVar[set[str]] = set()  # Further fields that do not affect generation.

    model: str | None = None
    cache_salt: str | None = None
    priority: int = 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # A null max_tokens asks for the rest of the context.
        return {key: each for key, each in given.items() if each is not None or key == "max_tokens"}

    def other_fields(self) -> dict[str, Any]:
        others = self.model_extra or {}
        for name, value in others.items():
            is_neutral = name in _NEUTRAL and value == _NEUTRAL[name]
            if not (is_neutral or name in self.passed_on or name in {*_IGNORED, *self.ignored}):
                only = f"; only {_NEUTRAL[name]!r} is" if name in _NEUTRAL else ""
                raise invalid(f"{name[:100]!r} is not supported{only}", name[:100])
        return {name: _whole(value) for name, value in others.items() if name in self.passed_on}


class StreamOptions(pydantic.BaseModel):
    """Whether a stream reports usage."""

    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class SamplingBody(Body):
    """The fields of every request that generates."""

    stream: bool = False
    structured_outputs: dict[str, Any] | None = None

    def sampling(self) -> dict[str, Any]:
        fields = self.other_fields()
        if fields.get("stop") == "":
            del fields["stop"]
        given = [{_GUIDED[name]: fields.pop(name)} for name in _GUIDED if name in fields]
        given += [self.output_format(), self.structured_outputs or {}]
        given = [{key: v for key, v in each.items() if v is not None} for each in given if each]
        if len(given) > 1:
            raise invalid("give one of response_format, structured_outputs and the guided fields")
        return {**fields, "structured_outputs": given[0] if given else None}

    def output_format(self) -> dict[str, Any]:
        """The protocol's own way to ask for structured_outputs."""
        raise NotImplementedError


class GenerationBody(SamplingBody):
    """The fields that completions and chat completions share."""

    passed_on = {*SAMPLING, *_GUIDED}

    stream_options: StreamOptions = StreamOptions()
    response_format: dict[str, Any] | None = None
    truncate_prompt_tokens: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def output_format(self) -> dict[str, Any]:
        return read_format("response_format", self.response_format)


class CompletionBody(GenerationBody):
    """A request to /v1/completions."""

    prompt: Any
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatBody(GenerationBody, ChatRequest):
    """A request to /v1/chat/completions."""

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False
    include_reasoning: bool = True

    def sampling(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs to be true", "top_logprobs")
        fields = {**super().sampling(), "logprobs": self.top_logprobs if self.logprobs else None}
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        return fields


class TokenizeBody(Body, ChatRequest):
    """A request to /tokenize."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    """A request to /detokenize."""

    tokens: list[int] = pydantic.Field(fail_fast=True)


class PoolingBody(Body):
    """The fields that all pooling requests share."""

    passed_on = {field.name for field in dataclasses.fields(PoolingParams)}

    def pooling_params(self) -> PoolingParams:
        return PoolingParams(**self.other_fields())


class ClassifyBody(PoolingBody):
    """A request to /classify."""

    input: Any


class EmbeddingBody(ClassifyBody):
    """A request to /v1/embeddings."""

    encoding_format: Literal["float", "base64"] = "float"


class EncodeBody(EmbeddingBody):
    """A request to /pooling."""

    task: str | None = None


class ScoreBody(PoolingBody):
    """A request to /score."""

    queries: str | _Texts = pydantic.Field(
        validation_alias=pydantic.AliasChoices("text_1", "queries", "data_1")
    )
    documents: str | _Texts = pydantic.Field(
        validation_alias=pydantic.AliasChoices("text_2", "documents", "items", "data_2")
    )
    encoding_format: Literal["float"] = "float"


class Document(pydantic.BaseModel):
    """A document to rerank, in Cohere's form."""

    text: str


class RerankBody(PoolingBody):
    """A request to /rerank."""

    query: str
    documents: list[str | Document] = pydantic.Field(fail_fast=True)
    top_n: pydantic.NonNegativeInt = 0
    return_documents: bool = True


def parse(kind: type[Body], data: bytes) -> Body:
    # Every value but the first follows one of these. Those inside strings count too.
    limits.check_values(sum(map(data.count, (b",", b"[", b"{"))))
    try:
        fields = json.loads(data, **_PYTHON_HOOKS)
    except (ValueError, RecursionError) as error:
        raise invalid(f"the body is not JSON: {getattr(error, 'msg', error)}") from None
    if isinstance(fields, dict):
        limits.check_entries(fields)
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = [str(part) for part in first["loc"]]
        cause = f"{'.'.join(place) or 'the body'}: {first['msg']}"
        raise invalid(cause, next(iter(place), None)) from None


def read_format(name: str, given: dict[str, Any] | None) -> dict[str, Any]:
    """The fields of structured_outputs. Only chat completions nest a schema in `json_schema`."""
    if given is None:
        return {}
    match given.get("json_schema", given), given.get("type"):
        case _, "text":
            return {}
        case _, "json_object":
            return {"json_object": True}
        case {"schema": dict(schema), "strict": False}, "json_schema":
            return {"json": {"x-guidance": {"lenient": True}, **schema}}
        case {"schema": dict(schema)}, "json_schema":
            return {"json": schema}
        case _, "structural_tag":
            return {"structural_tag": json.dumps(given)}
    kinds = "text, json_object, structural_tag, or json_schema with a schema"
    raise invalid(f"{name} must be of type {kinds}", name)


def prompts_of(handle: RequestHandle, name: str, given: Any) -> list[Any]:
    """A text, token ids, or a list of either."""
    is_one = not isinstance(given, list) or (given and isinstance(given[0], int))
    items = [given] if is_one else given
    handle.claim(len(items))
    if not all(isinstance(item, str | list) for item in items):
        raise invalid(f"{name} must be a string, a list of token ids, or a list of these", name)
    return [item if isinstance(item, str) else {"prompt_token_ids": item} for item in items]


def _whole(value: Any) -> Any:
    """JSON has one type of number, so 4.0 is an integer too."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
