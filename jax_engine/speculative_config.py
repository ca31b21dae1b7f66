"""The settings of speculative decoding."""

from typing import Any

from jax_engine.errors import InvalidInputError
from jax_engine.utils import checks

_LONGEST = 64
_KEYS = ("method", "model", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")


def check_speculative_config(name: str, value: Any) -> dict[str, Any]:
    """Returns it with the defaults filled in. vLLM also takes the method as the `model`."""
    given = {key: each for key, each in checks.mapping(name, value).items() if each is not None}
    if unknown := [key for key in given if key not in _KEYS]:
        raise InvalidInputError(f"{name} has no setting {unknown[0]!r}")
    for key in {"method", "model"} & given.keys() or ["method"]:
        checks.one_of("ngram")(f"{name}'s {key}", given.get(key))

    def count(key: str, default: int | None, least: int = 1) -> int:
        number = checks.integer(least)(f"{name}'s {key}", given.get(key, default))
        if number > _LONGEST:
            checks.refuse(f"{name}'s {key}", f"at most {_LONGEST}", number)
        return number

    shortest = count("prompt_lookup_min", min(3, count("prompt_lookup_max", 3)))
    return {
        "method": "ngram",
        "num_speculative_tokens": count("num_speculative_tokens", None),
        "prompt_lookup_min": shortest,
        "prompt_lookup_max": count("prompt_lookup_max", max(5, shortest), shortest),
    }
