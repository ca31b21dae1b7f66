"""From `speculative_config`'s method and a config.json to a drafter's spec."""

from collections.abc import Mapping
from typing import Any

from jax_engine.errors import InvalidInputError, ModelError
from jax_engine.models_flax.drafters.draft_model import DraftModelSpec
from jax_engine.models_flax.drafters.eagle3 import is_eagle3, read_eagle3
from jax_engine.models_flax.drafters.mtp import read_mtp
from jax_engine.models_flax.registry import by_model_type, read_spec
from jax_engine.models_flax.spec import DrafterSpec, ModelSpec


def read_drafter(method: str, target: ModelSpec, values: Mapping[str, Any]) -> DrafterSpec:
    if method == "mtp":
        return read_mtp(target)
    spec: DrafterSpec
    if method == "eagle3" or is_eagle3(values):
        spec = read_eagle3(values, target)
    else:
        spec = DraftModelSpec(**vars(read_spec(by_model_type(dict(values)))))
    if spec.vocab_size != target.vocab_size:
        raise ModelError(
            f"the drafter has a vocabulary of {spec.vocab_size} tokens, and the model one of "
            f"{target.vocab_size}: they must be the same"
        )
    if spec.pooler is not None or spec.batch_fields:
        raise InvalidInputError(
            "speculative_config's model must generate, and have no recurrent layers or LongRoPE"
        )
    return spec
