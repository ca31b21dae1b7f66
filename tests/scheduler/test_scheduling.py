"""The scheduler, the page pool and the engine's loop, against a fake device."""

import dataclasses
from array import array
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_engine import SamplingParams
from jax_engine.engine.core import EngineCore
from jax_engine.inputs.prompts import PromptEncoder
from jax_engine.kv_cache import states
from jax_engine.kv_cache.config import KVCacheConfig, KVCacheGroup
from jax_engine.kv_cache.manager import KVCacheManager, block_hash
from jax_engine.requests.call import Call
from jax_engine.requests.generation.constraints import Constraints
from jax_engine.requests.generation.defaults import GenerationDefaults
from jax_engine.requests.generation.factory import GenerationFactory
from jax_engine.requests.interface import PendingMask, set_priority
from jax_engine.scheduler.lora_slots import LoraSlots
from jax_engine.scheduler.proposers import DeviceProposer, PromptLookup
from jax_engine.scheduler.replicas import ReplicaSchedulers
from jax_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from jax_engine.scheduler.sequence import PackedAdapter
from jax_engine.scheduler.speculation import SpeculationConfig, StepCost
from tests.support import fake_runner
from tests.support.fake_runner import EOS, POISON, FakeReplicas, FakeRunner

MAX_LENGTH = 24
FULL = (KVCacheGroup(),)
SLIDING = [
    (KVCacheGroup(window=2),),
    (KVCacheGroup(window=5, pages_per_block=3), KVCacheGroup()),
    (KVCacheGroup(), KVCacheGroup(window=4, pool=1), KVCacheGroup(window=9, pool=1)),
]


def lookup(most_drafts, shortest, longest):
    proposer = PromptLookup(shortest, longest)
    return SpeculationConfig(proposer=proposer, most_drafts=most_drafts, max_rows=9)


def draft_model(most_drafts, *, adaptive=False):
    return SpeculationConfig(
        proposer=DeviceProposer(),
        most_drafts=most_drafts,
        max_rows=12,
        has_draft_model=True,
        adaptive=adaptive,
        target_cost=StepCost(dense_bytes=5, token_cost=1),
        draft_cost=StepCost(dense_bytes=0.5, token_cost=0.1),
    )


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


# Few stems and few tokens, so that prompts often share pages.
prompts = st.builds(
    lambda stem, length, tail: ([stem] * length + tail)[: MAX_LENGTH - 1],
    st.integers(1, 2),
    st.integers(1, 18),
    st.lists(st.sampled_from([1, 2, 3] * 6 + [POISON]), max_size=8),
)
fields = st.fixed_dictionaries(
    {
        "max_tokens": st.integers(1, 20),
        "n": st.sampled_from([1, 1, 3]),
        "ignore_eos": st.booleans(),
        "priority": st.sampled_from([0, 0, -1, 1]),
        "cache_salt": st.sampled_from([None, None, "a"]),
        "adapter": st.integers(0, 4),
        "lateness": st.sampled_from([0, 0, 1, 3]),
        "stream": st.sampled_from([False, False, True]),
        "prompt_logprobs": st.sampled_from([None, None, 0]),
    }
)
events = st.tuples(
    prompts, fields, st.integers(0, 5), st.sampled_from([None] * 6 + ["reset", 0, 1, 2])
)
rigs = st.fixed_dictionaries(
    {
        "seqs": st.integers(1, 6),
        "tokens": st.integers(1, 30),
        "page_size": st.sampled_from([1, 2, 4, 7]),
        "spare_pages": st.integers(0, 8),
        "caching": st.sampled_from([True, True, False]),
        "speculation": st.sampled_from(
            [None] * 3
            + [lookup(1, 2, 2), lookup(5, 1, 3), draft_model(3), draft_model(4, adaptive=True)]
        ),
        "recompute_lengths": st.sampled_from([(), (), (10,)]),
        "host_times": st.sampled_from([0, 1, 5]),
        "lora_slots": st.sampled_from([0, 0, 1, 2]),
        "replicas": st.sampled_from([1, 1, 3]),
    }
)


