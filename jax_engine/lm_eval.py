"""lm-evaluation-harness's `jax-engine` model. Run as a module, this is the harness's command."""

import dataclasses
from typing import Any

try:
    from lm_eval import utils
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models import utils as model_utils
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error.name} is not installed: add jax-engine's `lm-eval` extra", name=error.name
    ) from error

from jax_engine import LLM, InvalidInputError, JaxEngineError, RequestOutput, SamplingParams

__all__ = ["JaxEngineLM"]

_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
# Each log-probability is a Python object, so only this many requests are scored in one call.
_SCORED_AT_ONCE = 512


@register_model("jax-engine")
class JaxEngineLM(TemplateLM):  # type: ignore[misc]
    """The harness's model. `pretrained` is a name, with `LLM`'s options, or a loaded `LLM`.

    The harness's batch size and device are unused: the engine batches, on JAX's devices.
    """

    def __init__(
        self,
        pretrained: str | LLM,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, LLM) and options:
            raise InvalidInputError(f"{min(options)} cannot be set for an LLM that is loaded")
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        if self.llm._options.logprobs_mode != "raw_logprobs":
            raise InvalidInputError("the harness needs logprobs_mode='raw_logprobs'")
        self.tokenizer: Any = self.llm.get_tokenizer()
        # The harness scores one token more than this, and the engine must then sample another.
        longest = self.llm.max_model_len - 2
        self.max_length = longest if max_length is None else max_length
        if not 0 < self.max_length <= longest:
            raise InvalidInputError(f"max_length must be from 1 to max_model_len - 2 ({longest})")
        self.max_gen_toks = max_gen_toks
        self._add_bos_token, self._prefix_token_id = add_bos_token, prefix_token_id

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        choices = self._prefix_token_id, self.tokenizer.bos_token_id
        return next((token for token in choices if token is not None), self.eot_token_id)

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            has_prefix = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_prefix and self._add_bos_token is not False
        ids = self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)
        bos = self.tokenizer.bos_token_id
        lacks_bos = add_special_tokens and self._add_bos_token and ids[:1] != [bos]
        return [bos, *ids] if lacks_bos and bos is not None else ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        windows = [self._windows(*request.args) for request in requests]
        pairs = [(None, *window) for own in windows for window in own]
        scores = iter(self._loglikelihood_tokens(pairs, disable_tqdm))
        totals = [sum((next(scores)[0] for _ in own), 0.0) for own in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts, params = [], []
        for context, settings in (request.args for request in requests):
            params.append(own := self._sampling_params(settings))
            if (room := self.max_length - (own.max_tokens or 0)) < 1:
                raise InvalidInputError(
                    f"max_gen_toks must be below max_length ({self.max_length})"
                )
            prompts.append(self.tok_encode(context)[-room:])
        texts, results = [], self._run(prompts, params, disable_tqdm)
        for request, own, result in zip(requests, params, results, strict=True):
            # Decoded apart from the prompt, as the harness's `hf` model does it.
            text = self.tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)
            texts.append(model_utils.postprocess_generated_text(text, own.stop, None))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
        scores: list[tuple[float, bool]] = []
        for start in range(0, len(requests), _SCORED_AT_ONCE):
            own = requests[start : start + _SCORED_AT_ONCE]
            if max(len(answer) for _, _, answer in own) > self.max_length:
                raise InvalidInputError(f"an answer is longer than max_length ({self.max_length})")
            prompts = [(context + answer)[-self.max_length - 1 :] for _, context, answer in own]
            results = self._run(prompts, params, disable_tqdm)
            for (key, _, answer), result in zip(own, results, strict=True):
                scores.append(_score(result, answer))
                if key is not None:
                    self.cache_hook.add_partial("loglikelihood", key, scores[-1])
        return scores

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        ids = self.tok_encode(text)
        windows = utils.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
        return list(map(utils.make_disjoint_window, windows))

    def _sampling_params(self, settings: dict[str, Any]) -> SamplingParams:
        fields = dict(model_utils.normalize_gen_kwargs(settings, self.max_gen_toks))
        stop, most = fields.pop("until"), fields.pop("max_gen_toks")
        if not fields.pop("do_sample"):
            fields["temperature"] = 0
        if fields.pop("num_beams", 1) != 1:
            raise InvalidInputError("the generation setting num_beams is not supported")
        if unknown := fields.keys() - _SAMPLING_FIELDS:
            raise InvalidInputError(f"the generation setting {min(unknown)} is not supported")
        fields.update(stop=[each for each in stop if each], max_tokens=most)
        return dataclasses.replace(self.llm.get_default_sampling_params(), **fields)

    def _run(self, prompts: list[list[int]], params: Any, quietly: bool) -> list[RequestOutput]:
        given: list[Any] = [{"prompt_token_ids": ids} for ids in prompts]
        results = self.llm.generate(given, params, use_tqdm=not quietly)
        if failed := next((each for each in results if each.outputs[0].error), None):
            raise JaxEngineError(f"a request failed: {failed.outputs[0].error}")
        return results


def _score(result: RequestOutput, continuation: list[int]) -> tuple[float, bool]:
    """The continuation's log-probability, and whether each of its tokens is the likeliest."""
    start = len(result.prompt_token_ids) - len(continuation)
    entries: Any = (result.prompt_logprobs or [])[start:]
    own = [entry[token] for entry, token in zip(entries, continuation, strict=True)]
    return sum((each.logprob for each in own), 0.0), all(each.rank == 1 for each in own)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
