"""How a pooling model's outputs are made. docs/pooling.md describes each field."""

# ruff: noqa: RUF009 (`checked` returns a dataclasses.field.)

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_engine.errors import InvalidInputError
from jax_engine.utils import checks
from jax_engine.utils.checks import checked, integer, one_of

POOLING_TYPES = ("LAST", "CLS", "MEAN", "MAX", "MEAN_SQRT_LEN", "WEIGHTED_MEAN")
_OF_TOKENS = ("ALL", "STEP")


@dataclass(kw_only=True)
class _OutputOptions:
    """The fields that an engine sets and a request may override."""

    use_activation: bool | None = checked(None, checks.flag)
    dimensions: int | None = checked(None, integer(1))
    step_tag_id: int | None = checked(None, integer(0))
    returned_token_ids: list[int] | None = checked(None, checks.list_of(integer(0)))

    def __post_init__(self) -> None:
        checks.check_fields(self)


@dataclass(kw_only=True)
class PoolingParams(_OutputOptions):
    """A request's pooling options. None takes the `PoolerConfig`'s value, or the model's."""

    truncate_prompt_tokens: int | None = checked(None, checks.token_limit)
    prompt_name: str | None = checked(None, checks.nonempty_text)


@dataclass(kw_only=True)
class PoolerConfig(_OutputOptions):
    """An engine's pooling options. None takes the checkpoint's value."""

    pooling_type: str | None = checked(None, one_of(*POOLING_TYPES, *_OF_TOKENS))
    seq_pooling_type: str | None = checked(None, one_of(*POOLING_TYPES))
    tok_pooling_type: str | None = checked(None, one_of(*_OF_TOKENS))
    logit_mean: float | None = checked(None, checks.number(-1e30, 1e30))
    logit_sigma: float | None = checked(None, checks.number(0, math.inf, open_below=True))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pooling_type is not None:
            name = "tok_pooling_type" if self.pooling_type in _OF_TOKENS else "seq_pooling_type"
            if getattr(self, name) not in (None, self.pooling_type):
                raise InvalidInputError(f"pooling_type and {name} disagree")
            setattr(self, name, self.pooling_type)


def check_pooler_config(name: str, value: Any) -> PoolerConfig:
    if isinstance(value, PoolerConfig):
        return dataclasses.replace(value)
    if not isinstance(value, Mapping):
        checks.refuse(name, "a PoolerConfig or a dictionary", value)
    known = [field.name for field in dataclasses.fields(PoolerConfig)]
    if unknown := [key for key in value if key not in known]:
        raise InvalidInputError(
            f"{name} has no field {unknown[0]!r}; these are: {', '.join(known)}"
        )
    return PoolerConfig(**value)
