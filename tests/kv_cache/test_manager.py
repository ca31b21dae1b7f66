"""Prefix hits, sliding pages and recurrent states, against a fake device."""

from array import array
from unittest import mock

import pytest

from jax_engine.kv_cache.config import KVCacheGroup
from jax_engine.kv_cache.manager import block_hash
from tests.support.fake_runner import POISON
from tests.support.scheduler_rig import (
    SLIDING,
    Rig,
    _no_waiting_and_small_sizes,  # noqa: F401
    assert_right,
    is_finished,
    result_of,
)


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
