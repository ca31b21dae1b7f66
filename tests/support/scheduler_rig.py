"""The real scheduler, KV cache manager and engine loop, around a fake runner."""

import dataclasses
from unittest import mock

import pytest

from jax_engine import SamplingParams
from jax_engine.engine.core import EngineCore
from jax_engine.inputs.prompts import PromptEncoder
from jax_engine.kv_cache import states
from jax_engine.kv_cache.config import KVCacheConfig, KVCacheGroup
from jax_engine.kv_cache.manager import KVCacheManager
from jax_engine.requests.call import Call
from jax_engine.requests.generation.constraints import Constraints
from jax_engine.requests.generation.defaults import GenerationDefaults
from jax_engine.requests.generation.factory import GenerationFactory
from jax_engine.requests.interface import PendingMask, set_priority
from jax_engine.scheduler.lora_slots import LoraSlots
from jax_engine.scheduler.replicas import ReplicaSchedulers
from jax_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from jax_engine.scheduler.sequence import PackedAdapter
from tests.support import fake_runner
from tests.support.fake_runner import EOS, POISON, FakeReplicas, FakeRunner

MAX_LENGTH = 24
FULL = (KVCacheGroup(),)
SLIDING = [
    (KVCacheGroup(window=2),),
    (KVCacheGroup(window=5, pages_per_block=3), KVCacheGroup()),
    (KVCacheGroup(), KVCacheGroup(window=4, pool=1), KVCacheGroup(window=9, pool=1)),
]


class LateMasks:
    """Each mask is done only after the engine has asked about it so many times."""

    problem = None

    def __init__(self, lateness):
        self._lateness = self._left = lateness
        self._num_masks = 0

    def pending_mask(self, drafts):
        return PendingMask(self, is_slow=True) if self._left > 0 else None

    def done(self):
        self._left -= 1
        return self._left < 0

    def advance(self, token):
        assert self._num_masks, "a token was drawn before its mask was done"
        self._left, self._num_masks = self._lateness, self._num_masks - 1

    def masks(self, drafts):
        assert self._left <= 0
        self._num_masks = 1 + len(drafts)
        return [b""] * self._num_masks

    def cancel(self):
        pass


@pytest.fixture(autouse=True, scope="module")
def _no_waiting_and_small_sizes():
    small = {"_TEMPLATE_TOKENS": 1, "_LEAST_SPACING": 4}  # To suit these short prompts.
    with mock.patch("jax_engine.engine.core.futures"), mock.patch.multiple(states, **small):
        yield


class Rig:
    def __init__(
        self,
        *,
        seqs=4,
        tokens=16,
        page_size=4,
        spare_pages=40,
        caching=True,
        speculation=None,
        groups=FULL,
        recompute_lengths=(),
        has_states=False,
        host_times=0,
        replicas=1,
        lora_slots=0,
    ):
        limits = {"max_num_batched_tokens": max(seqs, tokens)}
        if speculation and speculation.has_draft_model:
            groups = *groups, KVCacheGroup(pool=groups[-1].pool + 1)
        cache = KVCacheConfig(
            **limits,
            page_size=page_size,
            max_model_len=MAX_LENGTH,
            groups=groups,
            num_pages=(),
            page_bytes=(1,) * (len({group.pool for group in groups}) + has_states),
            has_states=has_states,
            recompute_lengths=recompute_lengths,
        )
        pages = tuple(least + spare_pages for least in cache.pages_for(MAX_LENGTH))
        host_pages = tuple(host_times * count for count in pages if host_times and caching)
        self.cache = dataclasses.replace(cache, num_pages=pages, host_pages=host_pages)
        config = SchedulerConfig(**limits, max_num_seqs=seqs, speculation=speculation)
        runners = [FakeRunner(config, self.cache) for _ in range(replicas)]
        loras = LoraSlots(lora_slots, patience=seqs) if lora_slots else None
        self.adapters = [PackedAdapter(str(n), [n]) if n and loras else None for n in range(5)]
        own = [
            Scheduler(config, KVCacheManager(self.cache, prefix_caching=caching), loras)
            for _ in runners
        ]
        self.runner = runners[0] if replicas == 1 else FakeReplicas(runners)
        self.scheduler = own[0] if replicas == 1 else ReplicaSchedulers(own)
        self.engine = EngineCore(lambda: self.scheduler, self.runner, num_layers=1)
        defaults = GenerationDefaults(fields={}, max_tokens_cap=None, eos_ids=frozenset([EOS]))
        encoder = PromptEncoder(None, POISON + 1, MAX_LENGTH)
        self.factory = GenerationFactory(encoder, defaults, max_logprobs=0, seed=0)
        self.open = []

    def add(
        self, ids, *, priority=0, cache_salt=None, lateness=0, stream=False, adapter=0, **fields
    ):
        prompt = self.factory.encoder.encode({"prompt_token_ids": ids, "cache_salt": cache_salt})
        params = SamplingParams(**{"ignore_eos": True, **fields})
        settings, most = self.factory.settings(params), self.factory.max_tokens(prompt, params)
        generation = self.factory.create(prompt, settings, most, self.adapters[adapter])
        set_priority(generation, priority)
        for completion in generation.completions if lateness else ():
            late = LateMasks(lateness)
            completion.constraints = Constraints(
                min_tokens=0, ending_ids=[], bad_words={}, vocab_size=POISON + 1, matcher=late
            )
        self.engine.add(generation, Call([generation], stream=stream or bool(lateness)).record)
        self.open.append(generation)
        return generation

    def abort(self, generation):
        self.engine.abort(generation)
        self.open = [other for other in self.open if other is not generation]

    def drain(self):
        """Even one at a time, this would do: it allows each token its delay and a late mask."""
        for _ in range(8 * MAX_LENGTH * sum(len(each.completions) for each in self.open)):
            if all(map(is_finished, self.open)):
                break
            self.step()
        assert all(map(is_finished, self.open))
        assert not any(cache.num_used_pages for cache in self.scheduler.caches)

    def step(self):
        """No sequence may hold more of a sliding group than its window and one step span."""
        self.engine.step()
        for completion in (each for request in self.open for each in request.completions):
            for group, table in zip(self.cache.groups, completion.seq.block_tables, strict=False):
                if group.window:
                    span = group.window + self.cache.max_num_batched_tokens
                    assert len(table.blocks) - table.first <= span // self.cache.page_size + 2


def is_finished(generation):
    return all(completion.finish_reason for completion in generation.completions)


def result_of(generation):
    return generation.take_output(generation.completions, finished=True)


def assert_right(generation):
    result, params = result_of(generation), generation.params
    ids = result.prompt_token_ids
    if POISON in ids:
        assert {output.finish_reason for output in result.outputs} == {"error"}
        return
    expected, most = [], min(params.max_tokens, MAX_LENGTH - len(ids))
    while len(expected) < most and (params.ignore_eos or EOS not in expected):
        expected.append(fake_runner.next_token(ids + expected))
    assert [output.token_ids for output in result.outputs] == [expected] * params.n
    if params.prompt_logprobs is not None:
        scores = [
            entry[token].logprob
            for token, entry in zip(ids[1:], result.prompt_logprobs[1:], strict=True)
        ]
        assert scores == [fake_runner.score(ids[: end + 1]) for end in range(1, len(ids))]
