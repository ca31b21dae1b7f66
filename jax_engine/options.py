"""The engine's options: one definition for `LLM(...)` and for the command line."""

import contextlib
import difflib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from jax_engine.console import notice
from jax_engine.errors import InvalidInputError
from jax_engine.pooling_params import PoolerConfig, check_pooler_config
from jax_engine.speculative_config import check_speculative_config
from jax_engine.utils import checks
from jax_engine.utils.checks import Check, optional
from jax_engine.utils.peers import Peers, check_address, find_peers
from jax_engine.weight_rule import WeightRule, check_mapping

# vLLM's options that are accepted only at its defaults. Any other value is an error.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "convert": ("auto", "none"),
    "distributed_executor_backend": (None,),
    "enable_sleep_mode": (True, False),  # Sleeping needs no preparation.
    "pipeline_parallel_size": (1,),
    "tokenizer_mode": ("auto", "hf"),
}
# vLLM's options that tune its speed or its logs, and cannot change a result.
_NO_EFFECT = (
    "async_scheduling",
    "compilation_config",
    "disable_custom_all_reduce",
    "disable_log_stats",
    "enable_chunked_prefill",
    "max_seq_len_to_capture",
    "swap_space",
)
# The options that say what to load, and not how to run it.
LOADING_OPTIONS = (
    *("tokenizer", "revision", "tokenizer_revision", "hf_token", "download_dir", "load_format"),
    *("skip_tokenizer_init", "trust_remote_code", "pt_load_map_location", "hf_overrides"),
    *("dtype", "quantization", "lora", "weight_mapping", "use_tqdm_on_load"),
)
_QUANTIZATIONS = (
    *("int8", "int4", "fp8", "int8_full", "int4_mixed"),
    *("gptq", "awq", "compressed-tensors", "bitsandbytes", "torchao"),
    *("modelopt", "modelopt_fp4", "mxfp4"),
)
_KERNELS = ("auto", "tpu", "cuda", "cpu", "xla", "tpu_interpret")
_DEVICE = re.compile(r"[a-z]+(:[0-9]{1,4})?")
_MOST_IMAGES = 32
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}


def _option(default: Any, check: Check[Any], help: str, *, secret: bool = False) -> Any:
    return checks.checked(default, check, secret=secret, help=help)


def _dtype(name: str, value: Any) -> str:
    # Also takes the dtype objects of JAX, NumPy and torch.
    spelling = getattr(value, "__name__", str(value)).removeprefix("torch.")
    choices = checks.one_of("auto", "bfloat16", "float16", "float32")
    return choices(name, _DTYPE_ALIASES.get(spelling, spelling))


def _kv_cache_dtype(name: str, value: Any) -> str:
    return checks.one_of("auto", "fp8", "fp8_e4m3", "int8")(name, value).removesuffix("_e4m3")


def _quantization(name: str, value: Any) -> str:
    # vLLM names its kernels here too.
    method = value.lower().removesuffix("_marlin") if isinstance(value, str) else value
    return checks.one_of(*_QUANTIZATIONS)(name, method)


def _map_location(name: str, value: Any) -> str | dict[str, str]:
    def device(given: Any) -> str:
        text = str(given) if type(given).__name__ == "device" else given  # A torch.device.
        if not isinstance(text, str) or not _DEVICE.fullmatch(text):
            expected = """a device such as 'cpu' or 'cuda:0', or a map such as {"cuda:1": "cpu"}"""
            checks.refuse(name, expected, value)
        return text

    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        return {"" if saved == "" else device(saved): device(to) for saved, to in value.items()}
    return device(value)


def _media_limits(name: str, value: Any) -> dict[str, int]:
    limits = {
        k: checks.integer(0)(f"{name}'s {k}", v) for k, v in checks.mapping(name, value).items()
    }
    if others := [kind for kind, count in limits.items() if kind != "image" and count]:
        raise InvalidInputError(f"{name} allows {others[0]!r}, and only images are supported")
    return limits


def _token(name: str, value: Any) -> str | bool:
    if not isinstance(value, str | bool):  # The value may be a secret, so it is not shown.
        raise InvalidInputError(f"{name} must be a string or a boolean")
    return value


