"""How hosts find each other, and how a group ends. The ranks are threads, and JAX is not joined."""

import contextlib
import os
import pickle
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from jax_engine import LLM, EngineDeadError, EngineOptions, JaxEngineError, plugins
from jax_engine.device.hardware import Hardware
from jax_engine.hosts import agreement, rendezvous
from jax_engine.hosts.group import Group
from jax_engine.peers import Peers
from tests.support.helpers import refused
from tests.support.hosts import free_address
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.main_only  # The other stage has no loopback.

GKE = {"TPU_WORKER_HOSTNAMES": "llm-0.llm,llm-0-1.llm", "TPU_WORKER_ID": "1"}


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({}, {}, (None, 1, 0)),
        ({"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}, {}, (None, 1, 0)),
        (GKE, {}, ("llm-0.llm:8483", 2, 1)),
        (GKE | {"TPU_PROCESS_ADDRESSES": "a:8471,b:8471,c:8471"}, {}, ("a:8483", 3, 1)),
        (GKE, {"coordinator_address": "[::1]:7", "process_id": 0}, ("[::1]:7", 2, 0)),
        (GKE, {"num_processes": 1}, (None, 1, 0)),
    ],
)
def test_peers_come_from_options_and_then_from_gke(monkeypatch, variables, options, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert EngineOptions(**options).peers() == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_processes": 2}, "also give coordinator_address and process_id"),
        ({"process_id": 1}, "also give coordinator_address and num_processes"),
        ({"coordinator_address": "a", "num_processes": 2, "process_id": 2}, "less than"),
        ({"coordinator_address": "http://a:1"}, "HOST or HOST:PORT"),
        ({"coordinator_address": "a:0"}, "HOST or HOST:PORT"),
    ],
)
def test_options_that_make_no_group(options, cause):
    with refused(cause):
        EngineOptions(**options).peers()


def on_ranks(work, ranks=(0, 1, 2), sizes=(3, 3, 3), join_timeout=PATIENCE, address=None):
    """Each rank's result, or its error's message."""
    address, groups = address or free_address(), []

    def run(rank, size):
        peers = Peers(address, size, rank)
        try:
            groups.append(group := Group(peers, rendezvous.meet(peers, join_timeout), PATIENCE))
            return work(group, rank)
        except JaxEngineError as error:
            return str(error)

    with ThreadPoolExecutor(len(ranks)) as threads:
        results = list(threads.map(run, ranks, sizes))
    for group in groups:
        group.leave()
    return results


def test_an_absent_rank_is_named_on_the_others():
    cause = "rank 1 did not join within join_timeout (2 seconds)"
    assert on_ranks(None, ranks=(0, 2), join_timeout=2) == [cause] * 2


def test_an_absent_leader_is_named(tiny_model):
    options = {"coordinator_address": free_address(), "num_processes": 2, "process_id": 1}
    with refused("rank 0 did not answer at 127.0.0.1.* within join_timeout", EngineDeadError):
        LLM(tiny_model, join_timeout=0.1, **options)


def test_ranks_that_disagree_about_the_group():
    assert on_ranks(None, ranks=(0, 1, 1)) == ["two processes have process_id=1"] * 3
    cause = "rank 1 has num_processes=2, and rank 0 has 3"
    assert on_ranks(None, ranks=(0, 1), sizes=(3, 2)) == [cause] * 2


def test_options_and_configs_are_compared():
    def options(group, rank):
        own = {"hf_token": f"secret {rank}", "download_dir": f"/{rank}", "process_id": rank}
        agreement.agree_on_options(group, EngineOptions(**own))
        agreement.agree_on_options(group, EngineOptions(seed=rank // 2))

    def config(group, rank):
        agreement.agree_on_config(group, {"a": {"x": 1, "y": 2}} | ({"b": 1} if rank else {}))

    assert on_ranks(options) == ["seed is 1 on rank 2, and 0 on rank 0"] * 3
    assert on_ranks(config) == ["the model's b is 1 on rank 1, and None on rank 0"] * 3


@pytest.mark.parametrize(
    ("first", "last", "cause"),
    [
        ({"jax": "1"}, {"jax": "2"}, "the version of jax is '2' on rank 2, and '1' on rank 0"),
        ({"libtpu": "1"}, {}, "the version of libtpu is None on rank 2, and '1' on rank 0"),
        ({}, {"XLA_FLAGS": "--a"}, "--a in XLA_FLAGS is 'set' on rank 2, and None on rank 0"),
        (
            {"LIBTPU_INIT_ARGS": "--a=1 --b=2"},
            {"LIBTPU_INIT_ARGS": "--a=1 --b=3"},
            "--b in LIBTPU_INIT_ARGS is '3' on rank 2, and '2' on rank 0",
        ),
        ({"XLA_FLAGS": "--a=1 --b"}, {"XLA_FLAGS": "--b  --xla_dump_to=here --a=1"}, None),
    ],
)
def test_compilers_and_their_flags_are_compared(monkeypatch, first, last, cause):
    host = threading.local()
    monkeypatch.setattr(plugins, "version_of", lambda name: host.facts.get(name))
    variables = SimpleNamespace(getenv=lambda name, default: host.facts.get(name, default))
    monkeypatch.setattr(agreement, "os", variables)

    def work(group, rank):
        host.facts = last if rank == 2 else first
        agreement.agree_on_options(group, EngineOptions())

    assert on_ranks(work) == [cause] * 3


def test_all_plan_for_the_fullest_host():
    empty = Hardware(platform="tpu", name="chip", devices=12, memory_bytes=100, host_bytes=50)
    hosts = [empty, replace(empty, held_bytes=30), replace(empty, host_bytes=20)]
    planned = on_ranks(lambda group, rank: agreement.tightest_hardware(group, hosts[rank]))
    assert planned == [replace(empty, held_bytes=30, host_bytes=20, hosts=3)] * 3


def test_a_followers_failure_reaches_the_other_followers():
    def work(group, rank):
        if rank == 2:
            group.fail("rank 2 is out of memory")
        group.share(None)

    assert on_ranks(work) == ["rank 2 is out of memory"] * 3


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_strangers_at_the_port_are_dropped_and_run_no_code(tmp_path):
    address, program = free_address(), pickle.dumps(MakesAFolder(str(tmp_path / "made")))

    def greet(data):
        with contextlib.suppress(ConnectionRefusedError), socket.socket() as stranger:
            stranger.connect(rendezvous.resolve(address)[1])
            stranger.sendall(data)
            return True

    def rank(number):
        return on_ranks(lambda group, rank: group.share(rank), [number], [2], address=address)

    with ThreadPoolExecutor(1) as thread:
        leader = thread.submit(rank, 0)
        for data in (b"", b"GET / HTTP/1.1\r\n\r\n", struct.pack("<Q", len(program)) + program):
            eventually(lambda data=data: greet(data))
        assert rank(1) == leader.result() == [[0, 1]]
    assert not (tmp_path / "made").exists()
