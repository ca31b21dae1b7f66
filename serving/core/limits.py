"""The limits on a request's lists. Each is checked before the list is looked at."""

from collections.abc import Mapping, Sized
from typing import Any

from jax_engine.serving.core.failures import too_large

MOST_VALUES = 2**21  # In a whole request.
_MOST_ENTRIES = {
    # The engine goes through these for each token.
    **dict.fromkeys(("stop", "stop_sequences", "stop_token_ids", "bad_words"), 1024),
    **dict.fromkeys(("tools", "allowed_tools"), 1024),
    "messages": 2**14,
    **dict.fromkeys(("allowed_token_ids", "logit_bias", "returned_token_ids"), 2**19),
}
_LEAST_TOKENS_TO_CONVERT = 2**18
_CHARACTERS_PER_TOKEN = 8


def check_entries(fields: Mapping[str, Any]) -> None:
    for name, most in _MOST_ENTRIES.items():
        value = fields.get(name)
        if isinstance(value, Sized) and not isinstance(value, str) and len(value) > most:
            raise too_large(f"{name} has {len(value)} entries, and the most is {most}")


def check_values(count: int) -> None:
    if count > MOST_VALUES:
        raise too_large(f"the request has more than {MOST_VALUES} values")


def check_conversion(given: str | list[int], max_model_len: int) -> None:
    """For /tokenize and /detokenize, which take more than a prompt can hold."""
    most, unit = max(max_model_len, _LEAST_TOKENS_TO_CONVERT), "tokens"
    if isinstance(given, str):
        most = _CHARACTERS_PER_TOKEN * max(max_model_len, _LEAST_TOKENS_TO_CONVERT // 2)
        unit = "characters"
    if len(given) > most:
        raise too_large(f"the request has {len(given)} {unit}, and the most is {most}")
