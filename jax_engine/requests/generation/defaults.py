"""What a model's generation_config.json contributes."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_engine.console import notice
from jax_engine.errors import InvalidInputError
from jax_engine.sampling_params import SamplingParams
from jax_engine.utils import checks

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
# The other keys by which transformers chooses tokens, each with the value that turns it off.
_UNAPPLIED = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "constraints", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "force_words_ids", "max_time")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "top_h")),
    "do_sample": True,
    "max_length": 20,
    "penalty_alpha": 0,
    "token_healing": False,
    "watermarking_config": None,
}


def settings_in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Older models have them in config.json, which may also spell out transformers' defaults."""
    spelt_out = {"do_sample": False, "top_k": 50}
    keys = (*_FIELDS, *_UNAPPLIED, "stop_strings", "suppress_tokens")
    return {key: config[key] for key in keys if config.get(key) not in (None, spelt_out.get(key))}


@dataclass(frozen=True, kw_only=True)
class GenerationDefaults:
    """The default sampling parameters and the end-of-text ids of a model."""

    fields: Mapping[str, Any]  # For a call that passes no SamplingParams.
    max_tokens_cap: int | None  # For every call.
    eos_ids: frozenset[int]
    unapplied: tuple[str, ...] = ()  # Keys that would change what transformers generates.

    @classmethod
    def merge(
        cls,
        config: Mapping[str, Any],
        override: Mapping[str, Any],
        eos_values: list[Any],
        *,
        is_models_own: bool,
        vocab_size: int,
        max_positions: int,
        has_tokenizer: bool,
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
        fields = {ours: merged[key] for key, ours in _FIELDS.items() if merged.get(key) is not None}
        unapplied = _unapplied(merged, max_positions)
        if stop := merged.get("stop_strings"):
            if has_tokenizer:
                fields["stop"] = stop
            else:
                unapplied.append("stop_strings")
        if isinstance(suppressed := merged.get("suppress_tokens"), list):
            known = (each for each in suppressed if type(each) is int and 0 <= each < vocab_size)
            fields["logit_bias"] = dict.fromkeys(known, -math.inf) or None
        defaults = cls(
            fields=fields,
            unapplied=tuple(unapplied),
            max_tokens_cap=checks.optional(checks.integer(1))("max_new_tokens", cap),
            eos_ids=frozenset(eos_ids),
        )
        # A fault in the model's own file should not stop those who pass their own parameters.
        if override or not is_models_own:
            defaults.sampling_params()
        return defaults

    def sampling_params(self) -> SamplingParams:
        if self.unapplied:
            notice(
                f"these settings of the generation config are not applied: "
                f"{', '.join(self.unapplied)}"
            )
        try:
            return SamplingParams(**self.fields)
        except InvalidInputError as error:
            raise InvalidInputError(f"in the generation config, {error}") from None


def _unapplied(config: Mapping[str, Any], max_positions: int) -> list[str]:
    keys = [key for key, off in _UNAPPLIED.items() if config.get(key) not in (None, [], off)]
    length = config.get("max_length")
    is_moot = {
        "do_sample": config.get("temperature") == 0,
        "max_length": config.get("max_new_tokens")
        or (isinstance(length, int) and length >= max_positions),
    }
    return [f"{key}={reprlib.repr(config[key])}" for key in sorted(keys) if not is_moot.get(key)]
