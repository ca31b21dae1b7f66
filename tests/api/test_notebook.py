"""The engine as a guest in a process that has its own JAX code, settings and event loop."""

import contextlib
import copy
import pickle
import subprocess
import sys
from html.parser import HTMLParser

import jax
import numpy as np
import pytest

from jax_engine.utils import disk_cache
from tests.support.helpers import generate, greedy, refused, seeded, small_llm, tokens_of
from tests.support.internals import runner_of

GUEST = """
import asyncio, logging, signal, sys, warnings, os
import jax, transformers
from transformers import AutoTokenizer

def state():
    root, own = logging.getLogger(), logging.getLogger("jax_engine")
    logs = [(each.level, each.propagate, list(each.handlers)) for each in (root, own)]
    return dict(jax.config.values), logs, signal.getsignal(signal.SIGINT)

def forbid(event, details):
    assert event not in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"), details

async def cell():
    settings, *rest = state()
    sys.addaudithook(forbid)
    from jax_engine import LLM
    with LLM(sys.argv[1], max_num_seqs=1, max_num_batched_tokens=1) as llm:
        llm.sleep(2)
        llm.update_weights(sys.argv[1])
        llm.wake_up()
        assert llm.generate("a", use_tqdm=False)[0].finished
    assert settings.items() <= state()[0].items() and rest == list(state()[1:])

asyncio.run(cell())
"""


def test_it_starts_no_process_and_changes_no_setting(tiny_model):
    subprocess.run([sys.executable, "-c", GUEST, tiny_model], check=True)


@pytest.mark.both_versions
def test_the_callers_settings_do_not_reach_it(llm, tiny_model, monkeypatch):
    monkeypatch.setenv(disk_cache.VARIABLE, "")
    params = seeded(max_tokens=4, logprobs=2, top_k=5, repetition_penalty=1.2)
    expected = generate(llm, "The dog", params)[0].outputs
    with contextlib.ExitStack() as settings:
        for setting in (
            jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))),
            jax.default_device(jax.devices()[3]),
            jax.enable_x64(True),
            jax.disable_jit(True),
            jax.debug_nans(True),
            jax.debug_infs(True),
            jax.transfer_guard("disallow"),
            jax.default_matmul_precision("bfloat16"),
            jax.numpy_rank_promotion("raise"),
            jax.numpy_dtype_promotion("strict"),
        ):
            settings.enter_context(setting)
        with small_llm(tiny_model) as guest:
            guest.sleep()
            guest.wake_up()
            assert generate(guest, "The dog", params)[0].outputs == expected
        assert jax.config.jax_enable_x64


@pytest.mark.both_versions
def test_it_runs_on_the_devices_of_the_callers_mesh(llm, tiny_model):
    devices = [jax.devices()[3], jax.devices()[1]]
    mesh = jax.sharding.Mesh(np.array([devices]), ("data", "model"))
    with small_llm(tiny_model, mesh=mesh) as guest:
        assert tokens_of(generate(guest, "a", greedy())) == tokens_of(generate(llm, "a", greedy()))
        for array in jax.tree.leaves((runner_of(guest).weights, runner_of(guest).state)):
            assert array.devices() == set(devices)
    with refused(r"tensor_parallel_size must be the size of mesh \(2\), not 4"):
        small_llm(tiny_model, mesh=mesh, tensor_parallel_size=4)
    with refused("mesh must be a jax.sharding.Mesh"):
        small_llm(tiny_model, mesh=devices)


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("part", [lambda r: r, lambda r: r[0], lambda r: r[0].outputs[0]])
def test_users_text_is_shown_as_text(llm, part):
    text = '</pre><img src=x onerror="a()">&amp; $x$\x1b[2J\nb'
    results = generate(llm, text, seeded(n=2))
    results[0].outputs[0].text = text
    page = Page(part(results))
    assert page.tags == {"table", "thead", "tbody", "tr", "th", "td", "pre"}
    assert text in page.texts
    assert 'output  </pre><img src=x onerror="a()">&amp; $x$\\x1b[2J\n        b' in str(
        part(results)
    )


def test_many_results_are_a_plain_list_that_is_shown_in_part(llm):
    results = generate(llm, ["a"] * 33, greedy(1))
    assert isinstance(results, list)
    assert pickle.loads(pickle.dumps(results)) == copy.copy(results) == list(results)
    assert (str(results).count("prompt"), Page(results).texts[-1]) == (30, "and 3 more")
    results[:] = [1, 2]
    assert (str(results), results._repr_html_()) == ("[1, 2]", None)


def test_the_memory_plan_is_the_same_table_in_html(llm):
    assert " ".join(Page(llm.memory_plan).texts).split() == str(llm.memory_plan).split()


@pytest.mark.both_versions
def test_a_cpu_starts_no_copy_that_could_end_while_python_exits(llm, monkeypatch):
    monkeypatch.setattr(jax, "copy_to_host_async", lambda _: pytest.fail("a copy was started"))
    assert len(llm.generate("The dog", greedy(4))[0].outputs[0].token_ids) == 4