@pytest.mark.parametrize(
    ("groups", "has_states"),
    [(FULL, False), *((each, False) for each in SLIDING), (FULL, True), (SLIDING[2], True)],
    ids=lambda own: str(own if isinstance(own, bool) else [x.window for x in own]),
)
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(sizes=rigs, script=st.lists(events, min_size=3, max_size=12))
def test_random_schedules_give_right_outputs_and_bounded_pages_and_starve_no_request(
    groups, has_states, sizes, script
):
    rig = Rig(groups=groups, has_states=has_states, **sizes)
    for ids, request_fields, steps, upset in script:
        rig.add(ids, **request_fields)
        for _ in range(steps):
            rig.step()
        if upset == "reset":
            rig.engine.reset_prefix_cache()
        elif upset is not None:
            victim = rig.open[upset % len(rig.open)]
            rig.abort(victim)
            rig.abort(victim)
    rig.drain()
    for generation in rig.open:
        assert_right(generation)


def test_a_long_request_is_not_starved_by_a_stream_of_short_ones():
    rig = Rig(seqs=4, tokens=4, spare_pages=0)
    for _ in range(3):
        rig.add([2], max_tokens=6)
    long = rig.add([1] * 20, max_tokens=4)
    for _ in range(25):
        rig.add([3], max_tokens=6)
        rig.engine.step()
    assert is_finished(long)
    assert_right(long)


def test_an_adapter_is_not_starved_of_a_slot_by_a_stream_of_anothers_requests():
    rig = Rig(lora_slots=1)
    rig.add([2], max_tokens=6, adapter=1)
    other = rig.add([1], max_tokens=2, adapter=2)
    for _ in range(30):
        rig.add([3], max_tokens=6, adapter=1)
        rig.engine.step()
    assert is_finished(other)


def test_the_least_recently_used_adapter_gives_up_its_slot():
    rig = Rig(lora_slots=2)
    for adapter in (1, 2, 1, 3, 1):
        rig.add([2], max_tokens=1, adapter=adapter)
        rig.drain()
    assert rig.runner.adapters == {0: [1], 1: [3]}
    assert rig.runner.events.count("load") == 3


def test_preempted_requests_are_recomputed():
    rig = Rig(spare_pages=1)
    generations = [rig.add([token] * 3, max_tokens=20, prompt_logprobs=0) for token in (1, 2, 3)]
    rig.drain()
    assert rig.scheduler.num_preemptions >= 2
    for generation in generations:
        assert_right(generation)


def test_a_step_starts_before_the_one_before_it_is_read():
    rig = Rig()
    rig.add([1, 2], max_tokens=3)
    rig.drain()
    assert rig.runner.events == ["start", "start", "read", "start", "read", "read"]


def test_right_drafts_spare_steps_and_without_a_match_steps_still_overlap(monkeypatch):
    monkeypatch.setattr(fake_runner, "next_token", lambda context: context[-1] % 5 + 1)

    def events_of(speculation, max_tokens):
        rig = Rig(speculation=speculation)
        generation = rig.add([1, 2, 3, 4, 5, 1], max_tokens=max_tokens)
        rig.drain()
        assert_right(generation)
        return rig.runner.events

    assert events_of(lookup(4, 1, 2), 16).count("start") == 4
    assert events_of(lookup(4, 9, 9), 5) == events_of(None, 5)


def test_accepted_drafts_are_detokenized_while_the_next_step_runs():
    rig = Rig(speculation=draft_model(2))
    generation = rig.add([1, 2], max_tokens=20)
    told = mock.patch.object(rig.engine, "_deliver", side_effect=rig.engine._deliver)
    with told as deliver:
        rig.runner.events = mock.Mock(
            append=lambda event: events.append((event, deliver.call_count))
        )
        events = []
        rig.drain()
    assert_right(generation)
    # The second step has drafts. It is read, the third starts, and only then is it delivered.
    assert events[3:5] == [("read", 1), ("start", 1)]


@pytest.mark.parametrize(
    ("is_right", "seqs", "drafts_per_step"),
    [(True, 1, (2.5, 4)), (False, 1, (0.01, 0.2)), (True, 12, (0, 0))],
    ids=["a good drafter", "a useless one", "a large batch"],
)
def test_the_number_of_drafts_follows_acceptance_and_load(
    monkeypatch, is_right, seqs, drafts_per_step
):
    monkeypatch.setattr(
        fake_runner, "draft_token", lambda x: fake_runner.next_token(x) ^ (not is_right)
    )
    rig = Rig(
        seqs=seqs,
        tokens=64,
        spare_pages=99,
        speculation=dataclasses.replace(draft_model(4, adaptive=True), max_rows=64),
    )
    for _ in range(12):
        rig.add([1], n=seqs, max_tokens=22)
        rig.drain()
    rate = rig.scheduler.speculator.counts.draft_tokens / rig.runner.events.count("start")
    assert drafts_per_step[0] <= rate <= drafts_per_step[1]


