"""What a model's generation_config.json contributes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_engine import checks
from jax_engine.errors import InvalidInputError
from jax_engine.sampling_params import SamplingParams

# Its keys, and ours.
_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True, kw_only=True)
class GenerationDefaults:
    fields: Mapping[str, Any]  # For a call that passes no SamplingParams.
    max_tokens_cap: int | None  # For every call.
    eos_ids: frozenset[int]

    @classmethod
    def merge(
        cls,
        config: Mapping[str, Any],
        override: Mapping[str, Any],
        eos_values: list[Any],
        *,
        is_models_own: bool,
    ) -> "GenerationDefaults":
        """A model's own `max_new_tokens` is only a default; one that the user chose is a cap."""
        if unknown := override.keys() - {*_FIELDS, "eos_token_id"}:
            raise InvalidInputError(
                f"override_generation_config does not support {unknown.pop()!r}"
            )
        merged = {**config, **override}
        cap = (override if is_models_own else merged).get("max_new_tokens")
        eos_ids: set[int] = set()
        for value in (*eos_values, merged.get("eos_token_id")):
            ids = value if isinstance(value, list) else [] if value is None else [value]
            eos_ids.update(checks.token_ids("eos_token_id", ids))
        defaults = cls(
            fields={
                ours: merged[key] for key, ours in _FIELDS.items() if merged.get(key) is not None
            },
            max_tokens_cap=checks.optional(checks.integer(1))("max_new_tokens", cap),
            eos_ids=frozenset(eos_ids),
        )
        # A fault in the model's own file should not stop those who pass their own parameters.
        if override or not is_models_own:
            defaults.sampling_params()
        return defaults

    def sampling_params(self) -> SamplingParams:
        try:
            return SamplingParams(**self.fields)
        except InvalidInputError as error:
            raise InvalidInputError(f"in the generation config, {error}") from None
