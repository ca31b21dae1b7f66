"""How a pooling model's outputs are made. docs/pooling.md describes each field."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_engine.errors import InvalidInputError
from jax_engine.utils import checks
from jax_engine.utils.checks import Check, integer, one_of, optional

POOLING_TYPES = ("LAST", "CLS", "MEAN", "MAX", "MEAN_SQRT_LEN", "WEIGHTED_MEAN")
_OF_TOKENS = ("ALL", "STEP")
_CHECKS: dict[str, Check[Any]] = {
    "use_activation": checks.flag,
    "dimensions": integer(1),
    "step_tag_id": integer(0),
    "returned_token_ids": checks.list_of(integer(0)),
    "truncate_prompt_tokens": checks.token_limit,
    "pooling_type": one_of(*POOLING_TYPES, *_OF_TOKENS),
    "seq_pooling_type": one_of(*POOLING_TYPES),
    "tok_pooling_type": one_of(*_OF_TOKENS),
    "logit_mean": checks.number(-1e30, 1e30),
    "logit_sigma": checks.number(0, math.inf, open_below=True),
}


@dataclass(kw_only=True)
class _Outputs:
    use_activation: bool | None = None
    dimensions: int | None = None
    step_tag_id: int | None = None
    returned_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            setattr(self, name, optional(_CHECKS[name])(name, value))


@dataclass(kw_only=True)
class PoolingParams(_Outputs):
    """For one request. A field left at None takes the engine's `PoolerConfig`, or the model's."""

    truncate_prompt_tokens: int | None = None


@dataclass(kw_only=True)
class PoolerConfig(_Outputs):
    """For an engine. A field left at None is as the checkpoint has it."""

    pooling_type: str | None = None
    seq_pooling_type: str | None = None
    tok_pooling_type: str | None = None
    logit_mean: float | None = None
    logit_sigma: float | None = None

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