def test_a_draft_model_does_not_compute_a_shared_prefix_again():
    rig, spans = Rig(speculation=draft_model(2)), []
    for token in (2, 3):
        rig.add([1] * 13 + [token], max_tokens=4)
        with mock.patch.object(rig.runner, "start", wraps=rig.runner.start) as start:
            rig.drain()
        spans.append(next(c for call in start.call_args_list for c in call.args[0].drafter_chunks))
    assert [(chunk.start, chunk.end) for chunk in spans] == [(0, 15), (12, 15)]


def test_a_long_prompt_is_chunked_beside_a_decode():
    rig = Rig(tokens=8)
    rig.add([1], max_tokens=9)
    rig.engine.step()
    rig.add([2] * 20)
    assert [(chunk.start, chunk.end) for chunk in rig.scheduler.schedule().chunks] == [
        (1, 2),
        (0, 7),
    ]


def test_requests_that_arrive_together_compute_their_prefix_once():
    rig = Rig(tokens=64)
    generations = [rig.add([1] * 12 + [token], max_tokens=2) for token in (1, 2, 3)]
    other = rig.add([2] * 5, max_tokens=2)
    rig.engine.step()
    assert other.completions[0].seq.slot is not None  # It does not wait behind them.
    rig.drain()
    assert [result_of(each).num_cached_tokens for each in generations] == [0, 12, 12]


@pytest.mark.parametrize("caching", [True, False])
def test_the_samples_of_a_request_share_its_prompts_pages(caching):
    rig = Rig(caching=caching)
    generation = rig.add([1] * 13, n=3, max_tokens=8)
    for _ in range(4):
        rig.engine.step()
    pages = [completion.seq.block_tables[0].pages.tolist() for completion in generation.completions]
    assert pages[0][:3] == pages[1][:3] == pages[2][:3]
    assert len({own[3] for own in pages}) == 3
    later = rig.add([1] * 13, n=2)
    rig.drain()
    assert result_of(later).num_cached_tokens == (12 if caching else 0)


def test_a_failed_request_leaves_nothing_in_the_cache():
    rig = Rig(tokens=4)
    rig.add([1] * 12 + [POISON])
    rig.drain()
    after = rig.add([1] * 13)
    rig.drain()
    assert result_of(after).num_cached_tokens == 0


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    rig, cached = Rig(spare_pages=0), []  # Six pages.
    for token, length in [(1, 9), (2, 9), (3, 9), (2, 9), (1, 9)]:
        request = rig.add([token] * length, max_tokens=1)
        rig.drain()
        cached.append(result_of(request).num_cached_tokens)
    assert cached == [0, 0, 0, 8, 4]


def test_a_block_hash_covers_order_and_history():
    firsts = [block_hash(b"", array("i", tokens)) for tokens in ([1, 2], [2, 1])]
    assert len({*firsts, *(block_hash(first, array("i", [3, 4])) for first in firsts)}) == 4


def steps_until_finished(rig, generation):
    steps = 0
    while not is_finished(generation):
        rig.engine.step()
        steps += 1
    return steps


def test_a_late_mask_costs_other_requests_no_step():
    def steps(lateness):
        rig = Rig()
        rig.add([1, 2], max_tokens=20, lateness=lateness)
        return steps_until_finished(rig, rig.add([3], max_tokens=20))

    assert steps(50) == steps(0)


def test_a_short_call_waits_for_one_round_of_a_large_one():
    rig = Rig(seqs=2)
    large = rig.add([1], n=40, max_tokens=4)
    rig.engine.step()
    steps_until_finished(rig, rig.add([2], max_tokens=4))
    assert sum(each.finish_reason is not None for each in large.completions) <= 4


def test_a_stream_of_short_calls_does_not_starve_a_large_one():
    rig = Rig(seqs=1)
    large = rig.add([1], n=3, max_tokens=1)
    for _ in range(30):
        rig.add([2], max_tokens=1)
        rig.engine.step()
    assert is_finished(large)


