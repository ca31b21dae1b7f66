"""Checks a request against the model, and sets up its generation."""

import dataclasses
import hashlib
import itertools
import random
import struct
from array import array
from typing import NamedTuple

from jax_engine.errors import InvalidInputError
from jax_engine.inputs.prompt_types import EncodedPrompt
from jax_engine.inputs.prompts import PromptEncoder
from jax_engine.requests.generation.completion import Completion
from jax_engine.requests.generation.constraints import Constraints, tokenize_bad_words
from jax_engine.requests.generation.defaults import GenerationDefaults
from jax_engine.requests.generation.detokenizer import Detokenizer
from jax_engine.requests.generation.request import GenerationRequest
from jax_engine.requests.generation.stop_strings import StopStrings
from jax_engine.requests.generation.thinking import ThinkingBudget
from jax_engine.requests.grammar.compiler import Grammar, GrammarCompiler
from jax_engine.requests.grammar.matcher import GrammarMatcher
from jax_engine.requests.vocabulary import Vocabulary
from jax_engine.sampling_params import SamplingParams
from jax_engine.scheduler.sequence import PackedAdapter, Sequence
from jax_engine.utils import checks
from jax_engine.utils.threads import SplitExecutor


class GenerationSettings(NamedTuple):
    """A private copy of a request's parameters, checked, and what follows from them."""

    params: SamplingParams
    constraints: Constraints | None
    grammar: Grammar | None
    eos_ids: frozenset[int]
    stop_ids: frozenset[int]


