"""Verifies `batch_invariant` at start-up, with the engine's own weights and programs."""

import numpy as np

from jax_engine.config.engine_config import EngineConfig
from jax_engine.engine.core import EngineCore
from jax_engine.engine.driver import Driver
from jax_engine.errors import JaxEngineError
from jax_engine.inputs.prompt_types import EncodedPrompt
from jax_engine.outputs import Logprob, RequestOutput
from jax_engine.requests.generation.factory import GenerationFactory
from jax_engine.sampling_params import SamplingParams

_PROMPT_TOKENS, _NEW_TOKENS = 3, 3


def check_invariance(config: EngineConfig, factory: GenerationFactory, engine: EngineCore) -> None:
    """Decodes alone, decodes beside others, and scores the same tokens in each size of step."""
    driver, rng, longest = Driver(engine), np.random.default_rng(0), config.max_model_len
    params = SamplingParams(seed=0, logprobs=0, ignore_eos=True, detokenize=False)

    def run(others: list[int], prompt: list[int], new_tokens: int) -> RequestOutput:
        """`others` has the lengths of the prompts that go first."""
        prompts = [*(rng.integers(0, config.spec.vocab_size, n).tolist() for n in others), prompt]
        params.prompt_logprobs = 0 if new_tokens == 1 else None
        settings = factory.settings(params)
        requests = [factory.create(EncodedPrompt(None, x), settings, new_tokens) for x in prompts]
        outputs = {x.request_id: x for step in driver.run(requests, stream=False) for x in step[0]}
        return outputs[requests[-1].request_id]

    def values(tokens: list[int], entries: list[dict[int, Logprob]] | None) -> list[float]:
        return [entry[token].logprob for token, entry in zip(tokens, entries or (), strict=True)]

    if longest <= _PROMPT_TOKENS + _NEW_TOKENS:
        raise JaxEngineError("batch_invariant cannot be verified with so low a max_model_len")
    prompt = rng.integers(0, config.spec.vocab_size, _PROMPT_TOKENS).tolist()
    [alone] = run([], prompt, _NEW_TOKENS).outputs
    expected, results = values(alone.token_ids, alone.logprobs), {}
    for rows in config.programs.by_name["sample"].buckets:
        others = [1] * (min(rows, config.scheduler.max_num_seqs) // 2)
        [beside] = run(others, prompt, _NEW_TOKENS).outputs
        results[f"beside {len(others)} others"] = values(beside.token_ids, beside.logprobs)
    for tokens in config.programs.forward.buckets:
        count, rest = divmod(tokens // 2 - 2, longest - 1)
        whole = run([longest - 1] * count + [rest] * (rest > 0), prompt + alone.token_ids, 1)
        scores = list(filter(None, whole.prompt_logprobs or ()))[len(prompt) - 1 :]
        results[f"as a prompt, in a step of {tokens}"] = values(alone.token_ids, scores)
    for where, found in results.items():
        if found != expected:
            raise JaxEngineError(
                f"batch_invariant failed its check on this device: log-probabilities are "
                f"{expected} alone, and {found} {where}"
            )
