"""A rollout engine for Tunix: `ClusterConfig(rollout_engine=JaxEngineRollout, ...)`."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl import common
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jax_engine.api.llm import LLM
from jax_engine.console import notice
from jax_engine.errors import JaxEngineError, ModelError
from jax_engine.inputs.prompt_types import TokensPrompt
from jax_engine.loaders import known_mappings
from jax_engine.loaders.mapping import find_rule
from jax_engine.loaders.tunix_config import config_of
from jax_engine.lora_request import LoRARequest
from jax_engine.pallas_kernels.settings import own_settings
from jax_engine.sampling_params import SamplingParams

__all__ = ["JaxEngineRollout"]

_FACTOR = re.compile(r"(.*)_lora_([ab])")
_PROBE_TOKENS, _PROBE_TOLERANCE = 32, 0.1  # Loose for bfloat16, and tight for another model.


class JaxEngineRollout(BaseRollout):  # type: ignore[misc]
    """It serves a copy of the actor. Give it options of `LLM` through `functools.partial`."""

    def __init__(
        self,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh | None,
        rollout_config: RolloutConfig,
        **options: Any,
    ) -> None:
        self._actor = rollout_actor
        self._adapter: LoRARequest | None = None
        self._tokenizer = (
            tokenizer if isinstance(tokenizer, TokenizerAdapter) else TokenizerAdapter(tokenizer)
        )
        self._seeds = np.random.default_rng(_entropy(rollout_config.seed))
        params = nnx.state(rollout_actor, nnx.Param)
        arrays = _by_name(params)
        usual = {
            "dtype": jnp.dtype(rollout_config.data_type or next(iter(arrays.values())).dtype).name,
            "max_model_len": max(
                rollout_config.kv_cache_size,
                rollout_config.max_prompt_length + rollout_config.max_tokens_to_generate + 1,
            ),
            "logprobs_mode": "processed_logprobs",
            "use_tqdm_on_load": False,
        }
        if mesh is not None and mesh.devices.flat[0].platform != "cpu":
            usual["kv_cache_memory_bytes"] = _share_of_memory(mesh, rollout_config)
        if rollout_config.data_parallel_size > 1:
            usual["data_parallel_size"] = rollout_config.data_parallel_size
        if ranks := [each.shape[-1] for name, each in arrays.items() if name.endswith("_lora_a")]:
            usual |= {"enable_lora": True, "max_lora_rank": max(ranks)}
        fixed = {"load_format": "dummy", "skip_tokenizer_init": True}
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(config_of(rollout_actor)))
            self.llm = LLM(folder, mesh=mesh, **usual | options, **fixed)
        self.update_params(params)
        self._compare_with_actor()
        self.llm.warmup()
        self._is_synced = False  # The trainer may yet restore a checkpoint into the actor.

    def generate(
        self, prompts: list[str], rollout_config: RolloutConfig, **_: Any
    ) -> RolloutOutput:
        if not self._is_synced:
            self.update_params(nnx.state(self._actor, nnx.Param))
        config, tokenizer = rollout_config, self._tokenizer
        start = [tokenizer.bos_id()] if tokenizer.bos_id() else []
        ids = [tokenizer.dedup_bos_ids(start + list(tokenizer.encode(each))) for each in prompts]
        params = [
            SamplingParams(
                max_tokens=config.max_tokens_to_generate,
                temperature=0 if config.top_p is None else config.temperature,  # As Tunix has it.
                top_p=config.top_p or 1,
                top_k=max(config.top_k or 0, 0),
                seed=seed,
                stop_token_ids=list(config.eos_tokens or [self.eos_id()]),
                logprobs=0 if config.return_logprobs else None,
            )
            for seed in self._seeds.integers(2**63, size=len(ids)).tolist()
        ]
        given = [TokensPrompt(prompt_token_ids=each) for each in ids]
        results = self.llm.generate(given, params, use_tqdm=False, lora_request=self._adapter)
        tokens, logprobs = [], []
        for output in (result.outputs[0] for result in results):
            _raise_if_failed(output.error)
            own = output.token_ids[:-1] if output.finish_reason == "stop" else output.token_ids
            tokens.append(np.array(own, np.int32))
            pairs = zip(own, output.logprobs or (), strict=False)
            logprobs.append(np.array([entry[token].logprob for token, entry in pairs], np.float32))
        if (width := max(map(len, ids))) <= config.max_prompt_length:
            width = config.max_prompt_length
        else:
            width = 1 << (width - 1).bit_length()
        return RolloutOutput(
            text=[tokenizer.decode(each.tolist()) for each in tokens],
            logits=None,
            tokens=tokens,
            left_padded_prompt_tokens=np.array(
                [[self.pad_id()] * (width - len(each)) + each for each in ids], np.int32
            ),
            logprobs=logprobs if config.return_logprobs else None,
        )

    def get_per_token_logps(
        self,
        prompt_tokens: jax.Array,  # [batch, prompt length]
        completion_tokens: jax.Array,  # [batch, completion length]
        **_: Any,
    ) -> jax.Array:  # [batch, completion length], with 0 for padding
        pad, prompts, rows = self.pad_id(), np.asarray(prompt_tokens), np.asarray(completion_tokens)
        ids = [each[each != pad].tolist() for each in np.concatenate([prompts, rows], axis=1)]
        results = self.llm.forward(
            [TokensPrompt(prompt_token_ids=each) for each in ids],
            start=((prompts != pad).sum(axis=1) - 1).tolist(),
            use_tqdm=False,
            lora_request=self._adapter,
        )
        logprobs = np.zeros(rows.shape, np.float32)
        for own, row, result in zip(logprobs, rows, results, strict=True):
            _raise_if_failed(result.error)
            own[row != pad] = result.logprobs
        return jnp.asarray(logprobs)

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        arrays = _by_name(params)
        self._is_synced = True
        factors = {name: arrays.pop(name) for name in list(arrays) if _FACTOR.fullmatch(name)}
        if arrays:
            self.llm.update_weights(arrays, mapping="tunix")
        if factors:
            with own_settings():  # Tunix forbids transfers here.
                tensors = _peft_tensors(self._actor, factors)
            self._adapter = LoRARequest(
                "actor", 1, lora_tensors=tensors, peft_config={"lora_alpha": 1}
            )

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Given the actor, Tunix would take its weights as shared, and send no updates."""

    def _compare_with_actor(self) -> None:
        """Tunix's config does not say all that its model computes, and its versions differ."""
        allowed = np.setdiff1d(np.arange(min(self.llm.info.vocab_size, 999)), [self.pad_id()])
        count = min(_PROBE_TOKENS, self.llm.max_model_len - 1)
        ids = np.random.default_rng(0).choice(allowed, (1, count)).astype(np.int32)
        own = ids[:, :1], ids[:, 1:]
        expected = common.compute_per_token_logps(
            *nnx.split(self._actor), *own, pad_id=self.pad_id(), eos_id=self.eos_id()
        )
        found = self.get_per_token_logps(*map(jnp.asarray, own))
        if not (gap := abs(np.asarray(expected) - np.asarray(found)).mean()) < _PROBE_TOLERANCE:
            notice(f"the rollouts are off-policy: log-probabilities are {gap:.2g} from the actor's")