class GenerationFactory:
    """Checks sampling parameters against the model, and creates generation requests."""

    def __init__(
        self,
        encoder: PromptEncoder,
        defaults: GenerationDefaults,
        *,
        max_logprobs: int,
        seed: int | None,
    ) -> None:
        self.encoder = encoder
        self.defaults = defaults
        # With these, masks are computed beside the steps, and the caller builds the grammars.
        self.mask_threads: SplitExecutor | None = None
        self._max_logprobs = max_logprobs
        self._seeds = random.Random(None if seed is None else str(seed))
        self._request_ids = itertools.count()
        self._eos_ids = frozenset(i for i in defaults.eos_ids if 0 <= i < encoder.vocab_size)
        self._vocabulary = self.grammars = None
        if encoder.tokenizer is not None:
            self._vocabulary = Vocabulary(encoder.tokenizer)
            self.grammars = GrammarCompiler(encoder.tokenizer, encoder.vocab_size, self._eos_ids)

    def settings(self, params: object) -> GenerationSettings:
        """Many prompts can share the result. Like `max_tokens`, it consumes no seed or id."""
        if not isinstance(params, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", params)
        params = dataclasses.replace(params)  # Checks it again, in case it was changed.
        vocab_size = self.encoder.vocab_size
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            checks.in_vocabulary(name, getattr(params, name) or (), vocab_size)
        for name in ("stop", "bad_words", "structured_outputs"):
            if getattr(params, name):
                self.encoder.lazy_tokenizer(name)
        params.logprobs = self._logprobs_count("logprobs", params.logprobs)
        params.prompt_logprobs = self._logprobs_count("prompt_logprobs", params.prompt_logprobs)
        if params.top_k >= vocab_size:
            params.top_k = 0

        eos_ids = frozenset() if params.ignore_eos else self._eos_ids
        stop_ids = frozenset(params.stop_token_ids or ())
        constraints, grammar = self._constraints(params), None
        if self.grammars is not None and params.structured_outputs is not None:
            grammar = self.grammars.find(params.structured_outputs)
            if self.mask_threads is None:
                self.grammars.build(grammar)
            grammar.check()
        return GenerationSettings(params, constraints, grammar, eos_ids, stop_ids)

    def max_tokens(self, prompt: EncodedPrompt, params: SamplingParams) -> int:
        room = self.encoder.max_model_len - len(prompt.token_ids)
        most = min(room, params.max_tokens or room, self.defaults.max_tokens_cap or room)
        if params.min_tokens > most:
            raise InvalidInputError(
                f"min_tokens is {params.min_tokens}, but max_model_len and the generation config "
                f"leave room for {most}"
            )
        return most

    def create(
        self,
        prompt: EncodedPrompt,
        settings: GenerationSettings,
        max_tokens: int,
        adapter: PackedAdapter | None = None,
    ) -> GenerationRequest:
        params, constraints, grammar, eos_ids, stop_ids = settings
        seed = self._seeds.getrandbits(128) if params.seed is None else params.seed
        vocabulary = self._vocabulary if params.detokenize else None
        ids, request_id = prompt.token_ids, str(next(self._request_ids))
        # A grammar has decided on any space that its text begins with.
        starts_text, tokens = prompt.opens_reply and grammar is None, array("i", ids)

        checks_each_token = constraints or params.stop or params.logprobs is not None

        def completion(index: int) -> Completion:
            scores_prompt = index == 0 and params.prompt_logprobs is not None
            seq = Sequence(
                tokens=tokens[:],
                num_prompt_tokens=len(ids),
                max_length=len(ids) + max_tokens,
                params=params,
                noise_key=noise_key(seed, index),
                unscored=range(len(ids) - 1 if scores_prompt else 0),
                parent_id=request_id if params.n > 1 else None,
                cache_salt=prompt.cache_salt,
                images=prompt.images,
                image_digests={span.start: span.image.digest for span in prompt.images},
                adapter=adapter,
                adapter_digest=adapter.digest if adapter else None,
                ending_ids=None if checks_each_token else eos_ids | stop_ids,
            )
            detokenizer = None
            if vocabulary is not None:
                detokenizer = Detokenizer(
                    vocabulary,
                    () if starts_text else ids,
                    skip_special=params.skip_special_tokens,
                    space_special=params.spaces_between_special_tokens,
                )
            own = constraints and dataclasses.replace(
                constraints,
                matcher=GrammarMatcher(grammar, self.mask_threads) if grammar else None,
                thinking=constraints.thinking and constraints.thinking.after_prompt(ids),
            )
            return Completion(
                index=index,
                seq=seq,
                eos_ids=eos_ids,
                stop_ids=stop_ids,
                stop_strings=StopStrings(
                    params.stop or (), keep_stop=params.include_stop_str_in_output
                ),
                detokenizer=detokenizer,
                constraints=own,
            )

        return GenerationRequest(
            request_id=request_id,
            prompt=prompt,
            params=params,
            completions=[completion(index) for index in range(params.n)],
            vocabulary=vocabulary,
            grammar=grammar,
            starts_text=starts_text,
        )

    def token_bytes(self, token: int) -> bytes:
        self.encoder.lazy_tokenizer("get_token_bytes")
        checks.in_vocabulary("token_id", [token], self.encoder.vocab_size)
        assert self._vocabulary is not None
        return self._vocabulary.piece(token)

    def _logprobs_count(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count = self.encoder.vocab_size if asked == -1 else min(asked, self.encoder.vocab_size)
        if count > self._max_logprobs:
            raise InvalidInputError(f"{name} is {asked}, but max_logprobs is {self._max_logprobs}")
        return count

    def _constraints(self, params: SamplingParams) -> Constraints | None:
        thinking = self._thinking_budget(params)
        if not (params.min_tokens or params.bad_words or params.structured_outputs or thinking):
            return None
        tokenizer = self.encoder.tokenizer
        bad_words = (
            {} if tokenizer is None else tokenize_bad_words(params.bad_words or (), tokenizer)
        )
        for endings in bad_words.values():
            checks.in_vocabulary(
                "bad_words", itertools.chain(*endings.values()), self.encoder.vocab_size
            )
        return Constraints(
            min_tokens=params.min_tokens,
            ending_ids=[*self._eos_ids, *(params.stop_token_ids or ())],
            bad_words=bad_words,
            vocab_size=self.encoder.vocab_size,
            thinking=thinking,
        )

    def _thinking_budget(self, params: SamplingParams) -> ThinkingBudget | None:
        if params.thinking_token_budget is None:
            return None
        tokenizer = self.encoder.lazy_tokenizer("thinking_token_budget")
        end_ids = tokenizer.encode(params.thinking_end, add_special_tokens=False)
        checks.in_vocabulary("thinking_end", end_ids or [-1], self.encoder.vocab_size)
        assert self._vocabulary is not None
        return ThinkingBudget(
            start=params.thinking_start.encode(),
            end=params.thinking_end.encode(),
            end_ids=tuple(end_ids),
            bytes_of=self._vocabulary.inner_piece,
            left=params.thinking_token_budget,
        )


def noise_key(seed: int, index: int) -> tuple[int, int]:
    """The 64-bit key of one sample, as two signed words."""
    return struct.unpack(
        "<ii", hashlib.blake2b(f"{seed:x}/{index}".encode(), digest_size=8).digest()
    )
