"""The scheduler and the engine's loop, against a fake device."""

import dataclasses
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_engine.scheduler.proposers import DeviceProposer, PromptLookup
from jax_engine.scheduler.speculation import SpeculationConfig, StepCost
from tests.support import fake_runner
from tests.support.fake_runner import POISON
from tests.support.scheduler_rig import (
    FULL,
    MAX_LENGTH,
    SLIDING,
    Rig,
    _no_waiting_and_small_sizes,  # noqa: F401
    assert_right,
    is_finished,
)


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
