"""From a request's bytes to its checked body."""

import json
from typing import Any, TypeVar

import pydantic

from jax_engine.serving.core import limits
from jax_engine.serving.core.failures import invalid

Body = TypeVar("Body", bound=pydantic.BaseModel)


def parse(kind: type[Body], data: bytes) -> Body:
    # Every value but the first follows one of these. Those inside strings count too.
    limits.check_values(sum(map(data.count, (b",", b"[", b"{"))))
    try:
        # The parser holds the GIL, except while it calls one of these.
        fields = json.loads(data, parse_int=_integer, parse_float=_float, object_hook=_same)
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


def _integer(text: str) -> int:
    return int(text)


def _float(text: str) -> float:
    return float(text)


def _same(fields: dict[str, Any]) -> dict[str, Any]:
    return fields