def test_the_lowest_priority_goes_first_and_is_preempted_last():
    rig = Rig(seqs=2, spare_pages=0, caching=False)
    early = rig.add([1] * 8, max_tokens=15, priority=1)
    rig.engine.step()
    waiting, urgent = rig.add([2], priority=1), rig.add([3] * 8, max_tokens=15)
    steps_until_finished(rig, urgent)
    assert rig.scheduler.num_preemptions
    assert not is_finished(early)
    assert not waiting.completions[0].tokens


def test_only_requests_with_the_same_salt_share_pages():
    rig, cached = Rig(), []
    for salt in ("a", "b", None, "a", None):
        generation = rig.add([1] * 9, cache_salt=salt)
        rig.drain()
        cached.append(result_of(generation).num_cached_tokens)
    assert cached == [0, 0, 0, 8, 8]


def test_a_long_request_holds_only_a_window_and_a_step_of_sliding_pages():
    rig = Rig(seqs=1, tokens=2, page_size=1, spare_pages=40, groups=(KVCacheGroup(window=3),))
    requests, most = [], 0
    for length in (12, 16):  # The second resumes from the first's pages.
        requests.append(rig.add([1] * length, max_tokens=20))
        while not is_finished(requests[-1]):
            rig.step()
            most = max(most, rig.scheduler.cache.num_used_pages)
        assert_right(requests[-1])
    assert most == 4  # Two tokens, and the two before them.
    assert result_of(requests[1]).num_cached_tokens == 12


@pytest.mark.parametrize("groups", SLIDING[1:], ids=["one pool", "two pools"])
def test_sliding_groups_have_prefix_hits_and_survive_preemption(groups):
    rig = Rig(tokens=4, page_size=2, spare_pages=6, groups=groups)
    rig.add([1] * 9, max_tokens=1)
    rig.drain()
    requests = [rig.add([1] * 8 + [token], max_tokens=15) for token in (1, 2, 3)]
    rig.drain()
    assert requests[0].completions[0].seq.num_cached_tokens == 8
    assert rig.scheduler.num_preemptions
    for request in requests:
        assert_right(request)


def test_a_sequence_is_computed_again_when_it_passes_a_recompute_length():
    rig = Rig(recompute_lengths=(10,))
    short = rig.add([1] * 9, max_tokens=2)
    rig.drain()
    crossing = rig.add([1] * 9, max_tokens=3)
    with mock.patch.object(rig.runner, "start", wraps=rig.runner.start) as start:
        rig.drain()
    spans = [(c.start, c.end) for call in start.call_args_list for c in call.args[0].chunks]
    assert spans == [(8, 9), (9, 10), (0, 11)]
    assert_right(short)
    assert_right(crossing)


def cached_tokens(rig, *prompts, **fields):
    """Of prompts that arrive together."""
    requests = [rig.add(ids, **{"max_tokens": 1, **fields}) for ids in prompts]
    rig.drain()
    counts = [request.completions[-1].seq.num_cached_tokens for request in requests]
    for request in requests:
        assert_right(request)
    return counts


def test_a_state_is_saved_before_a_prompts_last_tokens_and_at_the_outputs_last_block():
    rig, prompt = Rig(page_size=2, has_states=True), [1] * 7
    turn = rig.add(prompt, max_tokens=9)
    rig.drain()
    output = turn.completions[0].tokens
    assert len(rig.scheduler.cache.recurrent.pool.cached) == 2
    assert cached_tokens(rig, [*prompt[:5], 2, 2], [*prompt, *output, 3]) == [4, 14]


def test_a_shared_prefix_hits_near_its_end_at_once_and_at_its_end_from_then_on():
    rig = Rig(page_size=1, has_states=True)
    counts = [cached_tokens(rig, [1] * 14 + [token] * 6) for token in (2, 3, 4)]
    assert counts == [[0], [12], [14]]


def test_prompts_that_arrive_together_wait_for_a_state_even_in_the_smallest_pool():
    rig = Rig(page_size=1, spare_pages=0, has_states=True)
    assert cached_tokens(rig, *([1] * 10 + [token] * 4 for token in (2, 3, 4, 5)))[2:] == [10, 10]


@pytest.mark.parametrize("caching", [True, False])
def test_the_samples_of_a_request_share_its_prompts_state(caching):
    assert cached_tokens(Rig(has_states=True, caching=caching), [1] * 14, n=3) == [12]
