"""Where tests reach inside an `LLM` or an `AsyncLLM`, so that a change there is one edit here."""

import contextlib
from unittest import mock

import jax

from jax_engine import AsyncLLM


def runner_of(llm):
    return llm._runner


def engine_config_of(llm):
    return runner_of(llm).config


def weights_of(llm):
    """The arrays, in the order of `param_specs_of`."""
    return runner_of(llm).weights["forward"]


def param_specs_of(llm):
    return jax.tree.leaves(engine_config_of(llm).model)


def kv_caches_of(llm):
    return jax.tree.leaves(runner_of(llm).state["kv_caches"])


def thread_of(llm):
    return llm._thread


def core_of(llm):
    if isinstance(llm, AsyncLLM):
        return thread_of(llm)._engine
    with llm._driver.turn() as core:
        return core


def scheduler_of(llm):
    return core_of(llm).scheduler


def draft_counts_of(llm):
    """How many drafts it has verified, and how many it has accepted."""
    counts = [each.speculator.counts for each in scheduler_of(llm).replicas]
    return sum(x.draft_tokens for x in counts), sum(sum(x.accepted) for x in counts)


def factory_of(llm):
    """What makes its requests, whether it generates or pools."""
    return llm._requests


@contextlib.contextmanager
def preempted_once(llm, at_length):
    """The first sequence that needs a page at that length or later finds none."""
    scheduler = scheduler_of(llm)
    allocate, before = scheduler.cache.allocate, scheduler.num_preemptions

    def run_out(seq, start, length):
        is_due = seq.block_tables and length >= at_length and scheduler.num_preemptions == before
        return not is_due and allocate(seq, start, length)

    with mock.patch.object(scheduler.cache, "allocate", run_out):
        yield
    assert scheduler.num_preemptions > before
