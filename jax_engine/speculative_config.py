"""The settings of speculative decoding."""

from typing import Any

from jax_engine.errors import InvalidInputError
from jax_engine.utils import checks

_LONGEST = 64
# Each method's own settings.
_METHODS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("revision", "quantization"),
    "mtp": (),
    "eagle3": ("revision", "quantization"),
}
_COMMON = "method", "model", "num_speculative_tokens", "adaptive"
_MTP_NAMES = ("deepseek_mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp", "qwen3_next_mtp", "qwen3_5_mtp")


def check_speculative_config(name: str, value: Any) -> dict[str, Any]:
    """Returns it with the defaults filled in."""
    given = {key: each for key, each in checks.mapping(name, value).items() if each is not None}
    if given.get("model") == "ngram":  # vLLM also takes the method there.
        given.setdefault("method", given.pop("model"))
    method = given.get("method", "draft_model" if "model" in given else None)
    method = checks.one_of(*_METHODS)(f"{name}'s method", "mtp" if method in _MTP_NAMES else method)
    if unknown := [key for key in given if key not in (*_COMMON, *_METHODS[method])]:
        raise InvalidInputError(f"{name} has no setting {unknown[0]!r} for the method {method!r}")

    def count(key: str, default: int | None, least: int = 1) -> int:
        number = checks.integer(least)(f"{name}'s {key}", given.get(key, default))
        if number > _LONGEST:
            checks.refuse(f"{name}'s {key}", f"at most {_LONGEST}", number)
        return number

    given |= {"method": method, "num_speculative_tokens": count("num_speculative_tokens", None)}
    for key, check in {"adaptive": checks.flag, "revision": checks.text}.items():
        checks.optional(check)(f"{name}'s {key}", given.get(key))
    if "quantization" in given:
        checks.one_of("int8", "int4", "fp8")(f"{name}'s quantization", given["quantization"])
    if method in ("draft_model", "eagle3"):
        given["model"] = checks.path(f"{name}'s model", given.get("model"))
    elif "model" in given:
        raise InvalidInputError(f"{name}'s method {method!r} takes no model")
    if method == "ngram":
        shortest = count("prompt_lookup_min", min(3, count("prompt_lookup_max", 3)))
        longest = count("prompt_lookup_max", max(5, shortest), shortest)
        given |= {"prompt_lookup_min": shortest, "prompt_lookup_max": longest}
    return given