_COUNT: Callable[[str, Any], int] = checks.integer(1)
_SECONDS = checks.number(0, 10**6, open_below=True)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The keyword arguments of `LLM`. A size left at None gets the back end's default."""

    tokenizer: str | None = _option(
        None, checks.path, "Another folder or hub name for the tokenizer"
    )
    revision: str | None = _option(
        None, checks.text, "The model's branch, tag or commit on the hub"
    )
    tokenizer_revision: str | None = _option(None, checks.text, "The same for the tokenizer")
    hf_token: str | bool | None = _option(None, _token, "A token for the hub", secret=True)
    download_dir: str | None = _option(None, checks.path, "The hub's cache folder")
    skip_tokenizer_init: bool = _option(False, checks.flag, "Take and return token ids only")
    trust_remote_code: bool = _option(False, checks.flag, "Accepted; remote code is never run")
    load_format: str = _option(
        "auto",
        checks.one_of("auto", "safetensors", "pt", "orbax", "dummy"),
        "auto, safetensors, pt, orbax or dummy (random)",
    )
    weight_mapping: str | list[WeightRule | str] | None = _option(
        None, check_mapping, "The names and layouts of a trainer's weights: flax, tunix or maxtext"
    )
    pt_load_map_location: str | dict[str, str] = _option(
        "cpu", _map_location, "Where torch.load puts tensors: a device, or a JSON map of devices"
    )
    quantization: str | None = _option(
        None,
        _quantization,
        "While loading: int8, int8_full, int4, int4_mixed or fp8; or the checkpoint's method",
    )
    lora: str | None = _option(
        None, checks.path, "The folder or hub name of a PEFT LoRA adapter to merge while loading"
    )
    enable_lora: bool | None = _option(
        False, optional(checks.flag), "Let each request name an adapter"
    )
    max_loras: int = _option(1, _COUNT, "The most adapters in one step")
    max_lora_rank: int = _option(16, _COUNT, "The highest rank of an adapter")
    max_cpu_loras: int | None = _option(
        None, _COUNT, "The most idle adapters in the host's memory; by default 4 times max_loras"
    )
    hf_overrides: dict[str, Any] | None = _option(
        None, checks.mapping, "Values that replace those of config.json"
    )
    limit_mm_per_prompt: dict[str, int] | None = _option(
        None, _media_limits, 'The most images in a prompt, such as {"image": 4}; 0 loads no tower'
    )
    mm_processor_kwargs: dict[str, Any] | None = _option(
        None, checks.mapping, "Values that replace the settings of the model's image processor"
    )
    max_image_pixels: int = _option(2**26, _COUNT, "The most pixels in an image, before resizing")
    allowed_media_domains: list[str] | None = _option(
        None, checks.list_of(checks.nonempty_text), "The hosts from which images may be fetched"
    )
    allowed_local_media_path: str | None = _option(
        None, checks.path, "The folder within which file: URLs of images may be read"
    )
    runner: str = _option(
        "auto",
        checks.one_of("auto", "generate", "pooling"),
        "auto (as the checkpoint is), generate, or pooling to embed with a generative model",
    )
    pooler_config: dict[str, Any] | PoolerConfig | None = _option(
        None, check_pooler_config, "How a pooling model's outputs are made"
    )
    dtype: str = _option("auto", _dtype, "auto (the checkpoint's), bfloat16, float16 or float32")
    seed: int | None = _option(
        0, optional(checks.integer()), "Seeds the requests that have no seed of their own"
    )
    max_model_len: int | None = _option(None, _COUNT, "The most tokens in a prompt and its output")
    max_num_seqs: int | None = _option(None, _COUNT, "The most sequences that run at once")
    max_num_batched_tokens: int | None = _option(None, _COUNT, "The most tokens in one step")
    block_size: int | None = _option(None, _COUNT, "Tokens in a page of the KV pool")
    kv_cache_memory_bytes: int | None = _option(None, _COUNT, "The KV pool's size on each device")
    gpu_memory_utilization: float = _option(
        0.9, checks.number(0, 1, open_below=True), "The share of a device's memory to stay within"
    )
    kv_cache_dtype: str = _option("auto", _kv_cache_dtype, "auto (as dtype), fp8 or int8")
    cpu_offload_gb: float = _option(
        0, checks.number(0, 2**20), "GiB of each device's weights to keep in the host's memory"
    )
    enable_prefix_caching: bool = _option(True, checks.flag, "Reuse the pages of shared prefixes")
    kv_offloading_size: float | None = _option(
        None,
        checks.optional(checks.number(0, 2**20)),
        "GiB of the host's memory for each replica's prefix cache",
    )
    disable_hybrid_kv_cache_manager: bool = _option(
        False, checks.flag, "Let sliding-window layers keep the whole context"
    )
    speculative_config: dict[str, Any] | None = _option(
        None,
        check_speculative_config,
        'A drafter, such as {"method": "ngram", "num_speculative_tokens": 4}',
    )
    tensor_parallel_size: int = _option(1, _COUNT, "How many devices share the model")
    data_parallel_size: int = _option(1, _COUNT, "How many replicas of the model there are")
    enable_expert_parallel: bool = _option(
        False, checks.flag, "Give each device whole experts, and not a part of every one"
    )
    coordinator_address: str | None = _option(
        None, check_address, "HOST:PORT of rank 0, on several hosts; by default from GKE"
    )
    num_processes: int | None = _option(None, _COUNT, "How many hosts; 1 keeps this one alone")
    process_id: int | None = _option(None, checks.integer(0), "This host's rank")
    join_timeout: float = _option(600, _SECONDS, "Seconds to wait for every rank to start")
    peer_timeout: float = _option(30, _SECONDS, "Seconds of silence after which a rank is lost")
    attention_backend: str = _option("auto", checks.one_of(*_KERNELS), ", ".join(_KERNELS))
    matmul_backend: str = _option("auto", checks.one_of(*_KERNELS), ", ".join(_KERNELS))
    generation_config: str = _option(
        "auto", checks.path, "Sampling defaults: auto (the model's), vllm (none) or a folder"
    )
    override_generation_config: dict[str, Any] | None = _option(
        None, checks.mapping, "Values that replace those of generation_config.json"
    )
    logprobs_mode: str = _option(
        "raw_logprobs",
        checks.one_of("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"),
        "raw_logprobs, raw_logits, processed_logprobs or processed_logits",
    )
    max_logprobs: int = _option(
        20, checks.integer(-1), "The most logprobs a request may ask for; -1 allows all"
    )
    hidden_state_layers: list[int] | None = _option(
        None, checks.list_of(checks.integer()), "The layers whose hidden states `forward` can give"
    )
    batch_invariant: bool = _option(
        False, checks.flag, "Give a request the same bits in any batch, at some cost in speed"
    )
    debug_nans: bool = _option(False, checks.flag, "Name the first layer that gives a NaN")
    enforce_eager: bool = _option(False, checks.flag, "Skip the warm-up")
    use_tqdm_on_load: bool | None = _option(
        None,
        checks.flag,
        "Show download, load and compile bars; by default in terminals and notebooks",
    )

    def __post_init__(self) -> None:
        checks.check_fields(self)

    @property
    def pooling(self) -> PoolerConfig:
        return (
            self.pooler_config if isinstance(self.pooler_config, PoolerConfig) else PoolerConfig()
        )

    @property
    def max_images(self) -> int:
        return (self.limit_mm_per_prompt or {}).get("image", _MOST_IMAGES)

    @property
    def asks_for_images(self) -> bool:
        return bool((self.limit_mm_per_prompt or {}).get("image") or self.mm_processor_kwargs)

    def peers(self) -> Peers:
        """The three options for several hosts, completed from the environment."""
        return find_peers(self.coordinator_address, self.num_processes, self.process_id)

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "EngineOptions":
        """Also takes those of vLLM's options that cannot change a result, and refuses the rest."""
        known = [option.name for option in fields(cls)]
        for name, value in keywords.items():
            if name in _NO_EFFECT:
                notice(f"{name} has no effect here")
            elif name in _NEUTRAL and value not in _NEUTRAL[name]:
                raise InvalidInputError(
                    f"{name}={value!r} is not supported; only {_NEUTRAL[name][0]!r} is"
                )
            elif name not in known and name not in _NEUTRAL:
                hints = [
                    f"; did you mean {close}?"
                    for close in difflib.get_close_matches(name, known, 1, 0.8)
                ]
                raise InvalidInputError(f"there is no option {name}{''.join(hints)}")
        return cls(**{name: value for name, value in keywords.items() if name in known})