def _by_name(params: Any) -> dict[str, jax.Array]:
    """Without random keys and an image encoder."""
    flat = nnx.traversals.flatten_mapping(nnx.filter_state(params, nnx.Param))
    named = {".".join(map(str, path)): each.get_value() for path, each in flat.items()}
    return {k: v for k, v in named.items() if not k.startswith(("vision_encoder.", "embedder.mm_"))}


def _peft_tensors(actor: Any, factors: dict[str, jax.Array]) -> dict[str, np.ndarray]:
    """Qwix's factors are [inputs..., rank] and [rank, outputs...]. Alpha goes into the second."""
    rules, tensors = known_mappings.resolve(["tunix"], {}), {}
    for name in (each.removesuffix("_lora_a") for each in factors if each.endswith("_lora_a")):
        down, up = (np.array(factors[f"{name}_lora_{x}"], np.float32) for x in "ab")
        if (found := find_rule(rules, name, down.ndim + up.ndim - 2)) is None or "e" in found[
            0
        ].axes:
            raise ModelError(f"the actor has an adapter of {name}, which is not supported")
        targets, path = found[0].targets, name.rpartition(".")[0].replace(".", "/")
        # Qwix keeps alpha nowhere else.
        own = (x for x in actor._qwix_provider._rules if re.fullmatch(x.module_path, path))
        ups = up.reshape(len(up), len(targets), -1) * next(own).alpha
        for place, target in enumerate(targets):
            module = target.format(**found[2]).removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = down.reshape(-1, len(up)).T
            tensors[f"{module}.lora_B.weight"] = ups[:, place].T
    return tensors


def _share_of_memory(mesh: Mesh, config: RolloutConfig) -> int:
    """The trainer needs the rest."""
    return int(
        config.rollout_vllm_hbm_utilization * mesh.local_devices[0].memory_stats()["bytes_limit"]
    )


def _entropy(seed: Any) -> list[int]:
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    return np.ravel(0 if seed is None else seed).tolist()


def _raise_if_failed(error: str | None) -> None:
    if error is not None:
        raise JaxEngineError(f"a rollout failed: {error}")
